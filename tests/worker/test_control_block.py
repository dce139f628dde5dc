"""The journal never attributes a result to the wrong call, whichever of the process's stores are visible."""

import mmap
import os
import random

import pytest
from msgspec import msgpack

from scaler.protocol.values import Value
from scaler.system.memory import create_memfd
from scaler.worker.control_block import CONTROL_BLOCK_BYTES, ControlBlock


@pytest.fixture
def descriptor():
    descriptor = create_memfd(CONTROL_BLOCK_BYTES)
    yield descriptor
    os.close(descriptor)


def get_result(call_number):
    return Value(b"result of call %d" % call_number)


def write_journal(control_block, first_call, count):
    control_block.reset_journal(first_call)
    for call_number in range(first_call, first_call + count):
        assert control_block.append_to_journal(call_number, msgpack.encode(get_result(call_number)))


@pytest.mark.parametrize("first_call", [1, 2**32 - 2])
def test_entries_of_an_earlier_batch_are_not_read(descriptor, first_call):
    write_journal(ControlBlock(descriptor), first_call, 3)
    assert len(ControlBlock(descriptor).read_progress().journal_values) == 3
    write_journal(ControlBlock(descriptor), first_call + 3, 1)
    assert ControlBlock(descriptor).read_progress()[2:] == (first_call + 3, [get_result(first_call + 3)])


def test_any_mixture_of_old_and_new_bytes_gives_only_correct_results(descriptor):
    control_block, memory = ControlBlock(descriptor), mmap.mmap(descriptor, 256)
    write_journal(control_block, 11, 5)
    old_bytes = memory[:]
    write_journal(control_block, 21, 5)
    new_bytes = memory[:]
    generator, result_counts = random.Random(0), set()
    for _ in range(2000):
        memory[:] = bytes((old_bytes if generator.random() < 0.05 else new_bytes)[index] for index in range(256))
        _, _, first_call, values = control_block.read_progress()
        assert values == [get_result(first_call + index) for index in range(len(values))]
        result_counts.add(len(values))
    assert result_counts == set(range(6))


def test_full_journal_rejects_an_entry_and_keeps_the_earlier_ones():
    control_block, result, count = ControlBlock(), Value(bytes(4000)), 0
    control_block.reset_journal(1)
    while control_block.append_to_journal(count + 1, msgpack.encode(result)):
        count += 1
    assert count == CONTROL_BLOCK_BYTES // 4020
    assert control_block.read_progress().journal_values == [result] * count

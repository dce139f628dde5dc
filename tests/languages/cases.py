"""Tests of named calls for any worker. `named_client` submits to two workers that offer `named_functions.py`."""

import math
import warnings
from concurrent.futures import CancelledError

import numpy
import pytest

from scaler import ProcessorDiedError, RemoteError, SerializationError, TaskTimeoutError
from tests.support import get_status, wait_until


@pytest.mark.parametrize(
    "value",
    [
        0,
        {},
        None,
        2**53 + 1,
        -(2**63),
        2**64 - 1,
        "żółć 価格",
        b"\x80\x05",
        {"a": [1, {"b": [2.5]}]},
        bytes(50_000_000),
    ],
    ids=lambda value: type(value).__name__,
)
def test_values_round_trip(named_client, value):
    assert named_client.call("echo", value).result() == value


def test_numpy_values_are_sent_as_numbers_and_lists(named_client):
    assert named_client.call("echo", [numpy.arange(2), numpy.float32(1.5)]).result() == [[0, 1], 1.5]
    assert math.isnan(named_client.call("echo", math.nan).result())


def test_call_many_returns_results_in_order(named_client):
    assert named_client.call_many("add", [(n, 1) for n in range(3000)]) == list(range(1, 3001))
    blocks = [bytes([n]) * 3_000_000 for n in range(12)]
    assert named_client.call_many("echo", zip(blocks)) == blocks


def test_named_and_pickled_tasks_accept_each_others_futures(client, named_client):
    small = named_client.call("add", 1, 2)
    pickled = client.submit(lambda number: {"twice": 2 * number}, small)
    large = named_client.call("echo", bytes(100_000))
    mixed = named_client.call("echo", [pickled, {small: [small]}, client.send_object("sent"), large, bytes(5000)])
    assert mixed.result() == [{"twice": 6}, {3: [3]}, "sent", bytes(100_000), bytes(5000)]
    assert client.submit(len, large).result() == 100_000


def test_a_failure_has_its_message_and_reaches_dependents(client, named_client):
    failing = named_client.options(retries=1).call("fail", "no curve")
    for future in (failing, named_client.call("add", failing), client.submit(abs, failing)):
        with pytest.raises((ValueError, RemoteError), match="no curve"):
            future.result()
    with pytest.raises(ZeroDivisionError):
        named_client.call("add", client.submit(lambda: 1 / 0)).result()


def test_values_without_a_message_pack_encoding_are_rejected(client, named_client):
    for value in (object(), 2**64):
        with pytest.raises(SerializationError, match="MessagePack"):
            named_client.call("echo", value)
    with pytest.raises(SerializationError, match="MessagePack"):
        named_client.call("echo", client.submit(object)).result()


def test_a_crash_fails_only_its_call(named_client):
    crashing, others = named_client.call("crash"), [named_client.call("add", n) for n in range(50)]
    with pytest.raises(ProcessorDiedError, match=r"crash failed after 3 attempts"):
        crashing.result()
    assert [future.result() for future in others] == list(range(50))


def test_timeout_and_cancel_stop_a_call(client, named_client):
    with pytest.raises(TaskTimeoutError):
        named_client.options(timeout=0.1).call("sleep", 1000).result()
    sleeping = [named_client.call("sleep", 1000) for _ in range(2)]
    dependent = named_client.call("echo", sleeping[0])
    wait_until(lambda: get_status(client.address).tasks.running == 2)
    assert all(future.cancel() for future in sleeping)
    with pytest.raises(CancelledError):
        dependent.result()
    assert named_client.call("add", 1).result() == 1


def test_an_unknown_name_causes_a_warning_with_the_nearest_known_name(named_client):
    with warnings.catch_warnings(record=True) as caught_warnings:
        warnings.simplefilter("always")
        named_client.call("ecko", 1)
        wait_until(lambda: caught_warnings)
    assert "no worker offers the function 'ecko' (the nearest known is 'echo')" in str(caught_warnings[0].message)

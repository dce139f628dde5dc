"""Odd arrays and odd exceptions come through whole."""

import json
import subprocess
import threading
import traceback
import urllib.error
from dataclasses import dataclass

import numpy
import pytest

from scaler.serialization.outcomes import dump_exception, load_exception
from scaler.serialization.payloads import join_chunks, load
from scaler.serialization.self_contained import dump_self_contained

ARRAYS = {
    "empty": lambda size: numpy.zeros((0, size)),
    "no dimensions": lambda _: numpy.array(1.5),
    "column order": lambda size: numpy.arange(2 * size).reshape(2, size, order="F"),
    "with gaps": lambda size: numpy.arange(3 * size)[::-3],
    "transposed": lambda size: numpy.arange(4 * size).reshape(2, 2, size).transpose(1, 0, 2),
    "broadcast": lambda size: numpy.broadcast_to(numpy.arange(2), (size, 2)),
    "big-endian": lambda size: numpy.arange(size, dtype=">u4"),
    "dates": lambda size: numpy.arange(size).astype("datetime64[D]"),
    "text": lambda size: numpy.arange(size).astype("U5"),
    "records": lambda size: numpy.ones(size, numpy.dtype([("a", "u1"), ("b", "f8", 2)], align=True)),
    "objects": lambda size: numpy.array([{"a": 1}] * size),
    "masked": lambda size: numpy.ma.masked_equal(numpy.arange(size), 1),
    "subclass": lambda size: numpy.ones(size, [("a", "i4")]).view(numpy.recarray),
}


@pytest.mark.parametrize("size", [3, 5000])
@pytest.mark.parametrize("name", ARRAYS)
def test_an_array_arrives_equal_aligned_and_writable(name, size):
    array = ARRAYS[name](size)
    array.flags.writeable = False
    payload, _ = dump_self_contained([b"odd", array, array])
    _, copy, again = load(memoryview(bytearray(join_chunks(payload))))
    assert (type(copy), copy.dtype, copy.shape, repr(copy)) == (type(array), array.dtype, array.shape, repr(array))
    assert numpy.array_equal(copy, array)
    assert (copy.flags.writeable, copy.flags.aligned, copy is again) == (True, True, True)
    assert copy.flags.f_contiguous >= array.flags.f_contiguous


class Formatting(Exception):
    def __init__(self, name):
        super().__init__(f"no price for {name}")


class Slotted(OSError):
    __slots__ = ("lock", "symbol")

    def __init__(self, *, symbol):
        super().__init__(2, "gone", "prices.csv")
        self.symbol, self.lock = symbol, threading.Lock()


@dataclass(frozen=True)
class Frozen(Exception):
    symbol: str

    def __str__(self):
        return self.symbol


class Unpicklable(Exception):
    def __reduce__(self):
        raise TypeError


class Falsy(Exception):
    def __len__(self):
        return 0


def round_trip(error):
    failure, payload = dump_exception(error)
    return load_exception(failure, join_chunks(payload))


@pytest.mark.parametrize(
    "error",
    [
        Formatting("gold"),
        Slotted(symbol="gold"),
        Frozen(symbol="gold"),
        Unpicklable("gold"),
        Falsy("gold"),
        KeyError(threading.Lock),
        ValueError("lone \udcff surrogate"),
        SystemExit(3),
        SyntaxError("bad", ("file.py", 1, 2, "x y")),
        UnicodeDecodeError("utf-8", b"\xff", 0, 1, "invalid"),
        json.JSONDecodeError("bad", "{", 1),
        subprocess.CalledProcessError(returncode=2, cmd="price"),
        urllib.error.HTTPError("url", 404, "Not Found", {}, None),
        ExceptionGroup("several", [Slotted(symbol="gold"), ValueError()]),
    ],
    ids=lambda error: type(error).__name__,
)
def test_an_exception_keeps_its_type_message_and_attributes(error):
    copy = round_trip(error)
    assert (type(copy), str(copy)) == (type(error), str(error))
    for name in ("symbol", "errno", "code", "returncode", "lineno"):
        assert getattr(copy, name, None) == getattr(error, name, None)


def test_a_rebuilt_frame_agrees_with_its_traceback():
    """IPython shows the wrong lines if it does not, and hangs at an instruction that does not exist."""

    def fail():
        price = 0
        return 1 / price

    with pytest.raises(ZeroDivisionError) as caught:
        fail()
    *_, (_, line) = traceback.walk_tb(caught.tb)
    entry = round_trip(caught.value).__traceback__.tb_next
    code = entry.tb_frame.f_code
    assert (code.co_name, code.co_firstlineno) == ("fail", fail.__code__.co_firstlineno)
    assert (entry.tb_lineno, entry.tb_frame.f_lineno, entry.tb_frame.f_back) == (line, line, None)
    assert entry.tb_lasti in range(len(code.co_code))


def test_notes_and_cyclic_causes_are_serialized():
    first, second = ValueError("first"), Slotted(symbol="gold")
    first.add_note("a note")
    first.__cause__, second.__context__ = second, first
    copy = round_trip(first)
    assert (copy.__notes__, copy.__cause__.symbol, copy.__cause__.__context__) == (["a note"], "gold", copy)


def test_an_exception_keeps_its_type_when_its_causes_are_unpicklable():
    error = ValueError("last")
    for _ in range(2000):
        cause, error = error, ValueError("last")
        error.__cause__ = cause
    assert type(round_trip(error)) is ValueError


@pytest.mark.parametrize("with_array", [False, True])
def test_a_large_pickle_round_trips(with_array):
    noise = numpy.random.default_rng(0).bytes(5_000_000)
    value = [noise, bytearray(noise), noise.hex(), *range(50_000), noise[:70_000], b""]
    *loaded, array = load(memoryview(join_chunks(dump_self_contained([*value, numpy.arange(9000 * with_array)])[0])))
    assert list(map(type, loaded)) == list(map(type, value))
    assert (loaded == value, len(array)) == (True, 9000 * with_array)

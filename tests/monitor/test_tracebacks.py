import runpy

import msgspec
import pytest

from scaler.protocol.limits import MAX_TRACEBACK_LENGTH
from scaler.protocol.values import Failure
from scaler.serialization.outcomes import dump_exception


def capture_traceback(function):
    """Return the traceback that `function` raises, after a round trip through the wire format."""
    with pytest.raises(Exception) as exception_info:  # noqa: PT011 - of any type
        function()
    return msgspec.msgpack.decode(
        msgspec.msgpack.encode(dump_exception(exception_info.value)[0]), type=Failure
    ).traceback


def test_a_traceback_has_source_lines_and_causes():
    def look_up_rate():
        try:
            return {}["rate"]
        except KeyError as error:
            raise ValueError("no curve") from error

    cause, effect = capture_traceback(look_up_rate).split("That exception caused this one")
    assert "return {}[\"rate\"]\nKeyError: 'rate'" in cause
    assert effect.endswith('in look_up_rate\n    raise ValueError("no curve") from error\n')


def test_a_traceback_is_bounded_even_if_its_causes_are_long_and_circular():
    def recurse(depth=100):
        if depth:
            recurse(depth - 1)
        error = ValueError("\ud800" * 10_000)
        raise error from error

    text = capture_traceback(recurse)
    assert len(text) == MAX_TRACEBACK_LENGTH
    assert text.endswith("raise error from error\n")


def test_an_edited_function_shows_its_new_source(tmp_path):
    path = tmp_path / "edited.py"
    for line in "1 / 0", "22 / 0":
        path.write_text(f"def work():\n    return {line}\n")
        assert capture_traceback(runpy.run_path(str(path))["work"]).endswith(f"return {line}\n")

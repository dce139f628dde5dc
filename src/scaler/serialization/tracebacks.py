"""A traceback as bounded text, for the scheduler, which never unpickles."""

import linecache
from functools import lru_cache
from traceback import format_list, walk_tb
from types import CodeType

from scaler.protocol.limits import MAX_TRACEBACK_LENGTH
from scaler.serialization.exceptions import describe_exception

MAX_CAUSES = 3
MAX_FRAMES = 30  # the innermost; more would not fit the text


def format_traceback(error: BaseException) -> str:
    """Format the causes and the stack of `error`, without its message. A long text keeps its end."""
    text = _format_stack(error)
    for _ in range(MAX_CAUSES):
        cause = error.__cause__ if error.__suppress_context__ else error.__context__
        if cause is None:
            break
        link = "That exception caused this one" if error.__cause__ is not None else "Handling it raised this one"
        text, error = f"{_format_stack(cause)}{describe_exception(cause)}\n\n{link}:\n\n{text}", cause
    return text if len(text) <= MAX_TRACEBACK_LENGTH else "..." + text[3 - MAX_TRACEBACK_LENGTH :]


def _format_stack(error: BaseException) -> str:
    frames = [(frame.f_code.co_filename, frame.f_code, line) for frame, line in walk_tb(error.__traceback__)]
    return _format_frames(tuple(frames[-MAX_FRAMES:]))


@lru_cache(maxsize=64)  # tasks that fail in their thousands do so at the same few lines
def _format_frames(frames: tuple[tuple[str, CodeType, int], ...]) -> str:
    """Format `frames`. Their code is part of the cache key, so that an edited function's source is read again."""
    for file in {file for file, _, _ in frames}:
        linecache.checkcache(file)
    lines = format_list([(file, line or 0, code.co_name, None) for file, code, line in frames])
    return "".join(["Traceback (most recent call last):\n", *lines]).encode(errors="backslashreplace").decode()

"""Exceptions arrive with their type, message, causes and traceback, even those that pickle alone would refuse."""

import copy
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from traceback import walk_tb
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any
lazy import ast

Frames = list[tuple[str, str, int, int]]  # file, function, its first line, and the line that was running

MAX_FRAMES = 200  # of a longer traceback, the two ends are kept
MAX_MESSAGE_LENGTH = 1000

_BUILT_IN_FIELDS = ("errno", "strerror", "filename", "filename2", "code", "value", "name", "path", "msg")


class _TrialState(threading.local):
    ids: frozenset[int] = frozenset()


_trial_state = _TrialState()


def describe_exception(error: BaseException) -> str:
    """Return the class name and the message of `error`, within `MAX_MESSAGE_LENGTH`."""
    cls = type(error)
    name = cls.__qualname__ if cls.__module__ in ("builtins", "__main__") else f"{cls.__module__}.{cls.__qualname__}"
    return f"{name}: {_get_message(error)}"[:MAX_MESSAGE_LENGTH].encode(errors="backslashreplace").decode()


def list_frames(error: BaseException) -> Frames:
    positions = [(frame.f_code, line) for frame, line in walk_tb(error.__traceback__)]
    del positions[MAX_FRAMES // 2 : -MAX_FRAMES // 2]
    return [(code.co_filename, code.co_name, code.co_firstlineno, max(1, line or 1)) for code, line in positions]


def build_traceback(frames: Frames) -> TracebackType | None:
    traceback = None
    for file, function, first_line, line in reversed(frames):
        frame, _ = _create_frame(file, function, first_line, line)
        traceback = TracebackType(traceback, frame, frame.f_lasti, line)
    return traceback


@lru_cache(maxsize=1024)
def _create_frame(file: str, function: str, first_line: int, line: int) -> tuple[FrameType, object]:
    """Return a frame suspended at `line`, as IPython needs, and the generator that keeps it suspended.

    Its code is named `function`, and starts at `first_line` of `file`.
    """
    module = ast.parse("def function(): yield")
    for node in ast.walk(module.body[0]):
        number = first_line if node is module.body[0] else line
        vars(node).update(lineno=number, end_lineno=number, col_offset=-1, end_col_offset=-1)  # -1: no carets
    code = next(constant for constant in compile(module, file, "exec").co_consts if isinstance(constant, CodeType))
    generator = FunctionType(code.replace(co_name=function, co_qualname=function), {})()
    next(generator)
    return generator.gi_frame, generator


def reduce_exception(error: BaseException, is_transferable: Callable[[object], bool]) -> Any:
    """Reduce `error`. An attribute for which `is_transferable` is false is replaced with its `repr`."""
    if id(error) in _trial_state.ids:  # it refers to itself, and this pickle is only a trial
        return Exception, ()
    outer, _trial_state.ids = _trial_state.ids, _trial_state.ids | {id(error)}
    try:
        # Causes come as state, which pickle sets after it has made the exception: they may refer back to it.
        history = list_frames(error), error.__cause__, error.__context__, error.__suppress_context__
        if own_reduction := _get_own_reduction(error, is_transferable):
            factory, arguments, state = own_reduction
            return factory, arguments, (state, {}, history), None, None, _write_state

        def make_transferable(value: object) -> object:
            return value if is_transferable(value) else _format_repr(value)

        slots = [name for cls in type(error).__mro__ for name in vars(cls).get("__slots__", ())]
        names = [
            *vars(error),
            *(name for name in (*_BUILT_IN_FIELDS, *slots) if getattr(error, name, None) is not None),
        ]
        fields = {name: make_transferable(getattr(error, name)) for name in names if name != "__weakref__"}
        fields["args"] = tuple(map(make_transferable, error.args))
        members = (error.message, error.exceptions) if isinstance(error, BaseExceptionGroup) else ()
        return _create_uninitialized, (type(error), *members), (None, fields, history), None, None, _write_state
    finally:
        _trial_state.ids = outer


def _get_own_reduction(error: BaseException, is_transferable: Callable[[object], bool]) -> tuple[Any, Any, Any] | None:
    """Return the result of the class's own `__reduce__`, if a round trip through it preserves `error`."""
    with suppress(Exception):
        reduced: Any = error.__reduce_ex__(5)
        factory, arguments, state = (*reduced, None)[:3]
        duplicate = copy.copy(error)
        if (
            type(duplicate) is type(error)
            and _get_message(duplicate) == _get_message(error)
            and is_transferable((arguments, state))
        ):
            return factory, arguments, state
    return None


def _create_uninitialized(cls: type[BaseException], *members: Any) -> BaseException:
    """Create an instance of `cls` without calling its constructor, whose arguments are unknown."""
    built_in = next(base for base in cls.__mro__ if base.__module__ == "builtins")
    error: BaseException = built_in.__new__(cls, *members)
    return error


def _write_state(error: BaseException, full_state: tuple[Any, dict[str, Any], Any]) -> None:
    state, fields, (frames, cause, context, suppress_context) = full_state
    if state is not None:
        error.__setstate__(state)
    history = {"__traceback__": build_traceback(frames), "__cause__": cause, "__context__": context}
    for name, value in {**fields, **history, "__suppress_context__": suppress_context}.items():
        with suppress(AttributeError):  # a property with no setter
            object.__setattr__(error, name, value)


def _get_message(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return _format_repr(error.args)


def _format_repr(value: object) -> str:
    try:
        return repr(value)
    except Exception:
        return object.__repr__(value)

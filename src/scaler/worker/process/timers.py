"""Cancels the timers that a task leaves behind, which would otherwise fire in a later task."""

import _signal  # type: ignore[import-not-found]
import faulthandler
import signal
from collections.abc import Callable
from functools import wraps
from typing import Any

_set_interval_timer = signal.setitimer


class TimerTracker:
    """Wraps the functions that start a timer, since asking the kernel after each task costs as much as a task."""

    def __init__(self) -> None:
        self.is_armed = False
        for module, name in ((_signal, "alarm"), (_signal, "setitimer"), (faulthandler, "dump_traceback_later")):
            setattr(module, name, self._wrap(getattr(module, name)))
        signal.alarm, signal.setitimer = _signal.alarm, _signal.setitimer

    def cancel_timers(self) -> None:
        self.is_armed = False
        for timer in (signal.ITIMER_REAL, signal.ITIMER_VIRTUAL, signal.ITIMER_PROF):
            _set_interval_timer(timer, 0)
        faulthandler.cancel_dump_traceback_later()

    def _wrap(self, start_timer: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(start_timer)
        def start_tracked_timer(*args: Any, **kwargs: Any) -> Any:
            self.is_armed = True
            return start_timer(*args, **kwargs)

        return start_tracked_timer

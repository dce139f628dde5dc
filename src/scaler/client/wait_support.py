"""Lets `concurrent.futures.wait` and `as_completed` take futures that have no lock.

They acquire each future's `_condition`, read its `_state` up to twice, append a waiter to its `_waiters`, and release.
A lock for each future is slow, a shared one deadlocks with other futures' locks, and Ctrl-C could leave either held.
Instead, a future that a thread has seen unfinished stays so for that thread until the release, and a waiter that is
appended to it after it has ended is notified immediately.
"""

import concurrent.futures._base as futures_base
import sys
import threading
from typing import Any


class StateSnapshot(threading.local):
    """Replaces every future's `_condition`. A missed release only makes more waiters be notified immediately."""

    def __init__(self) -> None:
        self.unfinished_ids: set[int] = set()  # the `id()` of each future that this thread has seen unfinished
        self._acquire_count = 0

    def acquire(self) -> None:
        self._acquire_count += 1

    def release(self) -> None:
        self._acquire_count -= 1
        if not self._acquire_count:
            self.unfinished_ids.clear()

    def __enter__(self) -> None:
        """Do nothing: the block removes a waiter, which is atomic."""

    def __exit__(self, *_: object) -> None:
        pass

    def get_state(self, future: Any) -> str:
        """Return the `_state` of `future`, as this thread sees it."""
        if future.value is None:
            if self._acquire_count:
                self.unfinished_ids.add(id(future))
            return futures_base.RUNNING
        if id(future) in self.unfinished_ids:
            return futures_base.RUNNING
        return futures_base.CANCELLED_AND_NOTIFIED if future.cancelled() else futures_base.FINISHED


state_snapshot = StateSnapshot()


class WaiterList:
    """Replaces the `_waiters` of `future`."""

    __slots__ = ("_future",)

    def __init__(self, future: Any) -> None:
        self._future = future

    def append(self, waiter: Any) -> None:
        future = self._future
        if id(future) in state_snapshot.unfinished_ids and not future.add_listener((_schedule_notification, waiter)):
            _notify_waiter((waiter, future))

    def remove(self, waiter: Any) -> None:
        if self._future.value is None:
            self._future.remove_listener((_schedule_notification, waiter))


def is_called_by_wait() -> bool:
    """Return whether `concurrent.futures` has called the calling method, `exception`. Only its `wait` does so."""
    return sys._getframemodulename(2) == futures_base.__name__  # noqa: SLF001  # documented in `sys`


def _schedule_notification(waiter: Any, future: Any) -> None:
    """Notify `waiter` of `future` outside the session's lock, since the waiter has locks of its own."""
    future.session.notifications.schedule(_notify_waiter, (waiter, future))


def _notify_waiter(notification: tuple[Any, Any]) -> None:
    """Notify the waiter in `notification` of its future's outcome."""
    waiter, future = notification
    if future.value.failure is None:
        waiter.add_result(future)
    elif future.cancelled():
        waiter.add_cancelled(future)
    else:
        waiter.add_exception(future)

"""Runs callbacks in order and one at a time, with no lock of the session held."""

import logging
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue
from typing import Any

logger = logging.getLogger(__name__)

type Callback = Callable[[Any], object]


class CallbackQueue:
    """A receiver thread runs the callbacks that it schedules, since a thread switch takes longer than most of them.

    `will_caller_drain` returns whether the current thread is such a thread. Otherwise the queue's own thread is woken.
    """

    def __init__(self, will_caller_drain: Callable[[], bool]) -> None:
        self.scheduled: deque[tuple[Callback, Any]] = deque()
        self._will_caller_drain = will_caller_drain
        self._drain_lock = threading.Lock()
        self._draining_thread_id = 0
        self._wakeups: SimpleQueue[bool] = SimpleQueue()  # False stops the queue's thread
        self._has_thread = False

    def schedule(self, callback: Callback, argument: object) -> None:
        """Queue `callback(argument)`."""
        self.scheduled.append((callback, argument))
        if not self._will_caller_drain():
            self._wakeups.put(True)
            if not self._has_thread:  # a race may start two, which is harmless
                threading.Thread(target=self._drain_until_stopped, name="scaler-callbacks", daemon=True).start()
                self._has_thread = True

    def drain(self) -> None:
        """Run the scheduled callbacks, unless another thread is already doing so."""
        while self.scheduled and self._drain_lock.acquire(blocking=False):
            self._draining_thread_id = threading.get_ident()
            try:
                while self.scheduled:
                    run_callback(*self.scheduled.popleft(), BaseException)  # such as a task's SystemExit
            finally:
                self._draining_thread_id = 0
                self._drain_lock.release()

    def wait_until_drained(self) -> None:
        """Wait for the callbacks that are scheduled now. From within one of them, return immediately."""
        if self._draining_thread_id != threading.get_ident() and (self.scheduled or self._drain_lock.locked()):
            marker: SimpleQueue[None] = SimpleQueue()
            self.scheduled.append((marker.put, None))
            threading.Thread(target=self.drain, name="scaler-callbacks", daemon=True).start()
            marker.get()

    def stop_thread(self) -> None:
        """Let the queue's thread exit after the callbacks that are scheduled now."""
        self._wakeups.put(False)

    def _drain_until_stopped(self) -> None:
        """Run the scheduled callbacks after each wake-up, until `stop_thread` is called."""
        while self._wakeups.get():
            self.drain()
        self._has_thread = False
        self.stop_thread()  # also any thread that a late callback starts
        self.drain()


def run_callback(callback: Callback, argument: object, logged_errors: type[BaseException] = Exception) -> None:
    """Call `callback(argument)`, and log an exception of the type `logged_errors` instead of raising it."""
    try:
        callback(argument)
    except logged_errors:
        logger.exception("the callback for %r raised an exception", argument)

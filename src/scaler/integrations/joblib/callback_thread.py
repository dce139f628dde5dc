"""Runs the callbacks of one `Parallel` on a dedicated thread.

They read the program's input, which may wait for another `Parallel` or for an awaited future. On the client's callback
thread, which runs one callback at a time, that would deadlock.
"""

import logging
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any

logger = logging.getLogger(__name__)

IDLE_TIMEOUT_SECONDS = 0.1  # joblib does not signal the last callback, so the thread exits when it is idle


class CallbackThread:
    def __init__(self) -> None:
        self.callback_finished = threading.Event()
        self._queue: SimpleQueue[tuple[Callable[[Any], object], Any]] = SimpleQueue()
        self._running_lock = threading.Lock()

    def schedule(self, callback: Callable[[Any], object], argument: object) -> None:
        """Queue `callback(argument)`, and start the thread if it is not running."""
        self._queue.put((callback, argument))
        self._start_if_needed()

    def _start_if_needed(self) -> None:
        if not self._queue.empty() and self._running_lock.acquire(blocking=False):
            threading.Thread(target=self._run_until_idle, name="scaler-joblib-callbacks", daemon=True).start()

    def _run_until_idle(self) -> None:
        while self._run_next_callback():
            self.callback_finished.set()
        self._running_lock.release()
        self._start_if_needed()

    def _run_next_callback(self) -> bool:
        try:
            callback, argument = self._queue.get(timeout=IDLE_TIMEOUT_SECONDS)
        except Empty:
            return False
        try:
            callback(argument)
        except BaseException:
            logger.exception("joblib's callback for %r raised an exception", argument)
        return True

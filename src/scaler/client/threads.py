"""Starts a session's threads, and keeps its critical sections off the program's threads.

A signal handler can raise an exception in the main thread, or call back into the client, between any two statements.
So the program's threads never hold a lock that the session needs, and block only on a `SimpleQueue`, which is
reentrant and has no state for an exception to corrupt.
"""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import Empty, SimpleQueue
from typing import Any

logger = logging.getLogger(__name__)


class SessionThreads:
    """The threads of one session. When one raises an exception, it calls `on_failure` with a description."""

    def __init__(self, on_failure: Callable[[str], None]) -> None:
        self.busy_thread_ids: set[int] = set()  # the threads that the session needs in order to make progress
        self._on_failure = on_failure

    def start_thread(self, name: str, target: Callable[[], object]) -> threading.Thread:
        """Run `target` on a new daemon thread called `name`."""
        thread = threading.Thread(target=self._run_target, args=[target], name=f"scaler-{name}", daemon=True)
        thread.start()
        return thread

    def is_current_thread_busy(self) -> bool:
        """Return whether a wait on this thread would block the session, as in a finalizer that interrupts it."""
        return threading.get_ident() in self.busy_thread_ids

    @contextmanager
    def mark_busy(self) -> Iterator[None]:
        """Keep the current thread in `busy_thread_ids` during the block."""
        self.busy_thread_ids.add(threading.get_ident())
        try:
            yield
        finally:
            self.busy_thread_ids.discard(threading.get_ident())

    def _run_target(self, target: Callable[[], object]) -> None:
        """Call `target`, and report any exception that it raises to `on_failure`."""
        with self.mark_busy():
            try:
                target()
            except BaseException as error:
                description = f"the client's thread {threading.current_thread().name} failed with {error!r}"
                self._on_failure(description)
                logger.exception(description)


def call_uninterrupted[T](function: Callable[[], T]) -> T:
    """Return `function()`, which runs on a new thread. A signal handler can then interrupt only the wait for it."""
    outcomes: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()

    def run_function() -> None:
        try:
            outcomes.put((function(), None))
        except BaseException as error:
            outcomes.put((None, error))

    threading.Thread(target=run_function, name="scaler-call", daemon=True).start()
    result, error = outcomes.get()
    if error is not None:
        raise error
    return result  # type: ignore[no-any-return]


def wait_for_item(queue: SimpleQueue[Any], timeout_seconds: float | None) -> bool:
    """Remove an item from `queue`, and return whether there was one within `timeout_seconds`."""
    try:
        queue.get(True, None if timeout_seconds is None else min(max(0, timeout_seconds), threading.TIMEOUT_MAX))
    except Empty:
        return False
    return True

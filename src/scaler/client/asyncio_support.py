"""Delivers futures to event loops. Results are loaded on other threads, and one wake-up of a loop delivers many."""

import asyncio
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from scaler.client.callbacks import Callback, run_callback


class LoopQueue:
    """The callbacks that wait to run on `loop`. It lives only while a future or the loop refers to it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._scheduled: deque[tuple[Callback, Any, bool]] = deque()
        self._is_wakeup_pending = False

    def schedule(self, callback: Callback, future: Any, is_preloaded: bool = False) -> None:
        """Call `callback(future)` on the loop, after loading the finished `future` unless `is_preloaded`."""
        self._scheduled.append((callback, future, is_preloaded))
        if not self._is_wakeup_pending:
            self._is_wakeup_pending = True
            with suppress(RuntimeError):  # the loop is closed
                self._loop.call_soon_threadsafe(self._run_scheduled)

    def _run_scheduled(self) -> None:
        """Run the callbacks whose futures are loaded, and start loading the other futures."""
        self._is_wakeup_pending = False
        for _ in range(len(self._scheduled)):
            callback, future, is_preloaded = self._scheduled.popleft()
            if is_preloaded or future.is_load_trivial():
                run_callback(callback, future)
            else:
                future.session.reader.run_in_background(future.value, partial(self._preload, callback, future))

    def _preload(self, callback: Callback, future: Any) -> None:
        try:
            future.preload_outcome()
        finally:
            self.schedule(callback, future, is_preloaded=True)


_queues_by_loop: WeakValueDictionary[asyncio.AbstractEventLoop, LoopQueue] = WeakValueDictionary()


def add_loop_callback(future: Any, callback: Callback) -> bool:
    """Call `callback(future)` on the running loop once `future` is done and loaded. Return False if no loop runs."""
    try:
        loop = asyncio.get_running_loop()
    except RuntimeError:
        return False
    queue = _queues_by_loop.get(loop) or _queues_by_loop.setdefault(loop, LoopQueue(loop))
    if not future.add_listener((queue.schedule, callback)):
        queue.schedule(callback, future)
    return True


def wait_until_loaded(future: Any) -> Generator[Any]:
    """Suspend the calling coroutine until `future.result()` does not block. Cancellation passes in both directions."""
    if not future.is_load_trivial():
        if not future.done():
            future.session.check_can_wait()
        loaded: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        add_loop_callback(future, lambda _: None if loaded.done() else loaded.set_result(None))
        try:
            yield from loaded
        except asyncio.CancelledError:
            future.cancel()
            raise
    if future.cancelled():
        raise asyncio.CancelledError

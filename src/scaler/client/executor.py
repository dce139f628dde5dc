"""An implementation of `concurrent.futures.Executor` on top of a client."""

import concurrent.futures
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from typing import Any

from scaler.client.future import ScalerFuture
from scaler.client.submitter import Submitter
from scaler.protocol.values import Id
from scaler.serialization.coroutines import await_if_coroutine

MIN_PRUNED_TASKS = 4096  # the list of task ids is not pruned while it is shorter


class ScalerExecutor(concurrent.futures.Executor):
    """Submits through `submitter`. Shutting it down affects only its own tasks, and leaves the client open."""

    def __init__(self, submitter: Submitter) -> None:
        self._submitter = submitter
        self._task_ids: list[Id] = []  # futures would keep their results in the cluster
        self._prune_threshold = MIN_PRUNED_TASKS
        self._is_shut_down = False
        self._lock = threading.RLock()

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> ScalerFuture[T]:
        """Run `fn(*args, **kwargs)` in the cluster, and return its future."""
        with self._lock:
            if self._is_shut_down:
                raise RuntimeError("cannot schedule new futures after shutdown")
            future = self._submitter.submit(fn, *args, **kwargs)
            future.is_awaited_at_exit = True
            self._task_ids.append(future.id)
            if len(self._task_ids) > self._prune_threshold:
                self._task_ids = [unfinished.id for unfinished in self._find_unfinished_futures()]
                self._prune_threshold = MIN_PRUNED_TASKS + 2 * len(self._task_ids)
        return future

    def map[T](
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
    ) -> Iterator[T]:
        """Yield `fn` of the items of `iterables`, raising `TimeoutError` `timeout` seconds after this call.

        Each task takes `chunksize` items, and at most `buffersize` tasks are unread.
        """
        if chunksize < 1:
            raise ValueError(f"chunksize must be 1 or more, not {chunksize!r}")
        if chunksize == 1:
            return self._yield_results(super().map(fn, *iterables, timeout=timeout, buffersize=buffersize))
        items = zip(*iterables, strict=False)
        chunks = iter(lambda: list(islice(items, chunksize)), [])
        results = super().map(partial(_run_chunk, fn), chunks, timeout=timeout, buffersize=buffersize)
        return (result for chunk in self._yield_results(results) for result in chunk)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Refuse new tasks. If `wait`, wait for the tasks and their callbacks. `cancel_futures` cancels them all."""
        with self._lock:
            self._is_shut_down = True
            unfinished = self._find_unfinished_futures()
        for future in unfinished if cancel_futures else ():
            future.cancel()
        if wait:
            concurrent.futures.wait(unfinished)
            session = self._submitter.session
            session.read_state(lambda _: None)  # callbacks are scheduled under the session's lock
            session.callbacks.wait_until_drained()

    def _yield_results[T](self, results: Iterator[T]) -> Iterator[T]:
        """Yield `results`, keeping `self` alive: with `buffersize`, `Executor.map` ends when its executor is freed."""
        yield from results

    def _find_unfinished_futures(self) -> list[Any]:
        return self._submitter.session.read_state(
            lambda state: [task.receiver for id in self._task_ids if (task := state.pending.get(id))]
        )

    def __repr__(self) -> str:
        return f"<ScalerExecutor{', shut down,' if self._is_shut_down else ''} of {self._submitter!r}>"


def _run_chunk[T](function: Callable[..., T], chunk: list[tuple[Any, ...]]) -> list[T]:
    return [await_if_coroutine(function(*arguments)) for arguments in chunk]

"""The bar for `progress=True`. It is plain text on standard error, which both terminals and notebooks can redraw."""

import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Sized
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Self

from tqdm import tqdm

from scaler.client.session import Session
from scaler.client.threads import wait_for_item
from scaler.errors import DisconnectedError
from scaler.protocol.values import Id

REDRAW_INTERVAL_SECONDS = 0.2
EXTRA_INTERVAL_SECONDS_PER_TASK = 1e-6  # about ten times what counting an unfinished task takes


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0
    _lock = threading.RLock()  # tqdm's default is a multiprocessing semaphore


class Progress:
    """Within its `with` block, shows how many of `total` tasks of `session` have finished, under `title`.

    A thread polls the session, so the bar adds no cost per task.
    """

    def __init__(self, session: Session, title: str, total: int | None) -> None:
        self._session = session
        self._title = title
        self._total = total
        self._new_batches: deque[Collection[Id]] = deque()
        self._unfinished_ids: set[Id] = set()
        self._submitted_count = 0
        self._has_succeeded = False
        self._stop_requests: SimpleQueue[None] = SimpleQueue()

    def add_tasks(self, ids: Collection[Id]) -> None:
        """Start counting the tasks `ids`, which must have been submitted."""
        self._new_batches.append(ids)

    def wrap_iterator[T](self, results: Iterator[T]) -> Iterator[T]:
        """Yield `results`, and show the bar from the first to the last."""
        with self:
            yield from results

    def __enter__(self) -> Self:
        self._bar = _ProgressBar(desc=self._title, total=self._total, unit=" tasks", smoothing=0, dynamic_ncols=True)
        self._thread = threading.Thread(target=self._redraw_until_stopped, name="scaler-progress", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._has_succeeded = error_type is None
        self._stop_requests.put(None)
        with suppress(RuntimeError, DisconnectedError):  # the finalizer of an iterator may be unable to wait
            self._session.check_can_wait()
            self._thread.join()

    def _redraw_until_stopped(self) -> None:
        """Redraw the bar periodically, and close it when the `with` block ends."""
        with self._bar:
            interval_seconds = REDRAW_INTERVAL_SECONDS
            while not wait_for_item(self._stop_requests, interval_seconds):
                self._update_count()
                self._bar.refresh()
                interval_seconds = REDRAW_INTERVAL_SECONDS + len(self._unfinished_ids) * EXTRA_INTERVAL_SECONDS_PER_TASK
            if self._has_succeeded:  # otherwise the remaining tasks were cancelled, and do not count as finished
                self._update_count()
                self._bar.total = self._submitted_count

    def _update_count(self) -> None:
        """Set the bar to the number of submitted tasks that are no longer pending."""
        while self._new_batches:
            ids = self._new_batches.popleft()
            self._submitted_count += len(ids)
            self._unfinished_ids.update(ids)
        self._unfinished_ids = self._session.read_state(lambda state: state.pending.keys() & self._unfinished_ids)
        self._bar.n = self._submitted_count - len(self._unfinished_ids)


def count_items(iterables: tuple[Iterable[Any], ...]) -> int | None:
    """Return the length of `zip(*iterables)`, or None if it is unknown without iterating."""
    lengths = [len(iterable) for iterable in iterables if isinstance(iterable, Sized)]
    return min(lengths) if len(lengths) == len(iterables) else None

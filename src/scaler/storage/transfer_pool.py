"""A bounded thread pool for object transfers, with a separate queue for each size class."""

import threading
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import suppress
from operator import attrgetter
from queue import Empty, SimpleQueue
from typing import Any

from scaler.protocol.values import Stored
from scaler.storage.batching import split_into_batches

# Objects of different size classes share neither a request nor a queue, so small ones never wait for large ones.
SIZE_CLASS_LIMITS_BYTES = (2**18, 2**23)  # inclusive; the last class has no limit
# The batch limits bound the memory and the descriptors that one request uses.
MAX_BATCH_BYTES_BY_CLASS = (2**22, 2**25, 2**25)
MAX_BATCH_OBJECTS = 128
MAX_THREADS_PER_CLASS = 4
IDLE_TIMEOUT_SECONDS = 10.0


def get_size_class(stored: Stored) -> int:
    return bisect_left(SIZE_CLASS_LIMITS_BYTES, stored.size)


def split_into_requests(objects: Iterable[Stored]) -> Iterator[list[Stored]]:
    """Yield `objects` in batches that each fit one request and have one size class, smallest class first."""
    objects_by_class: list[list[Stored]] = [[] for _ in MAX_BATCH_BYTES_BY_CLASS]
    for stored in objects:
        objects_by_class[get_size_class(stored)].append(stored)
    for class_objects, max_bytes in zip(objects_by_class, MAX_BATCH_BYTES_BY_CLASS, strict=True):
        yield from split_into_batches(class_objects, attrgetter("size"), max_bytes, MAX_BATCH_OBJECTS)


def create_running_future() -> Future[Any]:
    """Return a future that cannot be cancelled, so that one waiter's cancellation does not affect the others."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


def combine_futures[T, R](futures: Sequence[Future[T]], combine: Callable[[list[T]], R]) -> Future[R]:
    """Return a future that waits for all `futures`, then has `combine(results)` or the first one's exception."""
    combined_future = create_running_future()
    countdown = list(range(len(futures) + 1))  # `list.pop` is atomic

    def count_down(_: object) -> None:
        if countdown.pop() == 0:
            _run_into_future(combined_future, lambda: combine([future.result() for future in futures]))

    for future in futures:
        future.add_done_callback(count_down)
    count_down(None)
    return combined_future


def _run_into_future[T](future: Future[T], function: Callable[[], T]) -> None:
    try:
        result = function()
    except BaseException as error:  # a panic in a Rust client library is not an Exception
        future.set_exception(error)
    else:
        future.set_result(result)


class TransferPool:
    """Unlike `ThreadPoolExecutor`, it uses daemon threads, so a transfer that hangs does not block process exit."""

    def __init__(self) -> None:
        self._queues = [_TransferQueue() for _ in MAX_BATCH_BYTES_BY_CLASS]

    def submit[T](self, transfer: Callable[[list[Stored]], T], batch: list[Stored], future: Future[T]) -> Future[T]:
        """Run `transfer(batch)` on a thread of the size class of `batch`. Return `future`, which gets the outcome."""
        self._queues[get_size_class(batch[0])].put(lambda: _run_into_future(future, lambda: transfer(batch)))
        return future


class _TransferQueue:
    """A FIFO queue of jobs. Its threads start on demand, and exit when idle."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._lock = threading.RLock()  # reentrant, because a signal handler may read a result
        self._threads: set[threading.Thread] = set()
        self._unfinished_count = 0

    def put(self, job: Callable[[], None]) -> None:
        # RuntimeError means a thread limit or interpreter shutdown.
        with self._lock, suppress(RuntimeError):
            self._unfinished_count += 1
            self._jobs.put(job)
            if len(self._threads) < min(self._unfinished_count, MAX_THREADS_PER_CLASS):
                thread = threading.Thread(target=self._run_jobs, name="scaler-transfer", daemon=True)
                thread.start()
                self._threads.add(thread)
        if not self._threads:
            self._run_jobs(idle_timeout_seconds=0)

    def _run_jobs(self, idle_timeout_seconds: float = IDLE_TIMEOUT_SECONDS) -> None:
        """Run jobs until the queue has been empty for `idle_timeout_seconds`."""
        while True:
            with suppress(Empty):
                self._jobs.get(timeout=idle_timeout_seconds)()
                with self._lock:
                    self._unfinished_count -= 1
                continue
            with self._lock:
                if self._jobs.empty():
                    return self._threads.discard(threading.current_thread())

"""Submits the items of a map in chunks, and collects their results without a future for each."""

import contextvars
import gc
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice, takewhile
from queue import SimpleQueue
from types import CellType, GeneratorType
from typing import Any, Protocol

from msgspec.structs import replace

from scaler.client.core.outbox import MAX_CALLS_PER_MESSAGE
from scaler.client.core.records import ObjectPin, Receiver, Submission
from scaler.client.result_reader import load_outcome
from scaler.client.session import Session
from scaler.client.threads import wait_for_item
from scaler.errors import DisconnectedError
from scaler.protocol.values import FailureKind, Id, Stored, Value, create_failure
from scaler.serialization.task_encoder import Arguments

# The target time to read and serialize a chunk, so that work starts early even if the input is slow or large.
CHUNK_SECONDS = 0.002
FIRST_CHUNK_TASKS = 2
MAX_CHUNK_GROWTH = 8
# The read-ahead of `imap` starts at two tasks per worker, and grows with the number of results that have been read.
MIN_READ_AHEAD_TASKS = 16
MAX_READ_AHEAD_TASKS = 8192
MAX_READ_AHEAD_BYTES = 256 * 2**20
INPUT_TIMEOUT_SECONDS = 0.05  # after this long, `imap` stops waiting for its input and yields the finished results
MAX_ITERATOR_DEPTH = 4


class MapFunction(Protocol):
    """The function of a map, with the options of its tasks."""

    def create_submission(self, receiver: Receiver) -> Submission: ...

    def add_calls(self, submission: Submission, argument_sets: Iterable[Arguments], first_id: Id) -> None: ...

    def get_inline_loader(self) -> Callable[[bytes], Any]: ...

    def get_result_dependencies(self) -> Any: ...


class Chunk:
    """Receives the outcomes of the tasks `ids`, and signals `wakeups` when the one that is awaited arrives."""

    def __init__(self, ids: range, wakeups: SimpleQueue[None]) -> None:
        self.unread_ids = ids
        self.values: dict[Id, Value] = {}
        self.pins: dict[Id, ObjectPin] = {}
        self.awaited_id = 0
        self._wakeups = wakeups

    def resolve(self, id: Id, value: Value, pin: ObjectPin | None) -> None:
        if pin:
            self.pins[id] = pin
        self.values[id] = value
        if id == self.awaited_id:
            self._wakeups.put(None)


class MapRun:
    """Calls `function` through `session` for each of `argument_sets`. `on_submitted` gets the ids of each chunk."""

    def __init__(
        self,
        session: Session,
        function: MapFunction,
        argument_sets: Iterator[Arguments],
        on_submitted: Callable[[range], object] | None,
    ) -> None:
        self._session = session
        self._function = function
        self._argument_sets = argument_sets
        self._on_submitted = on_submitted
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._chunks: deque[Chunk] = deque()
        self._chunk_size = FIRST_CHUNK_TASKS
        self._submitted_count = self._read_count = 0
        self._stored_argument_bytes = self._stored_result_bytes = 0
        self._is_closed = False
        self._submit_lock = threading.Lock()  # guards the next two
        self._encoded: Submission | None = None  # the chunk that is being serialized
        self._submitted_call_count = 0  # of `_encoded`
        # The input thread takes a chunk size from the queue, or 0 to exit, and clears the deadline when it is done.
        self._input_requests: SimpleQueue[int] = SimpleQueue()
        self._input_deadline: float | None = None
        self._has_more_input = True
        self._input_error: BaseException | None = None

    def collect_results(self) -> list[Any]:
        """Submit every item and return the results in order. The first failure is raised, and cancels the rest."""
        results: list[Any] = []
        try:
            while self._submit_chunk(MAX_CALLS_PER_MESSAGE):
                pass
            while self._chunks:
                results += self._read_results()
        finally:
            self._cancel_unread()
        return results

    def iterate_results(self, *, may_input_block: bool) -> Iterator[Any]:
        """Yield the results in order, with a bounded read-ahead. If `may_input_block`, another thread reads it."""
        has_more_input = True
        try:
            submit_chunk = self._start_input_thread() if may_input_block else self._submit_chunk
            while has_more_input or self._chunks:
                limit = self._compute_read_ahead_limit()
                free_count = limit - (self._submitted_count - self._read_count)
                if has_more_input and free_count > limit // 8:
                    has_more_input = submit_chunk(min(free_count, limit // 4, MAX_CALLS_PER_MESSAGE))
                    if not self._poll_next_result():
                        continue
                yield from self._read_results()
            if self._input_error:
                raise self._input_error
        finally:
            self._input_requests.put(0)
            self._cancel_unread()

    def _compute_read_ahead_limit(self) -> int:
        """Return how many tasks may be submitted and unread."""
        argument_bytes = self._stored_argument_bytes // max(1, self._submitted_count)
        task_bytes = 1 + argument_bytes + self._stored_result_bytes // max(1, self._read_count)
        measured_limit = min(self._read_count, MAX_READ_AHEAD_TASKS, MAX_READ_AHEAD_BYTES // task_bytes)
        return max(MIN_READ_AHEAD_TASKS, 2 * self._session.worker_count, measured_limit)

    def _submit_chunk(self, max_size: int) -> bool:
        """Read and submit at most `max_size` items. Return False once the input is exhausted."""
        start_time = time.perf_counter()
        size = min(self._chunk_size, max_size)
        encoded = self._function.create_submission(Chunk(range(0), self._wakeups))
        with self._submit_lock:
            self._encoded, self._submitted_call_count = encoded, 0
        self._function.add_calls(encoded, islice(self._argument_sets, size), self._session.allocate_ids(size))
        target_size = int(len(encoded.calls) * CHUNK_SECONDS / (time.perf_counter() - start_time))
        self._chunk_size = max(1, min(target_size, MAX_CHUNK_GROWTH * size))
        self._stored_argument_bytes += encoded.stored_argument_bytes
        self._submit_encoded_calls()
        self._encoded = None
        return len(encoded.calls) == size

    def _submit_encoded_calls(self) -> None:
        """Submit the calls that have been serialized since the last time, even if the input thread is adding more."""
        with self._submit_lock:
            encoded = self._encoded
            if not encoded or not (calls := encoded.calls[self._submitted_call_count :]):
                return
            ids = range(calls[0].id, calls[-1].id + 1)
            self._submitted_call_count += len(calls)
            self._submitted_count += len(calls)
            self._chunks.append(chunk := Chunk(ids, self._wakeups))
            try:
                self._session.submit(replace(encoded, receiver=chunk, calls=calls, inputs=encoded.inputs.copy()))
            except DisconnectedError as error:  # the reader of the results may already be waiting for this chunk
                chunk.resolve(ids.start, create_failure(FailureKind.DISCONNECTED, str(error)), None)
                raise
        if self._is_closed:  # `_cancel_unread` may have missed this chunk
            self._session.cancel_tasks(ids)
        elif self._on_submitted:
            self._on_submitted(ids)

    def _poll_next_result(self) -> bool:
        """Return whether the next result has arrived. If not, its arrival will signal `_wakeups`."""
        if not self._chunks:
            return False
        chunk = self._chunks[0]
        if chunk.unread_ids.start not in chunk.values:
            chunk.awaited_id = chunk.unread_ids.start
        return chunk.unread_ids.start in chunk.values

    def _read_results(self) -> list[Any]:
        """Wait for the next result, and return it with the inline results that follow it. A failure is raised."""
        while not self._poll_next_result():
            self._session.check_can_wait()
            self._wakeups.get()
        chunk = self._chunks[0]
        values, pins, load_inline = chunk.values, chunk.pins, self._function.get_inline_loader()
        results = []
        for id in chunk.unread_ids:
            value = values.get(id)
            if value is None or value.failure or id in pins:
                break
            results.append(load_inline(value.data))  # type: ignore[arg-type]  # without a pin, it is bytes
        if not results:
            id = chunk.unread_ids.start
            results.append(self._load_result(values[id], pins.pop(id, None)))
        self._read_count += len(results)
        chunk.unread_ids = chunk.unread_ids[len(results) :]
        if not chunk.unread_ids:
            self._chunks.popleft()
        return results

    def _load_result(self, value: Value, pin: ObjectPin | None) -> Any:
        """Return the result in `value`, which `pin` keeps, or raise its exception."""
        if isinstance(value.data, Stored):
            self._stored_result_bytes += value.data.size
        payload = self._session.reader.read_payload(value, pin, None)
        result, error = load_outcome(value, pin, payload, self._function.get_result_dependencies())
        if error is not None:
            raise error
        return result

    def _cancel_unread(self) -> None:
        self._is_closed = True
        if chunks := self._chunks.copy():
            self._session.cancel_tasks(chain(*(chunk.unread_ids for chunk in chunks)))
            self._chunks.clear()

    def _start_input_thread(self) -> Callable[[int], bool]:
        """Start the thread that reads the input, and return the replacement for `_submit_chunk`."""
        self._argument_sets = takewhile(lambda _: not self._is_closed, self._argument_sets)
        context = contextvars.copy_context()
        threading.Thread(target=self._serve_input_requests, name="scaler-imap", daemon=True, context=context).start()
        return self._request_chunk

    def _request_chunk(self, max_size: int) -> bool:
        """Have the input thread run `_submit_chunk(max_size)`. Return early if it is slow and a result has arrived.

        The caller otherwise waits, so that a fast input never runs concurrently with the program.
        """
        if self._input_deadline is None and self._has_more_input:
            self._input_deadline = time.monotonic() + INPUT_TIMEOUT_SECONDS
            self._input_requests.put(max_size)
        while deadline := self._input_deadline:
            if time.monotonic() >= deadline:
                self._submit_encoded_calls()
                if self._poll_next_result():
                    return True
                self._session.check_open()
            wait_for_item(self._wakeups, INPUT_TIMEOUT_SECONDS)
        return self._has_more_input

    def _serve_input_requests(self) -> None:
        """Run `_submit_chunk` for each request, and record the end of the input or its exception."""
        while max_size := self._input_requests.get():
            try:
                try:
                    self._has_more_input = self._submit_chunk(max_size)
                finally:
                    self._submit_encoded_calls()  # the items before an error
            except BaseException as error:
                self._input_error, self._has_more_input = error, False
            self._input_deadline = None
            self._wakeups.put(None)


def needs_input_thread(iterables: Iterable[object]) -> bool:
    """Return whether reading `iterables` may block, and can be done on another thread."""
    iterators = [iterable for iterable in iterables if not isinstance(iterable, Collection)]
    return bool(iterators) and not _refers_to_sqlite(iterators)


def _refers_to_sqlite(objects: list[Any]) -> bool:
    """Return whether the iterators `objects` refer to an SQLite object, which only its own thread may use."""
    if (sqlite3 := sys.modules.get("sqlite3")) is None:
        return False
    for _ in range(MAX_ITERATOR_DEPTH):
        if any(issubclass(type(obj), sqlite3.Connection | sqlite3.Cursor) for obj in objects):
            return True
        frames = [obj.gi_frame for obj in objects if type(obj) is GeneratorType and obj.gi_frame]
        containers = [obj for obj in objects if hasattr(type(obj), "__next__") or type(obj) in (CellType, tuple)]
        objects = gc.get_referents(*containers)
        objects += [frame.f_globals.get(name) for frame in frames for name in frame.f_code.co_names]
    return False

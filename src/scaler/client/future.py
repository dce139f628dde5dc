"""The future of one task: a `concurrent.futures.Future` that has no lock."""

import time
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError, Future, InvalidStateError
from queue import SimpleQueue
from typing import Any

from scaler.client import wait_support
from scaler.client.callbacks import Callback, run_callback
from scaler.client.core.records import ObjectPin, Scope
from scaler.client.result_reader import DownloadTimeoutError, Outcome, load_outcome
from scaler.client.session import Session
from scaler.client.threads import wait_for_item
from scaler.protocol.values import CANCELLED, FailureKind, Id, Profile, Value
from scaler.serialization.payloads import load
from scaler.serialization.references import Referable, ReferenceKind, reduce_reference
lazy from scaler.client import asyncio_support

type Listener = tuple[Callable[[Any, Any], object], Any]
"""A function that never blocks and its first argument. It is called once, with the future as its second argument."""

_STACK_GLOBAL_OPCODE = 0x93  # a pickle without it imports and calls nothing
_NO_LISTENERS: list[Listener] = []  # shared and never modified, which saves an allocation for most futures


class ScalerFuture[T](Future[T], Referable):
    """The future of the task or object `id`, which belongs to `scope` in `session`."""

    value: Value | None = None  # the serialized outcome
    pin: ObjectPin | None = None
    is_awaited_at_exit = False  # as the tasks of the standard library's executors are
    code_dependencies: Any = None  # what the context of a task that reads the value must have
    is_message_pack = False
    _listeners: list[Listener] = _NO_LISTENERS
    _outcome: Outcome | None = None
    _preload_error: Exception | None = None  # raised by the next read only, so that a later one retries

    def __init__(self, id: Id, scope: Scope, session: Session) -> None:
        self.id = id
        self.scope = scope
        self.session = session

    # The interface of `concurrent.futures.Future`, and Scaler's extensions.

    @property
    def task_id(self) -> bytes:
        return self.id.to_bytes(8)

    def done(self) -> bool:
        return self.value is not None

    def running(self) -> bool:
        """Return True from submission until the task ends. A running task can still be cancelled."""
        return self.value is None

    def cancelled(self) -> bool:
        value = self.value
        return value is not None and value.failure is not None and value.failure.kind is FailureKind.CANCELLED

    def has_failed(self) -> bool:
        """Return whether the task raised an exception or was cancelled, without loading its result."""
        return self.value is not None and self.value.failure is not None

    def cancel(self, timeout: float | None = None) -> bool:
        """Stop the task, its dependents and its children. Return False if it has finished. `timeout` is ignored."""
        if self.value is None:
            self.session.cancel_tasks((self.id,))
            try:
                self.resolve(self.id, CANCELLED, None)
            except BaseException:  # a signal handler raised it, and the remaining listeners must still run
                self._notify_listeners()
                raise
        return self.cancelled()

    def result(self, timeout: float | None = None) -> T:
        """Return the task's result or raise its exception. `timeout`, in seconds, also covers the download."""
        result, error = self._outcome or self._load_outcome(timeout)
        if error is None:
            return result  # type: ignore[no-any-return]
        try:
            raise error
        finally:
            del self, error  # the traceback refers to this frame

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """Return the exception that `result(timeout)` would raise, or None."""
        if self.value and not self.value.failure and wait_support.is_called_by_wait():
            return None  # `wait` must not download a result
        return (self._outcome or self._load_outcome(timeout))[1]

    def add_done_callback(self, fn: Callback) -> None:
        """Call `fn(future)` when the task ends, on a thread of the client. It may use the client and wait for results.

        The callbacks of `asyncio.wait` and `asyncio.wrap_future` run on their event loop, once the result is loaded.
        """
        module_name = getattr(fn, "__module__", None)
        if module_name in ("asyncio.tasks", "asyncio.futures") and asyncio_support.add_loop_callback(self, fn):
            return
        if not self.add_listener((self.session.callbacks.schedule, fn)):
            run_callback(fn, self)

    def remove_done_callback(self, fn: Callback) -> int:
        """Unregister the callback `fn`, and return the number of registrations removed."""
        return sum(self.remove_listener(listener) for listener in self._listeners.copy() if listener[1] == fn)

    def profiling_info(self) -> Profile:
        """Return the task's duration, CPU time and peak memory."""
        if self.value is None:
            raise ValueError("the task has not ended, so it has no profile yet")
        if self.value.profile is None:
            raise ValueError("the task has no profile, because it did not run to completion")
        return self.value.profile

    def set_result(self, result: T) -> None:
        raise InvalidStateError("only its task can set the result of a Scaler future")

    def set_exception(self, exception: BaseException | None) -> None:
        raise InvalidStateError("only its task can set the exception of a Scaler future")

    def __await__(self) -> Generator[Any, None, T]:
        """Wait for the result without blocking the event loop. Cancelling the awaiting coroutine cancels the task."""
        yield from asyncio_support.wait_until_loaded(self)
        return self.result()

    def __reduce__(self) -> tuple[Any, ...]:
        return reduce_reference(self, ReferenceKind.FUTURE)

    def __repr__(self) -> str:
        state = "unfinished" if self.value is None else "finished"
        if self.value and (failure := self.value.failure):
            state = "cancelled" if self.cancelled() else f"failed with {failure.message!r}"
        return f"<ScalerFuture {self.task_id.hex()} {state}>"

    # The private attributes that `concurrent.futures` and `asyncio` use.

    _condition = wait_support.state_snapshot  # type: ignore[assignment]
    _state = property(wait_support.state_snapshot.get_state)
    _waiters = property(wait_support.WaiterList)

    def _get_snapshot(self) -> tuple[bool, bool, Any, BaseException | None]:
        """Return (done, cancelled, result, exception)."""
        if self.value is None:
            return False, False, None, None
        return (True, True, None, None) if self.cancelled() else (True, False, *self._load_outcome(None))

    # The interface for the rest of the client.

    def resolve(self, id: Id, value: Value, pin: ObjectPin | None) -> None:
        """Accept `value` and `pin` as the outcome of `id`, unless `cancel` or the session has set one first."""
        if self.value is None:  # CPython switches threads and runs signal handlers only at calls and backward jumps
            self.pin = pin
            self.value = value
            if self._listeners:
                self._notify_listeners()

    def add_listener(self, listener: Listener) -> bool:
        """Register `listener` and return True. Return False, without calling it, if the future is done."""
        if self.value is not None:
            return False
        if self._listeners is _NO_LISTENERS:  # atomic, like `resolve`
            self._listeners = []
        self._listeners.append(listener)
        return self.value is None or not self.remove_listener(listener)

    def remove_listener(self, listener: Listener) -> bool:
        """Unregister `listener`, and return whether it was still registered."""
        try:
            self._listeners.remove(listener)
        except ValueError:
            return False
        return True

    def is_load_trivial(self) -> bool:
        """Return whether the future is done, and reading it needs neither I/O nor any of the program's code."""
        value = self.value
        return value is not None and bool(
            self._outcome or (type(value.data) is bytes and _STACK_GLOBAL_OPCODE not in value.data)
        )

    def preload_outcome(self) -> None:
        """Load the outcome of a finished task, so that the next read does not block even if loading fails."""
        error = self._load_outcome(None)[1]
        if self._outcome is None and isinstance(error, Exception):
            self._preload_error = error

    def _notify_listeners(self) -> None:
        """Remove and call each listener, if the future is done."""
        while self._listeners and self.value is not None:
            try:
                notify, target = self._listeners.pop(0)
            except IndexError:  # another thread has removed it
                return
            notify(target, self)

    def _load_outcome(self, timeout_seconds: float | None) -> Outcome:
        """Return the outcome within `timeout_seconds`. An error in reading or loading it is returned but not cached."""
        if self.value is None:
            timeout_seconds = self._wait_until_done(timeout_seconds)
        value, pin = self.value, self.pin
        assert value
        if value.failure and self.cancelled():
            raise CancelledError
        if self._outcome or self._preload_error:
            error, self._preload_error = self._preload_error, None
            return self._outcome or (None, error)
        payload: Any = value.data
        try:
            if pin or value.failure:
                payload = self.session.reader.read_payload(value, pin, timeout_seconds)
                outcome = load_outcome(value, pin, payload, self.code_dependencies)
            else:
                outcome = load(payload), None
        except DownloadTimeoutError:
            raise
        except Exception as error:
            return self._outcome or (None, error)
        self._outcome = outcome = self._outcome or outcome  # concurrent loads all return the first outcome
        if pin:
            pin.is_loaded, pin.buffer = True, None
        return outcome

    def _wait_until_done(self, timeout_seconds: float | None) -> float | None:
        """Return what remains of `timeout_seconds` when the task ends, or raise `TimeoutError`."""
        self.session.check_can_wait()
        deadline = None if timeout_seconds is None else time.monotonic() + timeout_seconds
        wakeups: SimpleQueue[Any] = SimpleQueue()
        listener = SimpleQueue.put, wakeups
        try:
            if self.add_listener(listener) and not wait_for_item(wakeups, timeout_seconds) and self.value is None:
                raise TimeoutError(f"the task did not end within {timeout_seconds} seconds, and continues")
        finally:
            if self._listeners:
                self.remove_listener(listener)
        return deadline and max(0, deadline - time.monotonic())

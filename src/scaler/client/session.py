"""A session joins a state machine, a transport and a result reader.

The program's threads do not run the state machine (see `threads`). They append commands to an inbox, and the session's
own threads apply them under its lock, which is never held across I/O.
"""

import atexit
import concurrent.futures
import os
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count, islice
from queue import SimpleQueue
from typing import Any

from scaler.client.callbacks import CallbackQueue
from scaler.client.console import print_output, warn_task_waiting
from scaler.client.core.outbox import create_submit
from scaler.client.core.records import Handle, ObjectPin, Scope, Submission
from scaler.client.core.state_machine import ClientStateMachine
from scaler.client.result_reader import ResultReader
from scaler.client.threads import SessionThreads, call_uninterrupted, wait_for_item
from scaler.client.transfers import ObjectTransfers
from scaler.client.transport import GOODBYE_TIMEOUT_SECONDS, MessageWriter, Transport
from scaler.errors import DisconnectedError, ScalerError
from scaler.protocol import messages
from scaler.protocol.values import CANCELLED, SEQUENCE_BITS, FailureKind, Id, Stored, Value, create_failure
from scaler.storage.object_manager import ObjectManager
from scaler.transport.address import Address
from scaler.transport.registration import get_process_origin

type FutureFactory = Callable[[Id, Scope, Session], Handle]

# For a batch, or below this many unfinished tasks, `submit` writes to the socket itself, which saves a thread switch.
MAX_DIRECT_TASKS = 8
MAX_DEFERRED_DROPS = 256
OUTAGE_DOWNLOAD_SECONDS = 1.0  # how long closing tries to download results through a scheduler that is unreachable
LOCK_REPLY_TIMEOUT_SECONDS = 2.0  # how long an expired lock request waits for an unresponsive scheduler

_CLOSED_REASON = "the client is closed"
_FORKED_REASON = "a client cannot be used in a process that was forked from its own: open a new one"

_open_sessions: set[Session] = set()


class Session:
    """A session with the scheduler at `address`, authenticated by `token`, that outlasts outages of `timeout_seconds`.

    `create_future` creates the futures that results refer to. `is_nested` means that it belongs to a worker process.
    """

    def __init__(
        self,
        address: Address,
        token: str,
        timeout_seconds: float,
        create_future: FutureFactory,
        *,
        is_nested: bool = False,
    ) -> None:
        hello = messages.ClientHello(get_process_origin(), is_nested, timeout_seconds=float(timeout_seconds))
        self.address = address
        self.is_nested = is_nested
        self.close_reason = ""  # empty while the session is open
        self.has_timed_out = False  # it was closed because the scheduler stayed unreachable
        self.epoch = 0  # incremented when objects that were stored earlier may have been deleted
        self.written_bytes = 0  # the total size of the objects written so far
        self._transport = Transport(address, token, hello, partial(self._open_object_manager, token, hello))
        self.welcome = self._transport.welcome
        number = self.welcome.session
        self._ids = count((number << SEQUENCE_BITS) + 1)
        self.allocate_id: Callable[[], Id] = self._ids.__next__
        self._lock = threading.Lock()  # guards the next two
        self._writer = self._transport.writer  # of the connection that the state machine's messages are meant for
        self._state = ClientStateMachine(
            number, lambda id, scope: create_future(id, scope, self), self._transport.wake_sender
        )
        self._state.backlogs.worker_count = self.welcome.workers
        self._inbox: deque[tuple[Callable[..., object], tuple[Any, ...]]] = deque()
        self._transfers = ObjectTransfers(self._object_manager, number)
        self.reader = ResultReader(self._transfers, self._state.pins.prefetch_candidates)
        self.callbacks = CallbackQueue(self._transport.is_current_thread_reading)  # the program's
        self.notifications = CallbackQueue(self._transport.is_current_thread_reading)  # of `wait` and `as_completed`
        self._reply_queues: set[SimpleQueue[None]] = set()  # of the blocked threads, which closing wakes
        self._flush_callbacks: list[Callable[[], object]] = []
        self._on_abandoned_close: Callable[[], object] | None = None
        self._close_lock = threading.Lock()
        self._is_close_finished = False
        self._threads = SessionThreads(self._close_after_failure)
        _open_sessions.add(self)
        if not is_nested:
            atexit.register(self._close_at_exit)
        self._transport.start_threads(self, self._threads)

    # State. Any thread may read these.

    @property
    def worker_count(self) -> int:
        return self._state.backlogs.worker_count

    @property
    def inline_limit_bytes(self) -> int:
        return self._state.inline_limit_bytes

    def estimate_pending_count(self) -> int:
        """Return at least the number of unfinished submissions, without waiting for the lock."""
        return len(self._inbox) + len(self._state.pending)

    def count_pending(self) -> int:
        """Return the number of unfinished tasks."""
        return self.read_state(lambda state: len(state.pending)) if self._inbox else len(self._state.pending)

    def read_state[T](self, query: Callable[[ClientStateMachine], T]) -> T:
        """Return `query(state machine)`, evaluated under the lock after every earlier command."""
        self.check_can_wait()
        return call_uninterrupted(partial(self._apply_query, query))

    def check_open(self) -> None:
        if self.close_reason:
            raise DisconnectedError(self.close_reason)

    def check_can_wait(self) -> None:
        """Raise an error if nothing could end a wait for the session on this thread."""
        if self.close_reason is _FORKED_REASON:
            raise DisconnectedError(_FORKED_REASON)
        if self._threads.is_current_thread_busy():
            raise RuntimeError("a finalizer that runs on one of the client's own threads cannot wait for that client")

    # Commands. Any thread, signal handler or finalizer may call these.

    def allocate_ids(self, id_count: int) -> Id:
        """Return the first of `id_count` consecutive ids. This is one call into C, and therefore atomic."""
        return next(islice(self._ids, id_count - 1, None)) - id_count + 1

    def submit(self, submission: Submission) -> None:
        """Send the tasks of `submission`. If their arguments need a large upload, wait for it, as backpressure."""
        transport, writer = self._transport, self._writer
        if (
            not transport.is_flush_requested
            and len(self._inbox) + (len(submission.calls) == 1 and len(self._state.pending)) < MAX_DIRECT_TASKS
            and writer.allows_direct_writes
            and not submission.stored_argument_bytes
            and writer.try_send_directly(self._prepare_direct_submit, (submission, writer))
        ):
            if writer.unsent_data:
                transport.request_flush()
        else:
            self._inbox.append((self._state.submit, (submission,)))
            transport.request_flush()
            if submission.stored_argument_bytes and self._transfers.has_pending_uploads:
                self._wait_for_large_uploads(submission.inputs)
        if self.close_reason:  # checked last: if the session closes later, it finds the submission in the inbox
            raise DisconnectedError(self.close_reason)

    def write_object(self, chunks: list[Any]) -> Stored:
        """Write `chunks` to this machine's node store as a new object."""
        self.check_open()
        stored = self._transfers.write(chunks)
        self.written_bytes += stored.size
        return stored

    def add_object(self, handle: Handle, *, is_argument: bool) -> None:
        """Keep the pinned value of `handle` in the cluster. If `is_argument`, it is sent along with its task."""
        self._inbox.append((self._state.add_object, (handle.id, handle.pin, is_argument)))
        if not is_argument:
            self._transport.request_flush()

    def wait_for_upload(self, handle: Handle) -> None:
        """Wait until the value of `handle` has been uploaded, if it is large."""
        if self._transfers.has_pending_uploads:
            self._wait_for_large_uploads([handle])

    def add_promise(self, handle: Handle) -> None:
        """Declare `handle` as an object whose value `fulfill_promise` provides later."""
        self._send_command(self._state.add_promise, handle.id, handle, handle.scope)
        self.check_open()

    def fulfill_promise(self, id: Id, value: Value, inner_handles: tuple[Handle, ...]) -> None:
        self._send_command(self._state.fulfill_promise, id, value, inner_handles)

    def cancel_tasks(self, ids: Iterable[Id]) -> None:
        self._send_command(self._state.cancel_tasks, ids)

    def clear_scope(self, scope: Scope) -> None:
        """Cancel the tasks of `scope` and drop its objects. Its futures are cancelled when this returns."""
        self._send_command(self._state.clear_scope, scope)
        if not self._threads.is_current_thread_busy():
            self.read_state(lambda _: None)

    def end_parent_task(self, parent_id: Id, closed_scopes: set[Scope], returned_handles: tuple[Handle, ...]) -> None:
        """Transfer `returned_handles` to the result of `parent_id`, and cancel the other tasks of `closed_scopes`."""
        self._send_command(self._state.cancel_scopes, closed_scopes, returned_handles)
        if returned_handles:
            self._send_command(self._state.transfer_ownership, parent_id, returned_handles)

    def request_cluster_shutdown(self) -> None:
        self.check_open()
        self._send_command(self._state.outbox.add_message, messages.Shutdown())
        self.sync(GOODBYE_TIMEOUT_SECONDS)

    def sync(self, timeout_seconds: float | None = None) -> bool:
        """Wait until the scheduler has replied to every earlier command. Return False after `timeout_seconds`."""
        request = partial(self._send_command, self._state.requests.request_sync, self.allocate_id())
        return self._wait_for_reply(request, timeout_seconds)

    def acquire_lock(self, name: str, timeout_seconds: float | None) -> int | None:
        """Acquire the cluster lock `name`. Return the id for `release_lock`, or None after `timeout_seconds`."""
        request_id, requests = self.allocate_id(), self._state.requests
        try:
            request = partial(self._send_command, requests.acquire_lock, name, request_id)
            if self._wait_for_reply(request, timeout_seconds):
                return request_id
            self.sync(LOCK_REPLY_TIMEOUT_SECONDS)  # a free lock is acquired even if the timeout is under a round trip
            self.check_open()
            if self.read_state(lambda _: requests.is_lock_held(request_id)):
                return request_id
        except BaseException:  # such as the cancellation of the enclosing task
            self.release_lock(request_id)
            raise
        self.release_lock(request_id)
        return None

    def release_lock(self, request_id: int) -> None:
        self._send_command(self._state.requests.release_lock, request_id)

    def close(self, *, keep_results: bool = True) -> bool:
        """Cancel the unfinished tasks and end the session. If `keep_results`, first save the unread results.

        Return whether it has finished. It continues in the background if waiting could deadlock.
        """
        if self.close_reason is _FORKED_REASON:  # the tasks and their callbacks belong to the parent process
            return False
        can_wait = not self._threads.is_current_thread_busy() and not _is_reentrant_call()
        finished: SimpleQueue[None] = SimpleQueue()
        self._start_closing(_CLOSED_REASON, keep_results=keep_results, on_finished=partial(finished.put, None))
        if can_wait:
            finished.get()
            self.callbacks.wait_until_drained()
        return can_wait

    def close_when_idle(self, on_closed: Callable[[], object]) -> None:
        """Close the session once it has no unfinished task, and then call `on_closed`. This is for a finalizer."""
        self._on_abandoned_close = on_closed
        self._transport.request_flush()
        if self._is_close_finished:
            on_closed()

    def close_after_fork(self) -> None:
        """Detach a forked child, which has none of the session's threads, from its parent's session."""
        self.close_reason = _FORKED_REASON
        self._transport.close_after_fork()

    def _send_command(self, command: Callable[..., object], *arguments: object) -> None:
        if not self._is_close_finished:
            self._inbox.append((command, arguments))
            self._transport.request_flush()

    def _prepare_direct_submit(self, request: tuple[Submission, MessageWriter]) -> messages.Submit | None:
        """Return the message for the submission in `request`, or None if it could overtake an unsent message."""
        transport, submission = self._transport, request[0]
        if transport.is_flush_requested or transport.is_flushing or not self._state.is_within_quota():
            return None
        self._inbox.append((self._record_direct_submit, request))
        return create_submit(submission, submission.calls, set())

    def _record_direct_submit(self, submission: Submission, writer: MessageWriter) -> None:
        """Add `submission`, which was written to `writer`. It is sent again if that connection has been replaced."""
        self._state.submit(submission, writer is self._writer)

    def _wait_for_large_uploads(self, handles: list[Handle]) -> None:
        is_small = self._transfers.should_batch_upload(handle.value for handle in handles)
        if not is_small and not self._threads.is_current_thread_busy():
            self._wait_for_reply(partial(self._send_command, self._flush_callbacks.append), None)

    def _wait_for_reply(self, request: Callable[[Callable[[], object]], None], timeout_seconds: float | None) -> bool:
        """Call `request(callback)`. Return whether `callback` ran within `timeout_seconds`, with the session open."""
        self.check_can_wait()
        replies: SimpleQueue[None] = SimpleQueue()
        try:
            self._reply_queues.add(replies)
            request(partial(replies.put, None))
            return not self.close_reason and wait_for_item(replies, timeout_seconds) and not self.close_reason
        finally:
            self._reply_queues.discard(replies)

    # The transport's handler. These run on the session's threads.

    def flush_messages(self) -> None:
        """Apply the queued commands, upload the objects that their messages announce, and send the messages."""
        with self._lock:
            if self.close_reason:
                return
            self._apply_commands()
            writer, outgoing = self._writer, self._state.take_messages()
            discarded_objects, released_keys = self._state.pins.take_garbage()
            flush_callbacks, self._flush_callbacks[:] = self._flush_callbacks.copy(), ()
            is_abandoned = self._on_abandoned_close and not self._state.pending
        if discarded_objects:
            self._transfers.discard(discarded_objects)
        if self._transfers.has_pending_uploads:
            self._transfers.upload_values(outgoing)
        for callback in flush_callbacks:
            callback()
        if outgoing or writer.unsent_data:
            writer.send_messages(outgoing)
        if released_keys:
            self._object_manager.delete_copies(released_keys)
        if is_abandoned:
            self._start_closing("the client was garbage collected")

    def has_deferred_messages(self) -> bool:
        return bool(self._state.pins.dropped_ids) and not self.close_reason

    def on_messages(self, received: list[Any]) -> None:
        """Apply the queued commands and then the messages in `received`."""
        state, unhandled_messages = self._state, []
        with self._lock:
            if self.close_reason:
                return
            self._apply_commands()
            for message in received:
                if (
                    type(message) is messages.OwnershipTransfer
                ):  # no direct submit may use its futures before they are held
                    self._transport.request_flush()
                if not state.on_message(message):
                    unhandled_messages.append(message)
            if state.outbox.messages or len(state.pins.dropped_ids) > MAX_DEFERRED_DROPS or self._on_abandoned_close:
                self._transport.request_flush()
        for message in unhandled_messages:
            match message:
                case messages.Output():
                    print_output(message)
                case messages.Unschedulable(reason):
                    self.callbacks.schedule(warn_task_waiting, reason)
                case messages.Refused(reason):  # a new connection would resend the same messages
                    self._start_closing(f"the scheduler at {self.address} refused a message of this client: {reason}")
                case messages.ShuttingDown():
                    self._start_closing(f"the scheduler at {self.address} has shut down")

    def on_reconnected(self, writer: MessageWriter, welcome: messages.Welcome) -> None:
        """Resend the session's state through `writer`. If `welcome` says that it had expired, start a new epoch."""
        with self._lock:
            if self.close_reason:
                return
            self._transport.request_flush()
            self._apply_commands()
            self._state.on_reconnected()
            self._writer = writer
            self.epoch += welcome.has_expired

    def on_reconnect_failed(self, error: ScalerError) -> None:
        if not self.close_reason:
            self.has_timed_out = type(error) is DisconnectedError
            self.epoch += self.has_timed_out
            self._start_closing(f"lost the scheduler: {error}")

    def get_deferred_work(self) -> Callable[[], None] | None:
        return self._run_callbacks if self.notifications.scheduled or self.callbacks.scheduled else None

    def _run_callbacks(self) -> None:
        self.notifications.drain()
        self.callbacks.drain()

    def _apply_commands(self) -> None:
        """Apply the inbox. Each command is removed afterwards, so that `estimate_pending_count` never misses it."""
        inbox = self._inbox
        while inbox:
            command, arguments = inbox[0]
            try:
                command(*arguments)
            finally:
                inbox.popleft()

    def _apply_query[T](self, query: Callable[[ClientStateMachine], T]) -> T:
        with self._threads.mark_busy(), self._lock:
            self._apply_commands()
            return query(self._state)

    def _open_object_manager(self, token: str, hello: messages.ClientHello, welcome: messages.Welcome) -> None:
        """Connect to the store in `welcome` with `token` and the timeout in `hello`, and verify it."""
        self._object_manager = ObjectManager.connect(
            welcome.cluster_id, welcome.store, self.address, token, reconnect_seconds=hello.timeout_seconds
        )
        if hello.nested:  # its group has verified the store, which may be down at the moment
            return
        try:
            self._object_manager.verify_store()
        except ScalerError:
            self._object_manager.close()
            raise

    # Closing.

    def _close_at_exit(self) -> None:
        try:
            if not self.close_reason:
                receivers: list[Any] = self.read_state(lambda state: [task.receiver for task in state.pending.values()])
                concurrent.futures.wait(
                    [receiver for receiver in receivers if getattr(receiver, "is_awaited_at_exit", False)]
                )
        finally:
            self.close(keep_results=False)

    def _close_after_failure(self, description: str) -> None:
        self.close_reason = self.close_reason or description
        self._finish_closing(keep_results=True, on_finished=None)

    def _start_closing(
        self, reason: str, *, keep_results: bool = True, on_finished: Callable[[], object] | None = None
    ) -> None:
        """Refuse new tasks with `reason`, and run `_finish_closing(keep_results, on_finished)` on a thread."""
        self.close_reason = self.close_reason or reason
        self._threads.start_thread("closer", partial(self._finish_closing, keep_results, on_finished))

    def _finish_closing(self, keep_results: bool, on_finished: Callable[[], object] | None) -> None:
        """End the futures and the connection, once. If `keep_results`, save unread ones. Then call `on_finished`."""
        with self._close_lock, ExitStack() as cleanup:  # each step runs even if an earlier one raises an exception
            if on_finished:
                cleanup.callback(on_finished)
            if self._is_close_finished:
                return
            cleanup.callback(self._mark_closed)
            cleanup.callback(self._release_objects)
            cleanup.callback(self._transport.close)
            pins = self._abort_pending()
            is_store_down = not self._transport.is_connected and not self.welcome.store.url
            # The program cannot close an abandoned session, so it may still pass its references to another client.
            kept_pins = [pin for pin in pins if keep_results and (pin.is_result or self._on_abandoned_close)]
            self.reader.save_results(kept_pins, OUTAGE_DOWNLOAD_SECONDS if is_store_down else None, self.close_reason)

    def _abort_pending(self) -> list[ObjectPin]:
        """Cancel or fail every unfinished task, and wake the threads that wait for replies. Return the live pins."""
        outcome = (
            CANCELLED
            if self.close_reason is _CLOSED_REASON
            else create_failure(FailureKind.DISCONNECTED, self.close_reason)
        )
        for replies in self._reply_queues.copy():
            replies.put(None)
        with self._lock:
            while self._inbox:
                with suppress(Exception):  # the state machine may be what failed
                    self._apply_commands()
            self._state.abort_pending(outcome)
            return list(self._state.pins.get_live_pins().values())

    def _release_objects(self) -> None:
        """Delete this machine's copies of the session's objects, and close the object manager."""
        with self._lock:
            self._state.pins.release_all_pins()
            discarded_objects, released_keys = self._state.pins.take_garbage()
        self._transfers.discard(discarded_objects)
        self._object_manager.delete_copies(released_keys)  # other processes on this machine may share the cache
        self._object_manager.close()

    def _mark_closed(self) -> None:
        """Unregister the session, and stop its callback threads."""
        self._is_close_finished = True
        _open_sessions.discard(self)
        atexit.unregister(self._close_at_exit)
        self.notifications.stop_thread()
        self.callbacks.stop_thread()
        if self._on_abandoned_close:
            self._on_abandoned_close()


def _is_reentrant_call() -> bool:
    """Return whether the caller is a signal handler or finalizer that interrupted a direct write or the storage layer.

    The interrupted code may hold a lock that closing needs.
    """
    return any(
        frame.f_code is MessageWriter.try_send_directly.__code__
        or frame.f_globals.get("__name__", "").startswith("scaler.storage.")
        for frame, _ in traceback.walk_stack(None)
    )


def _close_sessions_after_fork() -> None:
    while _open_sessions:
        _open_sessions.pop().close_after_fork()


os.register_at_fork(after_in_child=_close_sessions_after_fork)

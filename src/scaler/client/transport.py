"""A session's connection to the scheduler: sending, receiving and reconnecting. It does not interpret messages."""

import logging
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, Protocol

from msgspec.structs import replace

from scaler.client.threads import SessionThreads
from scaler.errors import ScalerError
from scaler.protocol.frames import encode_frames
from scaler.protocol.messages import ClientHello, CloseSession, Message, ToClient, Welcome
from scaler.system.network import SharedPoller
from scaler.transport.address import Address
from scaler.transport.connection import Connection
from scaler.transport.registration import PING_TIMEOUT_SECONDS, register_with_scheduler
from scaler.transport.retry import retry_until_timeout

logger = logging.getLogger(__name__)

CONNECT_TIMEOUT_SECONDS = 2.0  # long enough for a scheduler that was started together with the program
GOODBYE_TIMEOUT_SECONDS = 5.0
# A direct write never blocks, so one that holds the lock for this long has been interrupted by a signal handler.
WRITE_LOCK_TIMEOUT_SECONDS = 1.0
IDLE_FLUSH_SECONDS = 0.05  # the delay of messages that are not urgent, once nothing more arrives

_MSG_DONTWAIT = int(socket.MSG_DONTWAIT)


class TransportHandler(Protocol):
    """The session's side of a `Transport`. Only `flush_messages` is called on the sender thread."""

    def flush_messages(self) -> None: ...

    def has_deferred_messages(self) -> bool:
        """Return whether there are messages to send once the connection is idle."""

    def on_messages(self, received: list[Any]) -> None: ...

    def on_reconnected(self, writer: MessageWriter, welcome: Welcome) -> None: ...

    def on_reconnect_failed(self, error: ScalerError) -> None: ...

    def get_deferred_work(self) -> Callable[[], None] | None:
        """Return what a receiver thread must run after `on_messages`, which may block, or None."""


class MessageWriter:
    """Writes whole frames to `connection`. After any failure it shuts the connection down, to cause a reconnection."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        # Encryption takes a lock that the receiver needs, which the program's threads must not hold.
        self.allows_direct_writes = not (connection.channel and connection.channel.is_encrypted)
        self.unsent_data = b""  # the remainder of a direct write
        self._lock = threading.Lock()

    def send_messages(self, batch: list[Message], timeout_seconds: float = WRITE_LOCK_TIMEOUT_SECONDS) -> bool:
        """Send `batch`, waiting `timeout_seconds` for any other write to end. Return whether it succeeded."""
        if self._lock.acquire(timeout=timeout_seconds):
            try:
                if self.unsent_data:
                    self.connection.socket.sendall(self.unsent_data)
                    self.unsent_data = b""
                if batch:
                    self.connection.send(batch)
                return True
            except OSError as error:
                logger.debug("cannot write to the scheduler: %s", error)
            finally:
                self._lock.release()
        self.connection.shutdown()
        return False

    def try_send_directly[T](self, create_message: Callable[[T], Message | None], argument: T) -> bool:
        """Send `create_message(argument)` without blocking. Return False if a write is in progress or it is None.

        Whatever the socket does not accept is left in `unsent_data`, for the next `send_messages`.
        """
        try:
            if not self._lock.acquire(False):
                return False
            try:
                if self.unsent_data or (message := create_message(argument)) is None:
                    return False
                data, sent_bytes = encode_frames((message,)), 0
                try:
                    sent_bytes = self.connection.socket.send(data, _MSG_DONTWAIT)
                finally:
                    if sent_bytes < len(data):
                        self.unsent_data = bytes(data[sent_bytes:])
            except OSError:  # `send_messages` retries, and handles a broken connection
                pass
            finally:
                self._lock.release()
        except BaseException:  # a signal handler raised it, so the state of the lock and of the frame is unknown
            self.connection.shutdown()
            raise
        return True

    def close(self) -> None:
        """Close the connection once no write is using its file descriptor."""
        self.connection.shutdown()
        is_locked = self._lock.acquire(timeout=WRITE_LOCK_TIMEOUT_SECONDS)
        self.connection.close()
        if is_locked:
            self._lock.release()


class Transport:
    """Connects to `address` with `token` and `hello`, and later reconnects for up to `hello.timeout_seconds`.

    `validate_welcome` may raise `ScalerError` to reject the first connection.
    """

    def __init__(
        self, address: Address, token: str, hello: ClientHello, validate_welcome: Callable[[Welcome], None]
    ) -> None:
        # A nested client's scheduler is known to exist, so its absence is an outage and not a wrong address.
        timeout_seconds = hello.timeout_seconds if hello.nested else min(CONNECT_TIMEOUT_SECONDS, hello.timeout_seconds)
        connection, self.welcome = retry_until_timeout(
            lambda: register_with_scheduler(address, token, hello, ToClient, validate_welcome), timeout_seconds
        )
        self.writer = MessageWriter(connection)
        self.is_connected = True
        self.is_flush_requested = False
        self.is_flushing = False
        self._address = address
        self._token = token
        self._hello = replace(hello, session=self.welcome.session)
        self._flush_wakeups: SimpleQueue[object] = SimpleQueue()
        self.wake_sender = self._flush_wakeups.put  # as `request_flush`, but in C; it takes any one argument
        self._poller = SharedPoller()
        self._poller.register(connection.socket)
        self._read_lock = threading.Lock()
        self._reading_thread_id = 0
        self._last_received_at = time.monotonic()
        self._receivers: list[threading.Thread] = []
        self._has_standby_receiver = False
        self._is_closing = False
        self._stopped = threading.Event()

    def start_threads(self, handler: TransportHandler, threads: SessionThreads) -> None:
        """Start a sender and a receiver in `threads`, which call `handler`."""
        self._handler, self._threads = handler, threads
        buffered_messages = self.writer.connection.pop_buffered_messages()
        threads.start_thread("sender", self._run_sender)
        self._receivers.append(threads.start_thread("receiver", lambda: self._run_receiver(buffered_messages)))

    def request_flush(self) -> None:
        """Wake the sender thread. This is safe in finalizers and signal handlers."""
        if not self.is_flush_requested:
            self.is_flush_requested = True
            self._flush_wakeups.put(None)

    def is_current_thread_reading(self) -> bool:
        return self._reading_thread_id == threading.get_ident()

    def close(self) -> None:
        """End the session in the scheduler, wait briefly for it to close the connection, and stop the threads."""
        self._is_closing = True
        self._flush_wakeups.put(None)
        if self.is_connected and self.writer.send_messages([CloseSession()], GOODBYE_TIMEOUT_SECONDS):
            self._stopped.wait(GOODBYE_TIMEOUT_SECONDS)
        self.writer.connection.shutdown()
        self._threads.start_thread("cleanup", self._close_descriptors)

    def close_after_fork(self) -> None:
        """Close this process's descriptors, leaving the parent's connection intact."""
        self.writer.connection.close()
        self._poller.close()

    def _close_descriptors(self) -> None:
        for receiver in self._receivers:
            receiver.join()
        self.writer.close()
        self._poller.close()

    def _run_sender(self) -> None:
        """Call the handler's `flush_messages` after each `request_flush`, until the transport closes."""
        while not self._is_closing:
            self._flush_wakeups.get()
            while not self._flush_wakeups.empty():
                self._flush_wakeups.get()
            self.is_flushing, self.is_flush_requested = True, False
            self._handler.flush_messages()
            self.is_flushing = False

    def _run_receiver(self, buffered_messages: list[Any]) -> None:
        """Handle `buffered_messages` and then all that arrive, until the transport stops.

        While this thread runs deferred work, a standby thread receives, so that a callback can wait for a result.
        """
        handler, thread_id = self._handler, threading.get_ident()
        try:
            while not self._stopped.is_set():
                timeout_seconds = IDLE_FLUSH_SECONDS if handler.has_deferred_messages() else PING_TIMEOUT_SECONDS
                has_peer_closed = not buffered_messages and self._poller.wait(timeout_seconds)
                with self._read_lock:
                    self._reading_thread_id = thread_id
                    try:
                        if received := buffered_messages or self._receive_messages(has_peer_closed):
                            handler.on_messages(received)
                    finally:
                        self._reading_thread_id = 0
                buffered_messages = received = []
                if work := handler.get_deferred_work():
                    self._run_deferred_work(work)
        finally:
            self._stop_receivers()

    def _run_deferred_work(self, work: Callable[[], None]) -> None:
        """Call `work`, which may block, after making sure that a standby thread receives in the meantime."""
        if not self._has_standby_receiver:
            self._has_standby_receiver = True
            self._receivers.append(self._threads.start_thread("standby-receiver", lambda: self._run_receiver([])))
        self._threads.busy_thread_ids.discard(threading.get_ident())
        work()
        self._threads.busy_thread_ids.add(threading.get_ident())

    def _receive_messages(self, has_peer_closed: bool) -> list[Any]:
        """Return the messages that have arrived, reconnecting if the connection is lost or silent.

        `has_peer_closed` means that the end of the stream follows the data, and needs another read.
        """
        connection = self.writer.connection
        try:
            received, has_more_data = connection.receive_nowait()
        except BlockingIOError:
            if time.monotonic() - self._last_received_at >= PING_TIMEOUT_SECONDS:
                return self._reconnect(f"no message for {PING_TIMEOUT_SECONDS:g} seconds")
            if self._handler.has_deferred_messages():
                self.request_flush()
            return []
        except OSError as error:
            return self._reconnect(str(error))
        self._last_received_at = time.monotonic()
        if has_more_data or has_peer_closed:
            self._poller.rearm(connection.socket)
        return received

    def _reconnect(self, cause: str) -> list[Any]:
        """Replace the connection that was lost by `cause`. Return the messages that arrived with the `Welcome`."""
        if self._stopped.is_set():  # the other receiver has stopped, and has woken this one
            return []
        logger.debug("lost the scheduler at %s: %s", self._address, cause)
        self.is_connected = False
        old_writer = self.writer
        old_writer.connection.shutdown()
        try:
            connection, welcome = retry_until_timeout(self._resume_session, self._hello.timeout_seconds)
        except ScalerError as error:
            self._stop_receivers()
            self._handler.on_reconnect_failed(error)
            return []
        self._poller.register(connection.socket)
        self.writer, self.is_connected, self._last_received_at = MessageWriter(connection), True, time.monotonic()
        old_writer.close()
        if self._is_closing:  # `close` may have found no connection
            self.writer.send_messages([CloseSession()])
        self._handler.on_reconnected(self.writer, welcome)
        return connection.pop_buffered_messages()

    def _resume_session(self) -> tuple[Connection, Welcome]:
        if self._is_closing:
            raise ScalerError("the client is closed")
        return register_with_scheduler(self._address, self._token, self._hello, ToClient, self._check_same_cluster)

    def _check_same_cluster(self, welcome: Welcome) -> None:
        if (welcome.cluster_id, welcome.store) != (self.welcome.cluster_id, self.welcome.store):
            raise ScalerError(f"the address {self._address} now belongs to another cluster")

    def _stop_receivers(self) -> None:
        """Wake both receiver threads, so that they exit. The connection stays writable, for a `CloseSession`."""
        self._stopped.set()
        with suppress(OSError):
            self.writer.connection.socket.shutdown(socket.SHUT_RD)
        self._poller.wake_all(self.writer.connection.socket)

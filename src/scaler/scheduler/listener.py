"""The scheduler's port. A connection is passed to the embedded store, or is authenticated before any frame is read."""

import asyncio
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

from scaler.errors import DisconnectedError
from scaler.protocol.messages import FromClient, FromGroup, Refused, Token
from scaler.scheduler.core.events import CongestionChanged, ConnectionLost, Event, MessagesReceived
from scaler.scheduler.core.state import ConnectionId
from scaler.scheduler.embedded_store import EmbeddedStore
from scaler.scheduler.tickets import RedeemedTickets
from scaler.system.network import is_peer_unreachable
from scaler.transport.admission import (
    ACCEPT_RETRY_SECONDS,
    UnauthenticatedConnections,
    get_open_file_limit,
    get_unauthenticated_limit,
)
from scaler.transport.async_connection import AsyncConnection
from scaler.transport.connection import compute_path_id, configure_socket
from scaler.transport.credentials import get_configuration_directory
from scaler.transport.handshake import PREFIX, ServerChannel, Service, is_store_greeting

RESERVED_DESCRIPTORS = 64  # for the store, Butlers, the dashboard and the event loop
LIVENESS_CHECK_INTERVAL_SECONDS = 4.0  # the check is one system call per peer
# Reading from a peer pauses while this much is buffered for it, so that it cannot make responses accumulate.
WRITE_BUFFER_LIMIT_BYTES = 4 * 2**20
# A TLS handshake takes a millisecond, so a thousand at once would block the loop for a second.
TLS_TIME_SLICE_SECONDS = 0.005


class PeerListener:
    def __init__(self, token: str, report_event: Callable[[Event], None], store: EmbeddedStore | None) -> None:
        """`report_event` gets the events of the connections that prove `token`. `store` gets those that request it."""
        self.token = token
        self.report_event = report_event
        self.store = store
        self.connections: dict[ConnectionId, PeerConnection] = {}  # the authenticated ones
        self.tickets = RedeemedTickets(get_configuration_directory() / "spent-tickets")
        self._loop = asyncio.get_running_loop()
        self._connection_ids = count(1)
        self.unauthenticated = UnauthenticatedConnections[PeerConnection](
            lambda connection: connection.transport.abort()
        )
        self._accept_tasks: set[asyncio.Task[None]] = set()  # for accepted sockets that have no connection object yet
        self._pending_tls: dict[PeerConnection, bytes] = {}  # with the data that each has sent
        self._is_closed = False
        self._check_liveness_at = 0.0

    def start(self, listener: socket.socket) -> None:
        if not self._is_closed:
            listener.setblocking(False)
            self._loop.add_reader(listener, self._accept_connections, listener)

    def close(self, listener: socket.socket) -> None:
        """Stop accepting on `listener`, and close every peer's connection once its write buffer is flushed."""
        self._is_closed = True
        self._loop.remove_reader(listener)
        for connection in list(self.connections.values()):
            connection.transport.close()

    def _accept_connections(self, listener: socket.socket) -> None:
        """Accept the whole backlog of `listener`. asyncio's server takes only one per loop iteration."""

        async def create_link(stream: socket.socket) -> None:
            with suppress(OSError):
                await self._loop.connect_accepted_socket(lambda: PeerConnection(self), stream)

        try:
            for _ in range(max(1, get_unauthenticated_limit() - len(self.unauthenticated) - len(self._accept_tasks))):
                self._accept_tasks.add(task := self._loop.create_task(create_link(listener.accept()[0])))
                task.add_done_callback(self._accept_tasks.remove)
        except BlockingIOError, ConnectionError:
            pass
        except OSError:
            self._loop.remove_reader(listener)
            self._loop.call_later(ACCEPT_RETRY_SECONDS, self.start, listener)

    def schedule_tls_handshake(self, connection: PeerConnection, data: bytes) -> None:
        if not self._pending_tls:
            self._loop.call_soon(self._run_tls_handshakes, time.monotonic())
        self._pending_tls[connection] = data
        connection.transport.pause_reading()

    def _run_tls_handshakes(self, scheduled_at: float) -> None:
        """Run handshakes for as long as other work has run since `scheduled_at`, newest first."""
        now = time.monotonic()
        deadline = now + max(TLS_TIME_SLICE_SECONDS, now - scheduled_at)
        try:
            while self._pending_tls and time.monotonic() < deadline:
                connection, data = self._pending_tls.popitem()
                if not connection.transport.is_closing():
                    connection.transport.resume_reading()
                    AsyncConnection.data_received(connection, data)
        finally:
            if self._pending_tls:
                self._loop.call_soon(self._run_tls_handshakes, time.monotonic())

    def admit_connection(self, connection: PeerConnection) -> None:
        """Assign an id to the authenticated `connection`, or refuse it if file descriptors are nearly exhausted."""
        if self._is_closed:
            connection.transport.abort()
        elif len(self.connections) >= get_open_file_limit() - get_unauthenticated_limit() - RESERVED_DESCRIPTORS:
            connection.refuse(
                f"it has {len(self.connections)} connections, all that its limit of {get_open_file_limit()} open files "
                "allows: raise `ulimit -Hn` where it starts"
            )
        else:
            self.unauthenticated.discard(connection)
            connection.connection_id = next(self._connection_ids)
            self.connections[connection.connection_id] = connection
            connection.transport.set_write_buffer_limits(WRITE_BUFFER_LIMIT_BYTES)

    def remove_connection(self, connection: PeerConnection) -> None:
        self.unauthenticated.discard(connection)
        self._pending_tls.pop(connection, None)
        if self.connections.pop(connection.connection_id, None):
            self.report_event(ConnectionLost(connection.connection_id))

    def close_stalled_connections(self) -> None:
        """Abort the connections whose handshake has timed out, or whose peer's machine no longer acknowledges data."""
        now = time.monotonic()
        self.unauthenticated.evict_expired(now)
        if now >= self._check_liveness_at:
            self._check_liveness_at = now + LIVENESS_CHECK_INTERVAL_SECONDS
            for connection in list(self.connections.values()):
                if (stream := connection.transport.get_extra_info("socket")) and is_peer_unreachable(stream):
                    connection.transport.abort()


class PeerConnection(AsyncConnection):
    channel: ServerChannel

    def __init__(self, listener: PeerListener) -> None:
        super().__init__(FromClient | FromGroup)
        self.connection_id: ConnectionId = 0  # until it is admitted
        self._listener = listener
        self._greeting: bytes | None = b""  # buffered until it shows which service the connection is for

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        listener = self._listener
        peer_address, own_address = transport.get_extra_info("peername"), transport.get_extra_info("sockname")
        if not (peer_address and own_address):  # it has already been reset
            return self.transport.abort()
        configure_socket(transport.get_extra_info("socket"))
        path = compute_path_id(peer_address, own_address)
        self.channel = ServerChannel(path, Service.SCHEDULER, listener.token, listener.tickets.redeem_ticket)
        return listener.unauthenticated.add(self, time.monotonic())

    def data_received(self, data: bytes) -> None:
        if self.channel.is_established:
            AsyncConnection.data_received(self, data)
        elif self._greeting is not None:
            self._route_greeting(self._greeting + data)
        elif self.channel.is_starting_tls:
            self._listener.schedule_tls_handshake(self, data)
        else:
            AsyncConnection.data_received(self, data)

    def _route_greeting(self, data: bytes) -> None:
        self._greeting = None
        if len(data) <= PREFIX.size:
            self._greeting = data
        elif self._listener.store and is_store_greeting(data):
            self._listener.store.pass_connection(self.transport.get_extra_info("socket").fileno(), data[:1024])
            self.transport.abort()
        else:
            AsyncConnection.data_received(self, data)

    def messages_received(self, messages: list[Any]) -> None:
        if not self.connection_id and self.channel.is_established:
            if self.channel.uses_ticket:
                self.send([Token(self._listener.token)])
                self.transport.close()
            elif messages:
                self._listener.admit_connection(self)
        if self.connection_id:
            self._listener.report_event(MessagesReceived(self.connection_id, messages))

    def refuse(self, reason: str) -> None:
        self.error_received(DisconnectedError(reason))
        self.transport.close()

    def error_received(self, error: DisconnectedError) -> None:
        self._listener.unauthenticated.log_rejection(self.transport.get_extra_info("peername"), error, time.monotonic())
        if self.channel.is_established:
            self.send([Refused(str(error))])

    def pause_writing(self) -> None:
        self.transport.pause_reading()
        self._listener.report_event(CongestionChanged(self.connection_id, is_congested=True))

    def resume_writing(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()
            self._listener.report_event(CongestionChanged(self.connection_id, is_congested=False))

    def connection_lost(self, _: Exception | None) -> None:
        self._listener.remove_connection(self)

"""The group's connection to the scheduler. The agent owns it, so that no task can block the group's heartbeats."""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace

from scaler.errors import ScalerError
from scaler.protocol.messages import CloseSession, GroupHello, Message, Output, StoreLatency, ToGroup, Welcome
from scaler.storage.object_manager import ObjectManager
from scaler.transport.async_connection import AsyncConnection
from scaler.transport.connection import Connection
from scaler.transport.registration import PING_TIMEOUT_SECONDS, register_with_scheduler
from scaler.transport.retry import retry_until_timeout
from scaler.worker.group.events import Event, SchedulerConnected, SchedulerDisconnected
from scaler.worker.group.output_buffer import OutputBuffer
from scaler.worker.settings import GroupSettings

logger = logging.getLogger(__name__)

MAX_WRITE_BUFFER_BYTES = 16 * 2**20  # the write buffer size at which task output is dropped
CLOSE_TIMEOUT_SECONDS = 2.0


class SchedulerConnection:
    def __init__(
        self, settings: GroupSettings, token: str, handle_events: Callable[[Sequence[Event | Message]], None]
    ) -> None:
        """`handle_events` receives the scheduler's messages, `SchedulerConnected` and `SchedulerDisconnected`."""
        self.object_manager: ObjectManager | None = None
        self.process_welcome: Welcome | None = None  # the first message to each Python process
        self._settings = settings
        self._token = token
        self._handle_events = handle_events
        self._started_at = time.monotonic()
        self._welcome: Welcome | None = None
        self._stream: _SchedulerStream | None = None
        self._has_left = False
        self._store_latency_seconds = 0.0
        self._output_buffer = OutputBuffer()

    async def maintain_connection(
        self, hello: GroupHello, add_recovery_state: Callable[[GroupHello], None], on_joined: Callable[[], object]
    ) -> None:
        """Join with `hello` and call `on_joined`. Then rejoin after each disconnection, until `leave` is called.

        `add_recovery_state` updates `hello` before each rejoin. Raises DisconnectedError if a join times out.
        """
        settings = self._settings
        stream = await self._join_scheduler(hello, settings.first_join_timeout_seconds)
        logger.info("joined %s as %r with %d workers", settings.scheduler, hello.id, len(hello.workers))
        on_joined()
        while True:
            await stream.wait_until_lost()
            self._stream = None
            self._handle_events([SchedulerDisconnected()])
            if self._has_left:
                return
            logger.warning("lost the scheduler; reconnecting for %g seconds", settings.reconnect_seconds)
            add_recovery_state(hello)
            stream = await self._join_scheduler(hello, settings.reconnect_seconds)

    def send(self, messages: list[Message]) -> None:
        """Send `messages` if connected. Buffered output is sent first or dropped, so it never follows its results."""
        if stream := self._stream:
            if self._output_buffer.outputs:
                if stream.is_congested:
                    self._output_buffer.drop_all()
                stream.send(self._output_buffer.take_all())
            stream.send(messages)

    def send_output(self, output: Output) -> None:
        """Send `output`, or buffer it while the connection is down or congested."""
        if self._stream and not self._stream.is_congested:
            self.send([output])
        else:
            self._output_buffer.append(output)

    def leave_cluster(self) -> None:
        if not self._has_left:
            self._has_left = True
            self.send([CloseSession()])

    async def close(self) -> None:
        """Leave, wait up to CLOSE_TIMEOUT_SECONDS for the scheduler to close the connection, and close the store."""
        self.leave_cluster()
        if self._stream:
            await asyncio.wait([self._stream.lost], timeout=CLOSE_TIMEOUT_SECONDS)
        if self.object_manager:
            self.object_manager.close()

    async def _join_scheduler(self, hello: GroupHello, timeout_seconds: float) -> _SchedulerStream:
        settings = self._settings

        def join_once() -> tuple[Connection, Welcome]:
            if settings.lifetime_seconds:
                hello.lifetime_seconds = settings.lifetime_seconds - (time.monotonic() - self._started_at)
            return register_with_scheduler(settings.scheduler, self._token, hello, ToGroup, self._validate_welcome)

        connection, self._welcome = await _run_in_thread(lambda: retry_until_timeout(join_once, timeout_seconds))
        hello.session = self._welcome.session
        stream = _SchedulerStream(connection, self._handle_events, self._on_connected)
        await asyncio.get_running_loop().create_connection(lambda: stream, sock=connection.socket)
        return stream

    def _on_connected(self, stream: _SchedulerStream) -> None:
        assert self.object_manager
        self._stream = stream
        is_store_remote = not self.object_manager.access.directory_name
        self.send([CloseSession() if self._has_left else StoreLatency(self._store_latency_seconds)])
        self._handle_events([SchedulerConnected(must_store_results=bool(self._settings.command) or is_store_remote)])

    def _validate_welcome(self, welcome: Welcome) -> None:
        """Open the store that the first `welcome` names, and check that later ones match. Runs on a thread."""
        settings = self._settings
        if self._welcome is None:
            self.object_manager = object_manager = ObjectManager.connect(
                welcome.cluster_id,
                welcome.store,
                settings.scheduler,
                self._token,
                cache_bytes=settings.cache_bytes,
                reconnect_seconds=settings.reconnect_seconds,
            )
            object_manager.verify_store()
            self._store_latency_seconds = object_manager.measure_latency_seconds()
            self.process_welcome = replace(welcome, store=object_manager.access)
        elif (welcome.cluster_id, welcome.store) != (self._welcome.cluster_id, self._welcome.store):
            raise ScalerError(f"the scheduler at {settings.scheduler} now belongs to another cluster")


async def _run_in_thread[T](function: Callable[[], T]) -> T:
    """Call `function` on a daemon thread. Unlike `asyncio.to_thread`, a call that hangs does not block process exit."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def call_function() -> None:
        try:
            future.set_result(function())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=call_function, daemon=True).start()
    return await asyncio.wrap_future(future)


class _SchedulerStream(AsyncConnection):
    def __init__(
        self,
        connection: Connection,
        on_messages: Callable[[list[Any]], None],
        on_connected: Callable[[_SchedulerStream], None],
    ) -> None:
        """Take over the socket of the blocking `connection`, and the messages that it has already read."""
        super().__init__(ToGroup, connection.channel)
        self.frames = connection.frames
        self.lost: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._has_received = True
        self._unread_messages = connection.pop_buffered_messages()
        self._on_messages = on_messages
        self._on_connected = on_connected

    @property
    def is_congested(self) -> bool:
        return self.transport.is_closing() or self.transport.get_write_buffer_size() >= MAX_WRITE_BUFFER_BYTES

    async def wait_until_lost(self) -> None:
        """Return when the connection closes. Abort it if nothing is received for PING_TIMEOUT_SECONDS."""
        while not self.lost.done():
            self._has_received = False
            await asyncio.wait([self.lost], timeout=PING_TIMEOUT_SECONDS)
            if not self._has_received:
                self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._on_connected(self)
        self._on_messages(self._unread_messages)

    def messages_received(self, messages: list[Any]) -> None:
        self._has_received = True
        self._on_messages(messages)

    def connection_lost(self, _: Exception | None) -> None:
        self.lost.set_result(None)

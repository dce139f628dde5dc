"""The I/O around the core: it reports events to `Scheduler.handle`, and executes the returned commands."""

import asyncio
import gc
import logging
import os
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

import uvloop
from msgspec import Struct

from scaler import system
from scaler.protocol.values import SESSION_NUMBERS, StoreAccess
from scaler.scheduler.core import commands, events
from scaler.scheduler.core.autoscaling.autoscaler import AUTOSCALER_INTERVAL_SECONDS
from scaler.scheduler.core.autoscaling.policy import DEFAULT_RESPONSIVENESS
from scaler.scheduler.core.autoscaling.records import ButlerCall
from scaler.scheduler.core.scheduler import TICK_SECONDS, Scheduler, SchedulerConfig
from scaler.scheduler.embedded_store import EmbeddedStore, StoreProcess
from scaler.scheduler.garbage_collector import GarbageCollector
from scaler.scheduler.listener import PeerListener
from scaler.storage.sources import create_store_source
from scaler.system.processes import is_alive, raise_open_file_limit
from scaler.system.usage import get_resident_bytes
from scaler.transport.address import Address
lazy from scaler.monitor.access import DashboardEndpoint
lazy from scaler.monitor.dashboard import Dashboard
lazy from scaler.scheduler.butler_client import ButlerClient

logger = logging.getLogger(__name__)

CLIENT_DRAIN_TIMEOUT_SECONDS = 10.0  # at shutdown, for clients to fetch the results that they hold
RELEASE_TIMEOUT_SECONDS = 15.0  # at shutdown, for Butlers to release their groups
FLUSH_TIMEOUT_SECONDS = 2.0  # for peers to read what is buffered for them
POLL_INTERVAL_SECONDS = 0.005
# A larger read is handled immediately, so that its responses apply backpressure before the loop reads on.
MAX_DEFERRED_MESSAGES = 100


class SchedulerSettings(Struct, kw_only=True):
    cluster_id: str
    token: str
    store_name: str  # of the embedded store, which is used if `storage` is not set
    store_process: StoreProcess | None = None  # None if another process supervises the embedded store
    storage: str | None = None
    compression: str = "auto"
    protected: bool = True
    default_timeout_seconds: float = 0
    butler_urls: tuple[str, ...] = ()
    responsiveness: float = DEFAULT_RESPONSIVENESS
    stops_groups: bool = False  # at shutdown, its groups exit instead of waiting for another scheduler
    is_first_start: bool = False  # no earlier scheduler can have had this `cluster_id`


class ExitReason(Enum):
    SHUTDOWN = auto()  # the cluster has ended: clients were notified, and objects and Butlers' groups are released
    RESTART = auto()  # tasks, objects and groups are kept for the next scheduler


def run_scheduler(
    listener: socket.socket,
    settings: SchedulerSettings,
    on_ready: Callable[[], object] = lambda: None,
    dashboard_site: DashboardEndpoint | None = None,
) -> ExitReason:
    """Serve on `listener` with `settings`, and the dashboard on `dashboard_site`, until SIGINT or a client's
    `shutdown()` ends the cluster, or SIGTERM requests a restart.

    `on_ready` is called once connections are accepted. An unexpected exception is raised, with the cluster left in
    place as for a restart.
    """
    raise_open_file_limit()
    gc.freeze()  # imported objects never become garbage, so collections can skip them

    async def serve() -> ExitReason:
        return await Server(listener, settings, dashboard_site).serve(on_ready)

    return uvloop.run(serve())


class Server:
    def __init__(
        self, listener: socket.socket, settings: SchedulerSettings, dashboard_site: DashboardEndpoint | None
    ) -> None:
        self._settings = settings
        self._socket = listener
        self._loop = asyncio.get_running_loop()
        self._pending_events: list[events.Event] = []
        self._stop_requested = asyncio.Event()
        self._exit_reason = ExitReason.RESTART
        self._stops_groups = settings.stops_groups
        self._fatal_error: BaseException | None = None

        self._store = None
        if not settings.storage:
            self._store = EmbeddedStore(settings.store_name, settings.token, settings.store_process)
        access = StoreAccess(settings.storage or "", settings.store_name, settings.compression)
        source = create_store_source(access, Address(*listener.getsockname()[:2]), settings.token)
        if settings.storage:
            source.connect()
            access.directory_name = source.directory_name
        config = SchedulerConfig(
            cluster_id=settings.cluster_id,
            store=access,
            machine_id=system.get_pid_namespace_id(),
            first_session_number=int.from_bytes(os.urandom(4)) % (SESSION_NUMBERS - 1) + 1,
            is_first_start=settings.is_first_start,
            is_protected=settings.protected,
            default_timeout_seconds=settings.default_timeout_seconds,
            butler_urls=settings.butler_urls,
            responsiveness=settings.responsiveness,
            records_history=dashboard_site is not None,
        )
        self._core = Scheduler(config, time.monotonic())
        self._listener = PeerListener(settings.token, self._report_event, self._store)
        self._butler_client = None
        if settings.butler_urls:
            self._butler_client = ButlerClient(settings.token, self._report_event, self._abort)
        self._dashboard = None
        if dashboard_site and (history := self._core.history):
            self._dashboard = Dashboard(
                dashboard_site,
                settings.token,
                self._core.status.get_status,
                lambda since, from_period: history.get_update(time.monotonic(), since=since, from_period=from_period),
                self._stop_requested.is_set,
            )
        self._collector = GarbageCollector(
            source.store,
            settings.cluster_id,
            lambda event: self._call_from_thread(lambda: self._report_event(event)),
            lambda error: self._call_from_thread(lambda: self._abort(error)),
            is_shared=bool(settings.storage),
            is_first_start=settings.is_first_start,
        )

    async def serve(self, on_ready: Callable[[], object]) -> ExitReason:
        self._loop.add_signal_handler(signal.SIGINT, self._request_shutdown)
        self._loop.add_signal_handler(signal.SIGTERM, self._stop_requested.set)
        try:
            self._listener.start(self._socket)
            if self._dashboard:
                await self._dashboard.start()
            on_ready()
            await self._run_timers()
            if self._exit_reason is ExitReason.RESTART and not self._fatal_error:
                await self._close_connections()
            # SIGINT may also arrive just after SIGTERM, as when a supervisor and its children are signalled together.
            if self._exit_reason is ExitReason.SHUTDOWN and not self._fatal_error:
                await self._shut_down_cluster()
            if self._fatal_error:
                raise self._fatal_error
            return self._exit_reason
        finally:
            is_shutdown = self._exit_reason is ExitReason.SHUTDOWN
            self._collector.close(removes_cluster=is_shutdown)
            if self._store and is_shutdown:
                self._store.stop()
            if self._butler_client:
                await self._butler_client.close()
            if self._dashboard:
                await self._dashboard.close()

    async def _run_timers(self) -> None:
        """Report ticks until a stop is requested."""
        interval_seconds = AUTOSCALER_INTERVAL_SECONDS if self._butler_client else TICK_SECONDS
        tick_at = 0.0
        while not self._stop_requested.is_set():
            if (now := time.monotonic()) >= tick_at:
                tick_at = now + TICK_SECONDS - interval_seconds / 2
                self._listener.close_stalled_connections()
                if self._store:
                    self._store.ensure_running()
                self._report_event(events.Tick(get_resident_bytes()))
            if self._butler_client:
                self._report_event(events.AutoscalerTick())
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stop_requested.wait(), interval_seconds)

    # Stopping.

    def _request_shutdown(self) -> None:
        self._exit_reason = ExitReason.SHUTDOWN
        self._stop_requested.set()

    def _abort(self, error: BaseException) -> None:
        """Stop handling events, because the unexpected `error` may have left the core inconsistent."""
        self._fatal_error = self._fatal_error or error
        self._stop_requested.set()

    async def _shut_down_cluster(self) -> None:
        self._handle_now(events.ShutdownStarted())
        await _poll_until(lambda: not self._core.has_connected_clients, CLIENT_DRAIN_TIMEOUT_SECONDS)
        if butler_client := self._butler_client:

            def release_groups() -> bool:
                self._handle_now(events.AutoscalerTick())
                return not butler_client.has_pending_calls

            self._handle_now(events.ClientsDrained())
            await _poll_until(release_groups, RELEASE_TIMEOUT_SECONDS)
        self._handle_now(events.ShutdownFinished(self._stops_groups))
        await self._close_connections()

    async def _close_connections(self) -> None:
        self._handle_pending_events()
        self._listener.close(self._socket)
        await _poll_until(lambda: not self._listener.connections, FLUSH_TIMEOUT_SECONDS)

    # Events and commands.

    def _call_from_thread(self, callback: Callable[[], None]) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(callback)

    def _report_event(self, event: events.Event) -> None:
        """Queue `event`. All events of one iteration of the loop are handled as one batch."""
        if not self._pending_events:
            self._loop.call_soon(self._handle_pending_events)
        self._pending_events.append(event)
        if type(event) is events.MessagesReceived and len(event.messages) > MAX_DEFERRED_MESSAGES:
            self._handle_pending_events()

    def _handle_now(self, event: events.Event) -> None:
        self._pending_events.append(event)
        self._handle_pending_events()

    def _handle_pending_events(self) -> None:
        batch, self._pending_events = self._pending_events, []
        if not batch or self._fatal_error:
            return
        connections = self._listener.connections
        try:
            for command in self._core.handle(batch, time.monotonic()):
                if type(command) is not commands.Send:
                    self._execute_command(command)
                elif peer_connection := connections.get(command.connection):
                    peer_connection.send(command.messages)
        except Exception as error:
            self._abort(error)

    def _execute_command(self, command: commands.Command | ButlerCall) -> None:
        match command:
            case commands.DeleteKeys() | commands.ListSessionKeys():
                self._collector.submit(command)
            case commands.SaveClientTimeout(_, timeout_seconds):
                self._collector.submit(command)
                if self._store and timeout_seconds:
                    self._store.extend_retention(timeout_seconds)
            case commands.Refuse(connection, reason):
                if peer_connection := self._listener.connections.get(connection):
                    peer_connection.refuse(reason)
            case commands.Abort(connection):
                if peer_connection := self._listener.connections.get(connection):
                    peer_connection.transport.abort()
            case commands.CheckProcess(session, process_id):
                if not is_alive(process_id):
                    self._report_event(events.ProcessDied(session))
            case commands.Log(text):
                logger.info("%s", text)
            case commands.StartShutdown():
                self._stops_groups = True
                self._request_shutdown()
            case _:
                assert self._butler_client
                assert not isinstance(command, commands.Send)
                self._butler_client.start_call(command)


async def _poll_until(condition: Callable[[], bool], timeout_seconds: float) -> None:
    """Return once `condition` is true, or after `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    while not condition() and time.monotonic() < deadline:
        await asyncio.sleep(POLL_INTERVAL_SECONDS)

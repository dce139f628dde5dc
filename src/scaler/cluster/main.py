"""The supervisor process of a local cluster. It forks the scheduler, store and agent, which share its imports."""

import gc
import logging
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
lazy from logging.config import fileConfig

from scaler.cluster.messages import StartRequest, StartResponse
from scaler.cluster.supervisor import Service, Supervisor
from scaler.errors import ScalerError
from scaler.scheduler.server import CLIENT_DRAIN_TIMEOUT_SECONDS, ExitReason, SchedulerSettings, run_scheduler
from scaler.storage.local.directory import StoreDirectory, remove_abandoned_directories, remove_directory
from scaler.storage.server.embedded import run_embedded_store
from scaler.storage.server.handoff import create_handoff_listener
from scaler.storage.server.store_server import StoreServer
from scaler.system.processes import become_subreaper, kill_children
from scaler.transport.address import Address
from scaler.transport.connection import Connection
from scaler.worker.group import run_group
from scaler.worker.settings import GroupSettings as GroupSettings
lazy from scaler.monitor.access import DashboardEndpoint

logger = logging.getLogger("scaler.cluster")

MAX_RESTART_DELAY_SECONDS = 2.0
MAX_RESTART_COUNT = 20
# Longer than the restart delay, so the store exits only if the supervisor has died too.
STORE_RECONNECT_TIMEOUT_SECONDS = MAX_RESTART_DELAY_SECONDS + 1
FIRST_JOIN_TIMEOUT_SECONDS = 10.0
SCHEDULER_STOP_TIMEOUT_SECONDS = 3 * CLIENT_DRAIN_TIMEOUT_SECONDS
AGENT_STOP_TIMEOUT_SECONDS = 5.0  # running tasks get two seconds to clean up
RESTART_EXIT_CODE = os.EX_TEMPFAIL  # of a scheduler that received SIGTERM or raised an unexpected exception


class LocalCluster:
    """Runs the cluster that `request` describes on `listener`, until the peer of `owner` closes that connection."""

    def __init__(self, owner: Connection, listener: socket.socket, request: StartRequest) -> None:
        self._owner = owner
        self._listener = listener
        self._request = request
        self._supervisor = Supervisor(MAX_RESTART_DELAY_SECONDS, MAX_RESTART_COUNT)
        # This process owns the socket, so that the dashboard's URL survives a scheduler restart.
        self._dashboard = (
            None if request.dashboard_address is None else DashboardEndpoint.listen(request.dashboard_address)
        )
        self._cluster_id = os.urandom(8).hex()
        self._store_name = f"local-{self._cluster_id}"
        self._is_first_start = True
        if not request.storage:
            self._store_directory = StoreDirectory.create(self._store_name)
            self._store_listener = create_handoff_listener(self._store_name)

    def run(self) -> None:
        supervisor, run_service = self._supervisor, self._run_service
        try:
            run_scheduler_service = partial(run_service, self._run_scheduler)
            scheduler = supervisor.start(Service("scheduler", run_scheduler_service, signal.SIGINT, _is_shutdown_code))
            self._is_first_start = False
            agent = None
            if self._request.worker_count:
                agent = supervisor.start(Service("agent", partial(run_service, self._run_agent), signal.SIGINT))
            if not self._request.storage:
                supervisor.start(Service("store", partial(run_service, self._run_store), None))
            supervisor.run(self._owner.socket)
            # A clean shutdown lets clients download their results, and empties an external store.
            supervisor.stop(scheduler, SCHEDULER_STOP_TIMEOUT_SECONDS)
            if agent:
                supervisor.stop(agent, AGENT_STOP_TIMEOUT_SECONDS)
        finally:
            kill_children()
            remove_directory(self._store_name)
            remove_abandoned_directories()

    def _run_service(self, service_main: Callable[[], None]) -> None:
        """Call `service_main` in a forked child, and report a ScalerError to the owner."""
        try:
            service_main()
        except ScalerError as error:
            self._send_response(str(error))
            logger.info("a process of the local cluster failed: %s", error)
            os._exit(1)

    def _send_response(self, error: str = "") -> None:
        """Notify the owner that the cluster is ready, or that it failed with `error`."""
        with suppress(OSError):
            self._owner.send([StartResponse(error, self._dashboard and self._dashboard.get_url(self._request.token))])

    def _close_listeners(self) -> None:
        self._listener.close()
        if self._dashboard:
            self._dashboard.listener.close()

    def _run_scheduler(self) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # no traceback if it is stopped while starting
        request = self._request
        settings = SchedulerSettings(
            cluster_id=self._cluster_id,
            token=request.token,
            store_name=self._store_name,
            storage=request.storage,
            protected=request.protected,
            default_timeout_seconds=request.default_timeout_seconds,
            stops_groups=True,
            is_first_start=self._is_first_start,
        )
        on_ready = (lambda: None) if request.worker_count else self._send_response
        try:
            exit_reason = run_scheduler(self._listener, settings, on_ready, self._dashboard)
        except ScalerError:
            raise
        except Exception:
            logger.exception("the local cluster's scheduler failed, and is being restarted")
            exit_reason = ExitReason.RESTART
        if exit_reason is ExitReason.RESTART:
            os._exit(RESTART_EXIT_CODE)

    def _run_agent(self) -> None:
        request, address = self._request, Address(*self._listener.getsockname()[:2])
        self._close_listeners()
        settings = GroupSettings(
            scheduler=address,
            worker_count=request.worker_count,
            tags=request.tags,
            search_path=request.search_path,
            preload=request.preload,
            first_join_timeout_seconds=FIRST_JOIN_TIMEOUT_SECONDS,
        )
        run_group(settings, request.token, self._send_response)

    def _run_store(self) -> None:
        self._close_listeners()
        server = StoreServer(self._store_name, self._request.token)
        run_embedded_store(server, self._store_listener, STORE_RECONNECT_TIMEOUT_SECONDS)


def _is_shutdown_code(exit_code: int) -> bool:
    """Return whether the scheduler's `exit_code` ends the cluster: it was not killed, and requested no restart."""
    return exit_code >= 0 and exit_code != RESTART_EXIT_CODE


def _configure_logging(request: StartRequest) -> None:
    if request.log_config_path:
        fileConfig(request.log_config_path, disable_existing_loggers=False)
        return
    package_logger = logging.getLogger("scaler")
    package_logger.setLevel(request.log_level.upper())
    package_logger.propagate = False
    streams = {"/dev/stdout": sys.stdout, "/dev/stderr": sys.stderr}
    for path in request.log_paths:
        handler = logging.StreamHandler(streams[path]) if path in streams else logging.FileHandler(path)
        handler.setFormatter(logging.Formatter("scaler: %(message)s"))
        package_logger.addHandler(handler)


def main() -> None:
    control_socket, listener = (socket.socket(fileno=int(descriptor)) for descriptor in sys.argv[1:])
    for stream in (control_socket, listener):
        stream.set_inheritable(False)
    become_subreaper()
    owner = Connection(control_socket, StartRequest)
    with suppress(ConnectionError):  # the owner has already exited
        try:
            request = owner.receive()
            _configure_logging(request)
            cluster = LocalCluster(owner, listener, request)
        except Exception as error:
            owner.send([StartResponse(str(error))])
        else:
            gc.freeze()  # a collection in a child would write to every object, and so copy its page
            gc.enable()
            cluster.run()

"""`SchedulerClusterCombo`: a cluster on this machine that lives at most as long as the program that started it."""

import atexit
import os
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from importlib import import_module
from numbers import Real
from typing import Self

from scaler import system
from scaler.cluster.messages import StartRequest, StartResponse
from scaler.errors import ConfigurationError
from scaler.preload import Preload
from scaler.protocol.limits import MAX_WORKERS
from scaler.tags import parse_tags
from scaler.transport.address import Address
from scaler.transport.connection import Connection
from scaler.transport.credentials import load_token


class _ControlSocket(socket.socket):
    """Closes with its last reference, so that no thread can close the descriptor while another uses it."""

    def __del__(self) -> None:
        self.close()


# By supervisor process, until it is reaped. A cluster keeps running when its object is garbage collected.
_control_sockets: dict[subprocess.Popen[bytes], _ControlSocket] = {}


class SchedulerClusterCombo:
    """A local scheduler on `address`, a store, and `n_workers` workers with `tags`. The default is one worker per CPU.

    Each worker process runs `preload` before its first task: a function, "module" or "module:function".
    If `dashboard` is True, a port or HOST:PORT, the attribute `dashboard_link` holds the dashboard's URL.
    `storage` is the URL of a store that replaces the built-in one. The parameters after it come from OpenGRIS Scaler.
    `object_storage_address`, `client_timeout_seconds`, `worker_timeout_seconds` and `per_worker_task_queue_size` are
    accepted and ignored.
    """

    def __init__(
        self,
        n_workers: int | None = None,
        address: str | None = None,
        object_storage_address: str | None = None,
        *,
        tags: str | Iterable[str] = (),
        preload: str | Callable[[], object] | None = None,
        dashboard: bool | int | str = False,
        storage: str | None = None,
        per_worker_capabilities: Mapping[str, int] | None = None,
        client_timeout_seconds: float = 60,
        worker_timeout_seconds: float = 60,
        task_timeout_seconds: float = 0,
        per_worker_task_queue_size: int = 1000,
        protected: bool = True,
        logging_paths: Iterable[str] = ("/dev/stderr",),
        logging_level: str = "WARNING",
        logging_config_file: str | None = None,
    ) -> None:
        if n_workers is not None and not (hasattr(n_workers, "__index__") and 0 <= n_workers <= MAX_WORKERS):
            raise ConfigurationError(f"n_workers must be an integer from 0 to {MAX_WORKERS}, not {n_workers!r}")
        if not (isinstance(task_timeout_seconds, float | Real) and task_timeout_seconds >= 0):
            raise ConfigurationError(f"task_timeout_seconds must be a number >= 0, not {task_timeout_seconds!r}")
        request = StartRequest(
            token=load_token(),
            worker_count=system.get_cpu_count() if n_workers is None else int(n_workers),
            tags=parse_tags([*parse_tags(tags), *(per_worker_capabilities or ())]),
            dashboard_address="0" if dashboard is True else str(dashboard) if dashboard else None,
            storage=storage,
            protected=bool(protected),
            default_timeout_seconds=float(task_timeout_seconds),
            search_path=[os.path.abspath(directory) for directory in sys.path],
            preload=None if preload is None else Preload.from_hook(preload),
            log_paths=tuple(map(str, [logging_paths] if isinstance(logging_paths, str) else logging_paths)),
            log_level=logging_level,
            log_config_path=logging_config_file and str(logging_config_file),
        )
        _reap_supervisors()
        requested_address = Address.parse("tcp://127.0.0.1:0" if address is None else address)
        # The supervisor stops the cluster when this socket closes, which also happens if this process is killed.
        owner_socket, supervisor_socket = socket.socketpair()
        control_socket = _ControlSocket(fileno=owner_socket.detach())
        with supervisor_socket, requested_address.listen() as listener:
            self._address = requested_address.with_bound_port(listener)
            descriptors = supervisor_socket.fileno(), listener.fileno()
            command = [sys.executable, "-P", "-m", "scaler.cluster", *map(str, descriptors)]
            # The new session keeps the terminal's Ctrl-C from reaching the cluster.
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=descriptors, start_new_session=True
            )
        _control_sockets[self._process] = control_socket
        try:
            self._wait_for_startup(Connection(control_socket, StartResponse), request)
        except BaseException:
            self.shutdown()
            raise

    def _wait_for_startup(self, connection: Connection, request: StartRequest) -> None:
        """Send `request` over `connection`, and wait until the cluster is ready or has failed to start."""
        try:
            connection.send([request])
            import_module("scaler.client.client_state")  # the client's modules load while the cluster starts
            response = connection.receive()
        except OSError:
            response = StartResponse("its supervisor process exited")
        if response.error:
            raise ConfigurationError(f"the local cluster did not start: {response.error}")
        self.dashboard_link: str | None = response.dashboard_url

    def get_address(self) -> str:
        return str(self._address)

    def shutdown(self, wait: bool = True) -> None:
        """Stop the cluster, after its clients have downloaded their results. If `wait`, block until it has exited.

        This takes no lock, so any thread, signal handler or finalizer may call it, even concurrently. A finalizer
        should pass `wait=False`: it may be running on the thread that downloads the results.
        """
        _stop_cluster(self._process, wait=wait)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.shutdown()

    def __repr__(self) -> str:
        return f"<SchedulerClusterCombo at {self._address}{'' if self._process in _control_sockets else ', shut down'}>"


def _stop_cluster(supervisor: subprocess.Popen[bytes], *, wait: bool) -> None:
    """Shut down the control socket of `supervisor`. If `wait`, block until the process has exited."""
    if control_socket := _control_sockets.get(supervisor):
        with suppress(OSError):  # a concurrent call has reaped the process
            control_socket.shutdown(socket.SHUT_RDWR)
            if wait:
                os.waitid(os.P_PID, supervisor.pid, os.WEXITED | os.WNOWAIT)  # `Popen.wait` is not reentrant
    _reap_supervisors()


def _reap_supervisors() -> None:
    """Reap the supervisors that have exited, and remove their control sockets."""
    for supervisor in _control_sockets.copy():
        if supervisor.poll() is not None:
            _control_sockets.pop(supervisor, None)


@atexit.register
def _stop_all_clusters() -> None:
    for supervisor in _control_sockets.copy():
        _stop_cluster(supervisor, wait=True)


def _close_control_sockets() -> None:
    """Run in a forked child, which must neither stop its parent's clusters nor keep them alive."""
    while _control_sockets:
        _control_sockets.popitem()[1].close()


os.register_at_fork(after_in_child=_close_control_sockets)

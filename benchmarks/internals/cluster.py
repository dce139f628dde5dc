"""Runs a real scheduler process with fake worker groups, and accesses it below the level of the client API."""

import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing

import psutil

from benchmarks.adapters import LOOPBACK_HOST
from benchmarks.dashboard import open_dashboard_update
from benchmarks.engines import PROJECT_DIRECTORY
from benchmarks.internals import fake_groups
from benchmarks.internals.fake_groups import TRIVIAL, WORKERS_PER_GROUP, TaskTiming
from scaler import Client
from scaler.cli.status import fetch_status
from scaler.monitor.access import derive_dashboard_credential
from scaler.protocol import messages
from scaler.protocol.status import Status
from scaler.protocol.values import PYTHON_RUNTIME, Call, TaskOptions, Value
from scaler.transport.address import Address
from scaler.transport.credentials import load_token
from scaler.transport.registration import get_process_origin, register_with_scheduler
from scaler.transport.retry import retry_until_timeout

TIMEOUT_SECONDS = 120
POLL_INTERVAL_SECONDS = 0.2
PING_INTERVAL_SECONDS = messages.PING_INTERVAL_SECONDS

ARGUMENT_BYTES = 40
CALLS_PER_SUBMIT = 1000
FIRST_TASK_ID = 2**60  # encodes to as many bytes as a real client's task IDs


def ensure_token() -> None:
    """Create the cluster token if it is missing, so that this process and a new scheduler do not race to create it."""
    load_token()


def retry_connection[T](request: Callable[[], T]) -> T:
    """Return `request()`, retrying for `TIMEOUT_SECONDS` while the scheduler is unreachable."""
    return retry_until_timeout(request, TIMEOUT_SECONDS)


class Cluster(ExitStack):
    """A `scaler scheduler` process and a process of fake worker groups. Closing the cluster terminates both."""

    def __init__(self, *, dashboard: bool = False) -> None:
        super().__init__()
        with (
            socket.create_server((LOOPBACK_HOST, 0)) as scheduler_socket,
            socket.create_server((LOOPBACK_HOST, 0)) as dashboard_socket,
        ):
            self.address = Address(*scheduler_socket.getsockname())
            self._dashboard_port = dashboard_socket.getsockname()[1]
        self._scheduler_options = ["--dashboard", str(self._dashboard_port)] if dashboard else []

    def start(self, group_count: int = 0, timing: TaskTiming = TRIVIAL) -> None:
        """Start the scheduler and `group_count` fake groups with `timing`, and wait until all have connected."""
        ensure_token()
        self._start_scheduler()
        retry_connection(self.fetch_status)
        if group_count:
            self._start_module(fake_groups.__name__, self.address, group_count, *timing)
            self.wait_until(lambda status: status.workers == group_count * WORKERS_PER_GROUP)

    def restart_scheduler(self) -> None:
        """Send the scheduler SIGKILL, and start a new one on the same address."""
        self.scheduler_process.kill()
        self.scheduler_process.wait()
        self._start_scheduler()

    def connect_client(self) -> Client:
        return Client(address=str(self.address))

    def connect_raw_client(self) -> RawClient:
        return self.enter_context(closing(RawClient(self.address)))

    def fetch_status(self) -> Status:
        return fetch_status(self.address)

    def wait_until(self, condition: Callable[[Status], bool]) -> None:
        """Poll the status until it satisfies `condition`. Raise `TimeoutError` after `TIMEOUT_SECONDS`."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition(status := self.fetch_status()):
            if time.monotonic() > deadline:
                raise TimeoutError(f"timed out after {TIMEOUT_SECONDS} s with {status.workers} workers, {status.tasks}")
            time.sleep(POLL_INTERVAL_SECONDS)

    def fetch_dashboard_update(self) -> bytes:
        """Return the full update that a newly opened dashboard page requests."""
        base_url = f"http://{LOOPBACK_HOST}:{self._dashboard_port}/"
        with open_dashboard_update(base_url, derive_dashboard_credential(load_token())) as response:
            return response.read()

    def _start_scheduler(self) -> None:
        self.scheduler_process = self._start_module("scaler", "scheduler", self.address, *self._scheduler_options)

    def _start_module(self, module_name: str, *arguments: object) -> psutil.Popen:
        command = [sys.executable, "-m", module_name, *map(str, arguments)]
        process = psutil.Popen(command, cwd=PROJECT_DIRECTORY, stdin=subprocess.DEVNULL)
        self.callback(_terminate_process, process)
        return process


class RawClient:
    """A protocol-level client connection. Unlike `Client` it has no backpressure, so it sends every task at once."""

    def __init__(self, address: Address) -> None:
        hello = messages.ClientHello(get_process_origin())
        self._connection, _ = register_with_scheduler(address, load_token(), hello, messages.ToClient, lambda _: None)

    def submit_tasks(self, task_count: int, *, chained: bool) -> None:
        """Submit `task_count` tasks, `CALLS_PER_SUBMIT` per message.

        If `chained`, each task has its own message and depends on the previous task.
        """

        def make_submit_message(task_ids: range) -> messages.Submit:
            dependencies = (task_ids[0] - 1,) if chained and task_ids[0] > FIRST_TASK_ID else ()
            calls = [Call(task_id, 0, bytes(ARGUMENT_BYTES), dependencies) for task_id in task_ids]
            return messages.Submit("task", TaskOptions(PYTHON_RUNTIME), calls, {0: Value(b"function")})

        all_ids, batch_size = range(FIRST_TASK_ID, FIRST_TASK_ID + task_count), 1 if chained else CALLS_PER_SUBMIT
        self._connection.send(
            make_submit_message(all_ids[start : start + batch_size]) for start in range(0, task_count, batch_size)
        )

    def close(self) -> None:
        self._connection.close()


def _terminate_process(process: psutil.Popen) -> None:
    if process.is_running():
        process.send_signal(signal.SIGINT if "scheduler" in process.args else signal.SIGTERM)
    process.wait()

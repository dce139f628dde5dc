"""Runs an engine's documented commands on free loopback ports."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from benchmarks.adapters import LOOPBACK_HOST, WORKER_COUNT, Adapter

POLL_INTERVAL_SECONDS = 0.002
TERMINATION_TIMEOUT_SECONDS = 5


class Deployment(ExitStack):
    """A context manager that runs the commands of `adapter_class`, and terminates their processes on exit.

    In a command template, `{name}` is a free port that is allocated on first use. `{name_proxy}` is the HOST:PORT of a
    proxy on `proxy_host` that forwards to that port and adds `delay_seconds` in each direction.
    """

    def __init__(self, adapter_class: type[Adapter], delay_seconds: float = 0, proxy_host: str = LOOPBACK_HOST) -> None:
        super().__init__()
        self._adapter_class = adapter_class
        self._delay_seconds = delay_seconds
        self._proxy_host = proxy_host
        self._fields: dict[str, Any] = {"host": LOOPBACK_HOST, "workers": WORKER_COUNT}
        self._processes: list[subprocess.Popen[bytes]] = []

    def __getitem__(self, field: str) -> Any:
        if field not in self._fields:
            port_name = field.removesuffix("_proxy")
            self._fields[field] = _find_free_port() if port_name == field else self._start_proxy(self[port_name])
        return self._fields[field]

    def format_command(self, command: str) -> list[str]:
        """Resolve the fields of the template `command`, and return its argument list."""
        executable, *arguments = command.format_map(self).split()
        return [str(Path(sys.executable).with_name(executable)), *arguments]

    def run_command(self, command: str) -> str:
        """Run `command` and return its standard output. Raise `CalledProcessError` if it fails."""
        return subprocess.run(self.format_command(command), stdout=subprocess.PIPE, text=True, check=True).stdout

    def start_command(self, command: str) -> None:
        """Start `command` in the background."""
        self._start_process(self.format_command(command))

    def start_scheduler(self) -> Adapter:
        """Start the engine's scheduler, and return a connected client."""
        for command in self._adapter_class.commands.scheduler:
            self.start_command(command)
        return self.connect_client()

    def connect_client(self) -> Adapter:
        # A client backs off after a refused connection, which would count toward the scheduler's startup time.
        self.wait_for_port("scheduler")
        adapter = self._adapter_class(scheduler_address=self._adapter_class.commands.scheduler_address.format_map(self))
        self.callback(adapter.close)
        return adapter

    def wait_for_port(self, port_name: str) -> None:
        """Block until `port_name` accepts connections. Raise `CalledProcessError` if a started process exits first."""
        while True:
            with suppress(ConnectionRefusedError), socket.create_connection((LOOPBACK_HOST, self[port_name])):
                return
            for process in self._processes:
                if process.poll() is not None:
                    raise subprocess.CalledProcessError(process.returncode, process.args)
            time.sleep(POLL_INTERVAL_SECONDS)

    def _start_proxy(self, port: int) -> str:
        """Start a delay proxy that forwards to `port`, and return its HOST:PORT."""
        with socket.create_server((self._proxy_host, 0)) as listener:
            arguments = map(str, (listener.fileno(), port, self._delay_seconds))
            self._start_process([sys.executable, "-m", f"{__package__}.delay_proxy", *arguments], [listener.fileno()])
            return "{}:{}".format(*listener.getsockname())

    def _start_process(self, arguments: Sequence[str], inherited_descriptors: Sequence[int] = ()) -> None:
        self._processes.append(subprocess.Popen(arguments, pass_fds=inherited_descriptors, process_group=0))
        # To Scaler's scheduler SIGTERM means a restart, which would leave its store running.
        is_scaler_scheduler = Path(arguments[0]).name == "scaler" and arguments[1] == "scheduler"
        self.callback(
            _terminate_process_group, self._processes[-1], signal.SIGINT if is_scaler_scheduler else signal.SIGTERM
        )


def _find_free_port() -> int:
    with socket.create_server((LOOPBACK_HOST, 0)) as probe:
        return probe.getsockname()[1]


def _terminate_process_group(process: subprocess.Popen[bytes], signal_number: int) -> None:
    process.send_signal(signal_number)
    with suppress(subprocess.TimeoutExpired):
        process.wait(TERMINATION_TIMEOUT_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()

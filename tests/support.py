"""Helpers shared by all test directories."""

import secrets
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from itertools import count

import psutil

from scaler.cli.status import fetch_status
from scaler.errors import DisconnectedError
from scaler.transport.address import Address

# A shell starts background jobs with SIGINT ignored, and the tests' subprocesses would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Each port is returned once. Ephemeral ports start at 32768, so the kernel cannot assign one before its server binds.
_ports = count(10_000 + secrets.randbelow(18_000))


def wait_until(condition, timeout_seconds=30):
    """Poll `condition` for up to `timeout_seconds`, and return its first true value."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} was not true within {timeout_seconds} s"
        time.sleep(0.01)
    return value


def has_exited(process):
    """Return whether all threads of `process` have exited. Until then it keeps its sockets and locks."""
    with suppress(psutil.NoSuchProcess):
        return not process.is_running() or (process.status() == psutil.STATUS_ZOMBIE and process.num_threads() <= 1)
    return True


def get_free_port():
    while True:
        with suppress(OSError), socket.create_server(("127.0.0.1", next(_ports))) as probe:
            return probe.getsockname()[1]


def get_free_address():
    return f"tcp://127.0.0.1:{get_free_port()}"


def get_status(address):
    """Return the status of the scheduler at `address`, or None if it does not respond."""
    with suppress(DisconnectedError):
        return fetch_status(Address.parse(address))
    return None


@contextmanager
def run_scaler(*arguments, **options):
    """Run `scaler` with `arguments` and the Popen `options`. Yield the process, and stop it with SIGINT on exit."""
    with subprocess.Popen([sys.executable, "-m", "scaler", *map(str, arguments)], **options) as process:
        try:
            yield process
        finally:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(30)
            finally:
                process.kill()


@contextmanager
def run_scheduler_command(*options, address=None):
    """Run `scaler scheduler` with `options` on `address`, and yield the address once it responds."""
    address = address or get_free_address()
    with run_scaler("scheduler", address, *options):
        wait_until(lambda: get_status(address))
        yield address

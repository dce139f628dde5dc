"""Helpers for the client's tests."""

import gc
import os
import subprocess
import sys
import textwrap
from contextlib import suppress
from functools import partial

import psutil

from scaler.serialization.capture import Capturer
from tests.support import get_status, has_exited, wait_until

LARGE_BYTES = 2**20  # a size in bytes above the inline limit


class Latch:
    """A latch in `directory` that blocks tasks until the test opens it, with a log of the tasks' starts."""

    def __init__(self, directory):
        self._log_path = directory / "starts"
        self._open_marker_path = directory / "opened"
        self._log_path.touch()

    def record_start(self, entry=None):
        """Append the integer `entry`, by default the process id, to the log. Return the number of entries."""
        with self._log_path.open("a") as file:
            print(entry or os.getpid(), file=file)
        return len(self.read_starts())

    def wait(self, result=None):
        """Record a start, block until the latch is open, and return `result`."""
        self.record_start()
        wait_until(self._open_marker_path.exists, 100)
        return result

    def open(self):
        self._open_marker_path.touch()

    def read_starts(self):
        return list(map(int, self._log_path.read_text().split()))

    def wait_for_starts(self, count=1):
        """Return the log's entries once there are at least `count`."""
        wait_until(lambda: len(self.read_starts()) >= count)
        return self.read_starts()


def get_cluster_processes(cluster):
    """Return the processes of the local `cluster` by name, which the kernel truncates to 15 characters."""
    supervisor = psutil.Process(cluster._process.pid)
    return {child.name(): child for child in supervisor.children(recursive=True)} | {"supervisor": supervisor}


def wait_for_exits(process_ids):
    for process_id in process_ids:
        with suppress(psutil.NoSuchProcess):
            wait_until(partial(has_exited, psutil.Process(process_id)))


def clear_code_caches():
    """Drop the functions and globals that this process's clients keep in their clusters for later tasks."""
    for capturer in [obj for obj in gc.get_objects() if type(obj) is Capturer]:
        capturer.clear()
    gc.collect()


def wait_until_empty(cluster):
    """Clear the code caches, and wait until `cluster` has no unfinished task and no object."""
    clear_code_caches()

    def is_empty():
        report = get_status(cluster.get_address())
        tasks = report.tasks
        return not any((tasks.blocked, tasks.queued, tasks.running, report.objects, report.stored_bytes))

    wait_until(is_empty)


def break_connection(client):
    """Shut down the socket of `client`, which then reconnects."""
    client.session._transport.writer.connection.shutdown()


def run_python(*arguments, **options):
    """Run Python with `arguments` and the subprocess `options`. Assert a clean exit, and return its output."""
    process = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert (process.returncode, process.stderr) == (0, ""), process.stderr
    return process.stdout


def run_script(source, cluster=None):
    """Run the script `source` and return its output. If `cluster` is given, `Client()` connects to it."""
    environment = {"SCALER_ADDRESS": cluster.get_address()} if cluster else {}
    return run_python("-c", textwrap.dedent(source), env=os.environ | environment)

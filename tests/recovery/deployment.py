"""A cluster of separate processes that a test can kill, and tasks whose runs it can count and block."""

import os
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil

from scaler import Client
from scaler.storage.local.directory import PERSISTENT_PREFIX, get_directory_path, remove_directory
from scaler.transport.credentials import load_cluster_id
from tests.support import get_free_address, get_status, has_exited, wait_until

PROJECT_DIRECTORY = Path(__file__).parents[2]


class TaskRecorder:
    """A task: `recorder(name, *inputs)` logs `name`, waits while it is blocked, and returns sum(inputs) + 1."""

    def __init__(self, directory):
        self._directory = Path(directory)
        (self._directory / "runs").touch()

    def __call__(self, name, *inputs):
        with (self._directory / "runs").open("a") as runs:
            runs.write(f"{name}\n")
        while (self._directory / f"block-{name}").exists():
            time.sleep(0.01)
        return sum(inputs) + 1

    @property
    def runs(self):
        return (self._directory / "runs").read_text().split()

    @property
    def rerun_counts(self):
        return {name: count for name, count in Counter(self.runs).items() if count > 1}

    def block(self, *names):
        for name in names:
            (self._directory / f"block-{name}").touch()

    def unblock(self, *names):
        for name in names:
            (self._directory / f"block-{name}").unlink()

    def wait_for_start(self, *names):
        wait_until(lambda: set(self.runs) >= set(names))


class Deployment(ExitStack):
    def __init__(self, directory, address=None):
        super().__init__()
        self.directory = Path(directory)
        self.address = address or get_free_address()
        self.recorder = TaskRecorder(directory)
        self.scheduler = None
        self._scheduler_options = ()
        self._commands = []
        self._descendants = []
        self.callback(self._kill_all)

    def start_command(self, *arguments, prefix=(), **options):
        """Start `scaler` with `arguments` after the command `prefix`.

        Its stderr is appended to `log`. `options` configure the process.
        """
        with (self.directory / "log").open("a") as log:
            command = [*prefix, sys.executable, "-m", "scaler", *map(str, arguments)]
            self._commands.append(psutil.Popen(command, stderr=log, cwd=PROJECT_DIRECTORY, **options))
        return self._commands[-1]

    @property
    def log(self):
        return (self.directory / "log").read_text()

    @property
    def status(self):
        return get_status(self.address)

    @property
    def store_directory(self):
        """The embedded store's directory."""
        return Path(get_directory_path(PERSISTENT_PREFIX + load_cluster_id(self.address)))

    def start_scheduler(self, *options, **process_options):
        """Start the scheduler with `options`, or with the previous ones if there are none.

        `process_options` are passed to `start_command`.
        """
        self._scheduler_options = options or self._scheduler_options
        self.scheduler = self.start_command("scheduler", self.address, *self._scheduler_options, **process_options)
        wait_until(lambda: self.status or self.scheduler.poll() is not None)
        assert self.scheduler.poll() is None, self.log
        self._descendants += self.scheduler.children()

    def start_group(self, *options, address=None, workers=1, **process_options):
        previous_ids = {group.id for group in self.status.groups}
        agent = self.start_command(
            "worker", address or self.address, f"--workers={workers}", *options, **process_options
        )
        wait_until(lambda: {group.id for group in self.status.groups} - previous_ids)
        return agent

    def connect_client(self, address=None, **options):
        return self.enter_context(Client(address or self.address, **options))

    def kill(self, command):
        """Send SIGKILL to `command` only, and return its descendants."""
        self._descendants += (descendants := command.children(recursive=True))
        command.kill()
        command.wait()
        return descendants

    def _kill_all(self):
        for command in self._commands:
            if command.poll() is None:
                self.kill(command)
        for process in self._descendants:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        wait_until(lambda: all(map(has_exited, self._descendants)))
        remove_directory(PERSISTENT_PREFIX + load_cluster_id(self.address))


def signal_process_tree(process, number):
    for member in (process, *process.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            member.send_signal(number)


def suspend_process_tree(process):
    signal_process_tree(process, signal.SIGSTOP)
    wait_until(lambda: process.status() == psutil.STATUS_STOPPED)


def resume_process_tree(process):
    signal_process_tree(process, signal.SIGCONT)


def start_daemon():
    """Start a process in a new session, and return its id."""
    return subprocess.Popen(["sleep", "600"], start_new_session=True).pid


def list_object_files(directory, disk=None):
    return [
        name
        for location in (directory, disk or directory / "disk")
        for name in os.listdir(location)
        if name.startswith("o")
    ]


@contextmanager
def use_temporary_credentials():
    """Isolate a program that runs outside pytest from the user's token and clusters."""
    with tempfile.TemporaryDirectory() as configuration:
        os.environ.update(XDG_CONFIG_HOME=configuration, SCALER_TOKEN=secrets.token_hex(32))
        yield

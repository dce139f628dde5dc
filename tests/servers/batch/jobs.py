"""A fake batch system that executes job scripts. Each subclass implements one system's commands as methods."""

import os
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from tests.servers.batch.rpc_server import RpcServer

CLIENTS_DIRECTORY = Path(__file__).with_name("clients")
BUSY_QUEUE = "busy"  # its jobs never start
QUEUES = [None, "compute", "gpu", BUSY_QUEUE]

PROGRAM = """\
#!{python} -IS
import posix, sys
sys.path.append({clients_directory!r})
from rpc_client import call
stdin = sys.stdin.buffer.read().decode() if {reads_script} else ""
status, stdout, stderr = call({path!r}, "on_command", {name!r}, sys.argv[1:], stdin, dict(posix.environ))
sys.stdout.write(stdout)
sys.stderr.write(stderr)
sys.exit(status)
"""


class CommandError(Exception):
    """Carries a command's exit status, stdout and stderr."""


@dataclass
class Job:
    id: str
    name: str
    arguments: list[str]
    script: str
    environment: dict[bytes, bytes]
    process: subprocess.Popen | None = None
    is_cancelled: bool = False

    @property
    def exit_status(self):
        """The exit status, negative for a signal, or None unless the job has run and exited."""
        return self.process and self.process.poll()

    @property
    def is_finished(self):
        return self.exit_status is not None if self.process else self.is_cancelled

    def send_signal(self, signal_number):
        if self.process and not self.is_finished:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal_number)


class BatchSystem:
    """Writes one executable per command to `programs_directory`, which the test adds to PATH."""

    commands = ()  # the first is the submit command

    def __init__(self, directory):
        self.jobs = {}
        self.calls = []
        self.programs_directory = directory / "programs"
        self.programs_directory.mkdir()
        self._directory = directory
        self._is_down = False
        self._lock = threading.Lock()
        self._server = RpcServer(self)
        for name in self.commands:
            program = PROGRAM.format(
                python=os.path.realpath(sys.executable),
                clients_directory=str(CLIENTS_DIRECTORY),
                reads_script=name == self.commands[0],
                path=self._server.path,
                name=name,
            )
            (self.programs_directory / name).write_text(program)
            (self.programs_directory / name).chmod(0o755)

    def get_outage_result(self, command):
        """Return the exit status, stdout and stderr of `command` during an outage."""
        raise NotImplementedError

    def on_command(self, name, arguments, stdin, environment):
        with self._lock:
            self.calls.append(name)
            if self._is_down:
                return self.get_outage_result(name)
            try:
                return 0, getattr(self, name)(arguments, *([stdin, environment] if stdin else [])), ""
            except CommandError as error:
                return error.args

    def add_job(self, job, queue):
        self.jobs[job.id] = job
        if queue != BUSY_QUEUE:
            script_file = self._directory / f"job-{job.id}"
            script_file.write_text(job.script)
            # Run the interpreter directly: exec fails with ETXTBSY while a concurrent fork has the file open for
            # writing.
            interpreter = job.script.partition("\n")[0].removeprefix("#!").split(maxsplit=1)
            job.process = subprocess.Popen(
                [*interpreter, script_file],
                env=job.environment,
                cwd=self._directory,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )

    def cancel(self, job, signal_number):
        job.is_cancelled = True
        job.send_signal(signal_number)

    @contextmanager
    def simulate_outage(self):
        self._is_down = True
        try:
            yield
        finally:
            self._is_down = False

    def close(self):
        self._server.close()
        for job in self.jobs.values():
            job.send_signal(signal.SIGKILL)
            if job.process:
                job.process.wait()


def parse_directives(script, prefix):
    """Return the options on the lines of `script` that begin with `prefix`, such as `#PBS`."""
    lines = [line.removeprefix(prefix) for line in script.split("\n") if line.startswith(prefix)]
    return [option for line in lines for option in shlex.split(line)]

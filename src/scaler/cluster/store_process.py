"""The process of the built-in store that `scaler scheduler` starts. It outlives a scheduler crash or restart."""

import os
import signal
import socket
import sys
from contextlib import suppress

from scaler.cluster.supervisor import Service, SupervisedProcess
from scaler.storage.server.handoff import create_handoff_listener
from scaler.system.processes import exec_in_new_session
from scaler.transport.credentials import TOKEN_VARIABLE
from scaler.transport.retry import poll_until_timeout

MAX_RESTART_DELAY_SECONDS = 2.0
EXIT_TIMEOUT_SECONDS = 1.0
EXIT_POLL_SECONDS = 0.005


class DetachedStoreProcess:
    """Serves the store directory `name` to peers with `token`, in at most `limit_bytes` of shared memory."""

    _listener: socket.socket  # open only while the process is being forked

    def __init__(self, name: str, token: str, limit_bytes: int | None) -> None:
        self._name = name
        self._token = token
        self._limit_bytes = limit_bytes
        self._process = SupervisedProcess(Service("store", self._exec_store, None), MAX_RESTART_DELAY_SECONDS)

    def ensure_started(self) -> None:
        """Start the process, unless it is running or its restart delay has not elapsed."""
        self._reap_process(os.WNOHANG)
        if self._process.is_start_due:
            # The socket is bound before the fork, so connections queue while the store starts.
            with suppress(FileNotFoundError), create_handoff_listener(self._name) as self._listener:
                self._process.start()

    def wait_or_kill(self) -> None:
        """Wait up to EXIT_TIMEOUT_SECONDS for the process to exit, and then kill it."""
        if not any(self._reap_process(os.WNOHANG) for _ in poll_until_timeout(EXIT_TIMEOUT_SECONDS, EXIT_POLL_SECONDS)):
            self._process.send_signal(signal.SIGKILL)
            self._reap_process(0)

    def _reap_process(self, options: int) -> bool:
        """Call `waitpid` with `options`, and return whether the process has exited."""
        if self._process.process_id:
            try:
                reaped_id, status = os.waitpid(self._process.process_id, options)
            except ChildProcessError:  # SIGCHLD is ignored, so the kernel has reaped it
                reaped_id, status = self._process.process_id, 0
            if reaped_id:
                self._process.record_exit(os.waitstatus_to_exitcode(status))
        return self._process.process_id is None

    def _exec_store(self) -> None:
        descriptor = self._listener.fileno()
        command = [sys.executable, "-P", "-m", "scaler.storage.server.embedded", str(descriptor), self._name]
        if self._limit_bytes:
            command.append(str(self._limit_bytes))
        # The token file may have changed since it was read. The store must not keep a terminal or a pipe open.
        exec_in_new_session(command, {TOKEN_VARIABLE: self._token}, inherited_descriptors=[descriptor])

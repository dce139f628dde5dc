"""The fork server: a process with no threads and no event loop, from which worker processes are forked.

It is also their subreaper. It kills the descendants of a worker process when that process exits, and all of them when
the agent exits. If it is killed together with the agent, the next group to start finds them by their
GROUP_DIRECTORY_VARIABLE.
"""

import os
import socket
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec

from scaler.protocol.frames import encode_frames
from scaler.protocol.messages import Message
from scaler.storage.local.directory import GROUP_DIRECTORY_VARIABLE, StoreDirectory, remove_abandoned_directories
from scaler.system.processes import (
    HasFileno,
    SignalPipe,
    become_subreaper,
    describe_exit,
    fork_process,
    kill_children,
    read_initial_variable,
    reap_children,
    set_parent_death_signal,
    wait_until_readable,
)
from scaler.worker.control_block import ControlBlock
from scaler.worker.process.executor import serve_agent
from scaler.worker.runtimes.external import exec_program
from scaler.worker.settings import GroupSettings

# Holds the id of a worker process, and so identifies its descendants even if they start a new session.
WORKER_PROCESS_VARIABLE = "SCALER_WORKER_PROCESS"
MAX_REQUEST_BYTES = 2**16
RESOURCE_TRACKER_TIMEOUT_SECONDS = 2.0
RESOURCE_TRACKER_POLL_SECONDS = 0.01


class Spawn(Message):
    """Sent with two descriptors: the process's socket and its control block."""

    process_number: int
    environment: dict[str, str]
    memory_bytes: int


class SendSignal(Message):
    process_number: int
    signal_number: int


class Exited(Message):
    process_number: int
    reason: str


class ForkServerClient:
    """Starts the fork server and sends it requests. `exit_socket` receives an `Exited` for each worker process."""

    def __init__(self, settings: GroupSettings, token: str) -> None:
        self._request_socket, server_request_socket = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.exit_socket, server_exit_socket = socket.socketpair()
        with server_request_socket, server_exit_socket:
            server = _ForkServer(server_request_socket, server_exit_socket, settings, token)
            closers = [self._request_socket.close, self.exit_socket.close]
            self._process_id = fork_process("scaler-forksrv", server.serve, close=closers)

    def send_request(self, request: Spawn | SendSignal, descriptors: Sequence[int] = ()) -> None:
        with suppress(ConnectionError):  # the agent detects the server's exit on `exit_socket`
            socket.send_fds(self._request_socket, [msgspec.msgpack.encode(request)], descriptors)

    def close(self) -> None:
        """Make the server kill all worker processes and exit, and wait for it."""
        self._request_socket.close()
        os.waitpid(self._process_id, 0)


class _ForkServer:
    def __init__(
        self, request_socket: socket.socket, exit_socket: socket.socket, settings: GroupSettings, token: str
    ) -> None:
        self._request_socket = request_socket
        self._exit_socket = exit_socket
        self._settings = settings
        self._token = token
        self._process_numbers: dict[int, int] = {}  # by process id

    def serve(self) -> None:
        os.setsid()  # so that it survives a signal to the agent's process group, and can clean up
        become_subreaper()
        self._signals = SignalPipe()
        remove_abandoned_directories()
        self._directory = StoreDirectory.create(f"group-{os.urandom(8).hex()}")
        files: list[HasFileno] = [self._request_socket, self._signals]
        with suppress(ConnectionError):
            while True:
                if self._signals in wait_until_readable(files):
                    self._signals.read_signals()
                    self._reap_workers()
                elif not self._handle_request():
                    break
        kill_descendants()
        self._directory.close(remove_if_unused=True)
        remove_abandoned_directories()

    def _handle_request(self) -> bool:
        """Receive and execute one request. Return False if the agent has closed the socket."""
        data, descriptors, _, _ = socket.recv_fds(self._request_socket, MAX_REQUEST_BYTES, 2)
        if not data:
            return False
        match request := msgspec.msgpack.decode(data, type=Spawn | SendSignal):
            case Spawn(process_number):
                closers = [self._request_socket.close, self._exit_socket.close, self._signals.close]
                process_id = fork_process(
                    "scaler-worker", lambda: self._run_worker(request, *descriptors), close=closers
                )
                self._process_numbers[process_id] = process_number
            case SendSignal(process_number, signal_number):
                for process_id, number in self._process_numbers.items():
                    if number == process_number:
                        os.kill(process_id, signal_number)
        for descriptor in descriptors:
            os.close(descriptor)
        return True

    def _reap_workers(self) -> None:
        """Report the worker processes that have exited, after killing their descendants."""
        exits = [
            Exited(self._process_numbers.pop(process_id), describe_exit(exit_code))
            for process_id, exit_code in reap_children()
            if process_id in self._process_numbers
        ]
        if exits:
            kill_children(self._process_numbers, lambda child: self._has_live_worker(child) or _is_tracker(child))
            self._exit_socket.sendall(encode_frames(exits))

    def _has_live_worker(self, process_id: int) -> bool:
        """Whether the orphan `process_id` descends from a worker process that is still running."""
        worker_id = read_initial_variable(process_id, WORKER_PROCESS_VARIABLE)
        if worker_id.isdecimal() and int(worker_id) in self._process_numbers:
            return True
        with suppress(ProcessLookupError):
            return os.getsid(process_id) in self._process_numbers
        return False

    def _run_worker(self, request: Spawn, socket_descriptor: int, control_block_descriptor: int) -> None:
        """Run the forked worker of `request` on `socket_descriptor` and `control_block_descriptor`."""
        set_parent_death_signal()
        os.setsid()
        os.environ.update(request.environment)
        os.environ.update({WORKER_PROCESS_VARIABLE: str(os.getpid()), GROUP_DIRECTORY_VARIABLE: self._directory.name})
        self._directory.close(remove_if_unused=False)
        if self._settings.command:
            exec_program(self._settings.command, socket_descriptor, control_block_descriptor)
        sys.path[:] = dict.fromkeys([*self._settings.search_path, *sys.path])
        for descriptor in (socket_descriptor, control_block_descriptor):
            os.set_inheritable(descriptor, False)
        stream, control_block = socket.socket(fileno=socket_descriptor), ControlBlock(control_block_descriptor)
        serve_agent(stream, control_block, self._settings, self._token, request.memory_bytes)


def kill_descendants() -> None:
    """Kill and reap all descendants. Resource trackers first get RESOURCE_TRACKER_TIMEOUT_SECONDS to exit."""
    kill_children((), _is_tracker)
    deadline = time.monotonic() + RESOURCE_TRACKER_TIMEOUT_SECONDS
    with suppress(ChildProcessError):
        while time.monotonic() < deadline:
            if not os.waitpid(-1, os.WNOHANG)[0]:
                time.sleep(RESOURCE_TRACKER_POLL_SECONDS)
    kill_children()


def _is_tracker(process_id: int) -> bool:
    """Whether `process_id` is a resource tracker of `multiprocessing` or loky.

    Once the processes that use it are dead, a tracker unlinks their shared memory and semaphores and exits.
    """
    with suppress(OSError):
        return b".resource_tracker import main" in Path(f"/proc/{process_id}/cmdline").read_bytes()
    return False

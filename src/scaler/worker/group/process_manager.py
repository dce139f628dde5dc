"""The agent's sockets and control blocks: one of each per worker process, and a connection to the fork server."""

import asyncio
import os
import signal
import socket
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from scaler.errors import DisconnectedError
from scaler.protocol.messages import Message, Output, Welcome
from scaler.protocol.process import FromProcess, FromProgram
from scaler.system.memory import create_memfd
from scaler.transport.async_connection import AsyncConnection
from scaler.worker.control_block import CONTROL_BLOCK_BYTES, INTERRUPT_SIGNAL, ControlBlock
from scaler.worker.group import events
from scaler.worker.group.detection import WorkerShare
from scaler.worker.runtimes import external
from scaler.worker.runtimes.fork_server import Exited, ForkServerClient, SendSignal, Spawn

# A process that closes its socket can never report. It is killed after this delay, which lets a normal exit finish.
KILL_DELAY_SECONDS = 1.0


class ProcessManager:
    """Executes the commands on worker processes, and turns their messages and exits into events."""

    def __init__(
        self,
        fork_server: ForkServerClient,
        shares: list[WorkerShare],
        start_task: Callable[[Coroutine[Any, Any, Any]], object],
        handle_events: Callable[[Sequence[events.Event]], None],
        send_output: Callable[[Output], None],
        *,
        is_external: bool,
    ) -> None:
        """`shares` has one entry per worker. With `is_external`, the processes run an external program."""
        self.fork_server_exited = asyncio.Event()
        self._fork_server = fork_server
        self._shares = shares
        self._start_task = start_task
        self._handle_events = handle_events
        self._send_output = send_output
        self._is_external = is_external
        self._connections: dict[int, _ProcessConnection] = {}  # by process number
        self._attach_socket(_ForkServerLink(self), fork_server.exit_socket)

    def spawn_process(self, command: events.SpawnProcess) -> None:
        number, share = command.process_number, self._shares[command.worker_index]
        agent_socket, process_socket = socket.socketpair()
        descriptor = create_memfd(CONTROL_BLOCK_BYTES)
        try:
            request = Spawn(number, share.environment, share.memory_bytes)
            self._fork_server.send_request(request, [process_socket.fileno(), descriptor])
            if self._is_external:
                connection = _ProcessConnection(
                    self, number, FromProgram, ControlBlock(descriptor, external.decode_result)
                )
            else:
                connection = _ProcessConnection(self, number, FromProcess, ControlBlock(descriptor))
        finally:
            process_socket.close()
            os.close(descriptor)
        self._connections[number] = connection
        self._attach_socket(connection, agent_socket)

    def send(self, process_number: int, message: Message, welcome: Welcome | None = None) -> None:
        """Send `message` to `process_number` unless it has exited. `welcome` precedes the first message, if given."""
        if connection := self._connections.get(process_number):
            connection.send_when_connected([welcome, message] if welcome and not connection.has_sent else [message])

    def revoke_calls(self, command: events.RevokeCalls) -> None:
        self._connections[command.process_number].control_block.revoke_calls(command.below_call_number)

    def read_deadline(self, command: events.ReadDeadline) -> events.DeadlineRead:
        number = command.process_number
        return events.DeadlineRead(number, *self._connections[number].control_block.read_deadline())

    def read_progress(self, command: events.ReadProgress) -> events.ProgressRead:
        number = command.process_number
        return events.ProgressRead(number, self._connections[number].control_block.read_progress())

    def interrupt_call(self, command: events.InterruptCall) -> None:
        self._connections[command.process_number].control_block.mark_interrupted(command.call_number)
        signal_number = signal.SIGTERM if self._is_external else INTERRUPT_SIGNAL
        self._fork_server.send_request(SendSignal(command.process_number, signal_number))

    def kill_process(self, command: events.KillProcess) -> None:
        self._fork_server.send_request(SendSignal(command.process_number, signal.SIGKILL))

    def deliver_messages(self, process_number: int, messages: list[Any]) -> None:
        """Forward the output among the `messages` of `process_number` to the scheduler, and deliver the others as
        events.
        """
        reports = []
        for message in map(external.translate_message, messages) if self._is_external else messages:
            if type(message) is Output:
                self._send_output(message)
            else:
                reports.append(events.ProcessReported(process_number, message))
        self._handle_events(reports)

    def on_reaped(self, exited: Exited) -> None:
        connection = self._connections[exited.process_number]
        connection.is_reaped, connection.exit_reason = True, connection.exit_reason or exited.reason
        self.check_exit(exited.process_number)

    def check_exit(self, process_number: int) -> None:
        """Deliver `ProcessExited` for `process_number` once it is reaped and its socket is read to the end."""
        connection = self._connections[process_number]
        if connection.is_closed and connection.is_reaped:
            del self._connections[process_number]
            progress = connection.control_block.read_progress()
            self._handle_events([events.ProcessExited(process_number, connection.exit_reason, progress)])
        elif connection.is_closed:
            asyncio.get_running_loop().call_later(
                KILL_DELAY_SECONDS, self.kill_process, events.KillProcess(process_number)
            )

    def _attach_socket(self, connection: AsyncConnection, stream: socket.socket) -> None:
        self._start_task(asyncio.get_running_loop().create_unix_connection(lambda: connection, sock=stream))


class _ProcessConnection(AsyncConnection):
    def __init__(
        self, manager: ProcessManager, process_number: int, message_types: Any, control_block: ControlBlock
    ) -> None:
        super().__init__(message_types)
        self.control_block = control_block
        self.has_sent = False
        self.is_closed = False
        self.is_reaped = False
        self.exit_reason = ""
        self._manager = manager
        self._process_number = process_number
        self._unsent: list[Message] | None = []  # None once connected

    def send_when_connected(self, messages: list[Message]) -> None:
        self.has_sent = True
        if self._unsent is None:
            self.send(messages)
        else:
            self._unsent += messages

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        unsent, self._unsent = self._unsent, None
        self.send(unsent or ())

    def messages_received(self, messages: list[Any]) -> None:
        self._manager.deliver_messages(self._process_number, messages)

    def error_received(self, error: DisconnectedError) -> None:
        self.exit_reason = f"was killed because {error}"
        self._manager.kill_process(events.KillProcess(self._process_number))

    def connection_lost(self, _: Exception | None) -> None:
        self.is_closed = True
        self._manager.check_exit(self._process_number)


class _ForkServerLink(AsyncConnection):
    def __init__(self, manager: ProcessManager) -> None:
        super().__init__(Exited)
        self._manager = manager

    def messages_received(self, messages: list[Any]) -> None:
        for exited in messages:
            self._manager.on_reaped(exited)

    def connection_lost(self, _: Exception | None) -> None:
        self._manager.fork_server_exited.set()

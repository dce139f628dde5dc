"""Fake worker groups, up to a thousand in one process. They implement the real protocol but execute no tasks.

Each group has its own connection and behaves like a remote group: it uses TLS, replies to pings, and after a
disconnection it reconnects and reports its assigned tasks. The result of every task is `RESULT`.
"""

import asyncio
import gc
import os
import pickle
import random
import sys
from contextlib import suppress
from typing import Any, NamedTuple

import uvloop

from scaler.protocol import messages
from scaler.protocol.values import PYTHON_RUNTIME, Id, Origin, Value, WorkerSpec
from scaler.system.processes import raise_open_file_limit
from scaler.transport.address import Address
from scaler.transport.async_connection import AsyncConnection
from scaler.transport.credentials import load_token
from scaler.transport.handshake import NO_PATH_ID, ClientChannel, Service
from scaler.transport.retry import RETRY_INTERVAL_SECONDS

WORKERS_PER_GROUP = 10
RESULT = 42
TAGS = ("cpu:x86", "memory:4gb", "os:linux", PYTHON_RUNTIME)
STORE_LATENCY_SECONDS = 0.0002
MEMORY_USE = messages.MemoryUse(2**30, 2**36)

_RESULT_VALUE = Value(pickle.dumps(RESULT))


class TaskTiming(NamedTuple):
    """The simulated duration of a task."""

    reported_seconds: float
    """The duration that is reported to the scheduler, which derives its batch size from it."""
    actual_seconds: float = 0
    """The mean time until the result is sent. Each batch takes a uniformly random 0.5 to 1.5 times this per task."""


TRIVIAL = TaskTiming(reported_seconds=2e-6)  # about what a real worker measures for `increment`


class FakeGroup:
    """The protocol state of one group of `WORKERS_PER_GROUP` workers, which persists across reconnections."""

    def __init__(self, name: str, timing: TaskTiming) -> None:
        self._name = name
        self._timing = timing
        self._session_id = 0
        self._link: AsyncConnection | None = None  # set when `Welcome` arrives
        self._assigned_task_ids: dict[int, set[Id]] = {index: set() for index in range(WORKERS_PER_GROUP)}
        self._last_reports: dict[int, messages.TasksFinished] = {}
        self._outbox: list[messages.Message] = []

    async def maintain_connection(self, address: Address, token: str) -> None:
        """Connect to the scheduler at `address` with `token`, and reconnect after every disconnection."""
        while True:
            with suppress(OSError):
                _, connection = await asyncio.get_running_loop().create_connection(
                    lambda: _GroupLink(self, token), *address
                )
                await connection.disconnected.wait()
            self._link = None
            await asyncio.sleep(RETRY_INTERVAL_SECONDS)

    def make_hello(self) -> messages.GroupHello:
        return messages.GroupHello(
            Origin(self._name, self._name),
            self._name,
            [WorkerSpec(f"{self._name}/{worker}", (PYTHON_RUNTIME,), TAGS) for worker in self._assigned_task_ids],
            session=self._session_id,
            assigned={worker: sorted(task_ids) for worker, task_ids in self._assigned_task_ids.items()},
            reported={
                task_id: value for report in self._last_reports.values() for task_id, value in report.values.items()
            },
        )

    def on_messages(self, connection: AsyncConnection, received: list[Any]) -> None:
        for message in received:
            if type(message) is messages.AssignTasks:
                self._start_batch(message)
            elif type(message) is messages.Ping:
                self._outbox += message, MEMORY_USE
            elif type(message) is messages.Welcome:
                self._link, self._session_id = connection, message.session
                self._outbox.insert(0, messages.StoreLatency(STORE_LATENCY_SECONDS))
            elif type(message) is messages.Refused:
                sys.exit(f"the scheduler refused {self._name}: {message.reason}")
        self._flush_outbox()

    def _start_batch(self, assignment: messages.AssignTasks) -> None:
        """Queue the `TasksFinished` message for `assignment`, either immediately or after the simulated duration."""
        values = {call.id: _RESULT_VALUE for call in assignment.calls}
        report = messages.TasksFinished(assignment.worker, values, self._timing.reported_seconds * len(values))
        self._assigned_task_ids[assignment.worker].update(values)
        if delay_seconds := self._timing.actual_seconds * len(values):
            asyncio.get_running_loop().call_later(delay_seconds * random.uniform(0.5, 1.5), self._finish_batch, report)
        else:
            self._outbox.append(report)

    def _finish_batch(self, report: messages.TasksFinished) -> None:
        self._outbox.append(report)
        self._flush_outbox()

    def _flush_outbox(self) -> None:
        if self._link and self._outbox:
            self._link.send(self._outbox)
            for message in self._outbox:
                if type(message) is messages.TasksFinished:
                    self._assigned_task_ids[message.worker].difference_update(message.values)
                    self._last_reports[message.worker] = message
            self._outbox = []


class _GroupLink(AsyncConnection):
    """One connection of a `FakeGroup`. It sends the group's hello message once the handshake completes."""

    def __init__(self, group: FakeGroup, token: str) -> None:
        super().__init__(messages.ToGroup, ClientChannel(NO_PATH_ID, Service.SCHEDULER, token))
        self.disconnected = asyncio.Event()
        self._group = group
        self._is_hello_sent = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.send(())

    def messages_received(self, received: list[Any]) -> None:
        if self._is_hello_sent:
            self._group.on_messages(self, received)
        elif self.channel.is_established:
            self._is_hello_sent = True
            self.send([self._group.make_hello()])

    def connection_lost(self, _: Exception | None) -> None:
        self.disconnected.set()


async def run_groups(address: Address, group_count: int, timing: TaskTiming) -> None:
    """Keep `group_count` fake groups with `timing` connected to the scheduler at `address`."""
    token = load_token()
    await asyncio.gather(
        *(
            FakeGroup(f"{os.getpid()}-{index}", timing).maintain_connection(address, token)
            for index in range(group_count)
        )
    )


if __name__ == "__main__":
    raise_open_file_limit()
    gc.freeze()
    uvloop.run(run_groups(Address.parse(sys.argv[1]), int(sys.argv[2]), TaskTiming(*map(float, sys.argv[3:]))))

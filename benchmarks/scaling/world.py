"""The real scheduler core, with a simulated client, workers and provider around it."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import count
from random import Random
from typing import Any, NamedTuple

from benchmarks.scaling.workloads import Batch, Platform
from scaler.protocol import messages
from scaler.protocol.values import Call, Origin, TaskOptions, Value, WorkerSpec
from scaler.scheduler.core.commands import Send
from scaler.scheduler.core.events import MessagesReceived
from scaler.scheduler.core.scheduler import Scheduler

RUNTIME = "python"
STARTUP_SPREAD = 0.2  # the maximum relative deviation from the platform's mean startup time
RESULT = Value(b"result")
CLIENT_CONNECTION = 0


class Result(NamedTuple):
    wait_seconds: float  # the mean time from runnable to running
    cost_seconds: float  # of workers, from the request for a group to its release


@dataclass(eq=False)
class SimulatedGroup:
    id: str
    pool: Pool
    requested_at: float
    connection: int = 0  # once it has connected
    running: int = 0
    idle_since: float = 0
    free_at: dict[int, float] = field(default_factory=dict)  # by worker
    is_released: bool = False


@dataclass(eq=False)
class Pool:
    """The groups for one set of tags, and the task statistics that baseline policies read."""

    tags: tuple[str, ...]
    starting: dict[SimulatedGroup, None] = field(default_factory=dict)
    connected: int = 0
    idle: dict[SimulatedGroup, None] = field(default_factory=dict)  # the longest idle first
    waiting: int = 0
    started_at: dict[int, float] = field(default_factory=dict)  # of running tasks, the oldest first
    done: int = 0
    done_seconds: float = 0

    @property
    def unfinished_count(self) -> int:
        return self.waiting + len(self.started_at)


class World:
    def __init__(self, core: Scheduler, batches: Sequence[Batch], platform: Platform, seed: int) -> None:
        self.now = 0.0
        self.core = core
        self.platform = platform
        self.tick_phase = Random(f"tick {seed}").random()  # the initial phase of a policy's timer
        self.pools = {tags: Pool(tags) for tags in sorted({batch.tags for batch in batches})}
        self.groups_by_id: dict[str, SimulatedGroup] = {}
        self.remaining_task_count = sum(len(batch.durations_seconds) for batch in batches)
        self.on_change: Callable[[], None] = lambda: None
        self.on_idle: Callable[[SimulatedGroup], None] = lambda _: None
        self._startup_rng = Random(seed)  # so that the nth group of every policy has the same start-up time
        self._task_count = self.remaining_task_count
        self._wait_seconds = self._cost_seconds = 0.0
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._sequence = count(1)
        self._groups_by_connection: dict[int, SimulatedGroup] = {}
        core.handle([MessagesReceived(CLIENT_CONNECTION, [messages.ClientHello(Origin())])], 0)
        self._batches = batches
        self._ids: list[list[int]] = []  # by batch
        self._task_specs: dict[int, tuple[int, float]] = {}  # by task: its batch and its duration
        self._ready_at: dict[int, float] = {}  # by batch
        self._finished_counts: dict[int, int] = defaultdict(int)  # by batch
        for index, batch in enumerate(batches):
            self.call_at(batch.at, self._submit_batch, index)

    @property
    def is_finished(self) -> bool:
        return not (self.remaining_task_count or self.groups_by_id)

    def call_at(self, time: float, callback: Callable[..., None], *arguments: Any) -> None:
        heappush(self._events, (time, next(self._sequence), callback, arguments))

    def run(self) -> Result:
        while not self.is_finished:
            self.now, _, callback, arguments = heappop(self._events)
            callback(*arguments)
        return Result(self._wait_seconds / self._task_count, self._cost_seconds)

    # The provider.

    def start_group(self, pool: Pool) -> SimulatedGroup:
        group = SimulatedGroup(f"group-{next(self._sequence)}", pool, self.now)
        self.groups_by_id[group.id], pool.starting[group] = group, None
        seconds = self.platform.startup_seconds * self._startup_rng.uniform(1 - STARTUP_SPREAD, 1 + STARTUP_SPREAD)
        self.call_at(self.now + seconds, self._connect_group, group)
        return group

    def stop_group(self, group: SimulatedGroup) -> None:
        assert not group.running, "a busy group was released"
        group.is_released = True
        del self.groups_by_id[group.id]
        self._cost_seconds += (self.now - group.requested_at) * self.platform.group_workers
        if group.connection:
            group.pool.connected -= 1
            del group.pool.idle[group]
            self._send_message(group.connection, messages.CloseSession())
        else:
            del group.pool.starting[group]

    def _connect_group(self, group: SimulatedGroup) -> None:
        if not group.is_released:
            pool = group.pool
            specs = [WorkerSpec("", (RUNTIME,), pool.tags, pool.tags)] * self.platform.group_workers
            hello = messages.GroupHello(Origin(), group.id, specs, from_butler=True)
            group.connection = len(self._groups_by_connection) + 1
            self._groups_by_connection[group.connection] = group
            del pool.starting[group]
            pool.connected += 1
            self._mark_idle(group)
            self._send_message(group.connection, hello)

    def _mark_idle(self, group: SimulatedGroup) -> None:
        group.pool.idle[group], group.idle_since = None, self.now
        self.on_idle(group)

    # The client.

    def _submit_batch(self, index: int) -> None:
        batch, function = self._batches[index], next(self._sequence)
        self._ids.append([next(self._sequence) for _ in batch.durations_seconds])
        self._task_specs.update(
            (id, (index, seconds)) for id, seconds in zip(self._ids[index], batch.durations_seconds, strict=True)
        )
        dependencies = tuple(self._ids[index - 1]) if batch.follows_previous else ()
        if not dependencies:
            self._mark_ready(index)
        calls = [Call(id, function, b"", dependencies) for id in self._ids[index]]
        submit = messages.Submit(f"work{batch.tags}", TaskOptions(RUNTIME, batch.tags), calls, {function: RESULT})
        self._send_message(CLIENT_CONNECTION, submit)

    def _mark_ready(self, index: int) -> None:
        self._ready_at[index] = self.now
        self.pools[self._batches[index].tags].waiting += len(self._ids[index])

    # The workers.

    def _send_message(self, connection: int, message: messages.Message) -> None:
        for command in self.core.handle([MessagesReceived(connection, [message])], self.now):
            for reply in command.messages if type(command) is Send else ():
                if type(reply) is messages.AssignTasks:
                    self._start_calls(self._groups_by_connection[command.connection], reply)
        self.on_change()

    def _start_calls(self, group: SimulatedGroup, assignment: messages.AssignTasks) -> None:
        pool = group.pool
        pool.idle.pop(group, None)
        for call in assignment.calls:
            batch, seconds = self._task_specs[call.id]
            pool.started_at[call.id] = start = max(self.now, group.free_at.get(assignment.worker, 0))
            pool.waiting -= 1
            group.running += 1
            group.free_at[assignment.worker] = start + seconds
            self._wait_seconds += start - self._ready_at[batch]
            self.call_at(start + seconds, self._finish_task, group, assignment.worker, call.id)

    def _finish_task(self, group: SimulatedGroup, worker: int, id: int) -> None:
        pool, (batch, seconds) = group.pool, self._task_specs.pop(id)
        del pool.started_at[id]
        pool.done += 1
        pool.done_seconds += seconds
        self.remaining_task_count -= 1
        group.running -= 1
        if not group.running:
            self._mark_idle(group)
        self._finished_counts[batch] += 1
        is_last = self._finished_counts[batch] == len(self._ids[batch])
        if is_last and batch + 1 < len(self._batches) and self._batches[batch + 1].follows_previous:
            self._mark_ready(batch + 1)
        self._send_message(group.connection, messages.TasksFinished(worker, {id: RESULT}, seconds))

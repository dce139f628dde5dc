"""Drives the scheduler core in this process, with no sockets and a clock that stays at 0."""

from collections import deque
from collections.abc import Iterable

from scaler.protocol import messages
from scaler.protocol.frames import FrameReader, encode_frames
from scaler.protocol.status import Status
from scaler.protocol.values import Call, Origin, TaskOptions, Value, WorkerSpec
from scaler.scheduler.core.commands import Send
from scaler.scheduler.core.events import MessagesReceived
from scaler.scheduler.core.scheduler import Scheduler, SchedulerConfig

RUNTIME = "python:3"
FUNCTION_ID = 0
CLIENT_CONNECTION = 0


class CoreDriver:
    """A scheduler core with one connected client. The methods send the messages of that client and of the groups."""

    def __init__(self) -> None:
        self._core = Scheduler(SchedulerConfig(), 0)
        greeting = [messages.ClientHello(Origin()), messages.RetainObjects({FUNCTION_ID: Value(b"function")})]
        self._events = [MessagesReceived(CLIENT_CONNECTION, greeting)]  # for the next scheduling pass
        self._group_count = 0
        self._assignments: deque[tuple[int, int, int]] = deque()  # group ID, worker index, task ID

    def add_group(self, name: str, worker_count: int, tags: tuple[str, ...]) -> None:
        """Connect a group called `name` with `worker_count` workers, each of which has `tags`."""
        specs = [WorkerSpec(f"{name}/{worker_index}", (RUNTIME,), tags) for worker_index in range(worker_count)]
        self._group_count += 1
        self._events.append(MessagesReceived(self._group_count, [messages.GroupHello(Origin(), name, specs)]))

    def submit_tasks(self, function_name: str, task_ids: Iterable[int], tags: tuple[str, ...]) -> None:
        """Submit `task_ids` in one message, as calls of `function_name` that require `tags`."""
        calls = [Call(task_id, FUNCTION_ID, b"") for task_id in task_ids]
        self._events.append(
            MessagesReceived(CLIENT_CONNECTION, [messages.Submit(function_name, TaskOptions(RUNTIME, tags), calls)])
        )

    def schedule_tasks(self) -> None:
        """Run one scheduling pass, and record the first task of each batch that it assigns."""
        events, self._events = self._events, []
        for command in self._core.handle(events, 0):
            group_id, outgoing = (command.connection, command.messages) if type(command) is Send else (0, ())
            self._assignments.extend(
                (group_id, message.worker, message.calls[0].id)
                for message in outgoing
                if type(message) is messages.AssignTasks
            )

    def finish_oldest_task(self, duration_seconds: float) -> None:
        """Report that the earliest assigned task took `duration_seconds`, schedule again, and release its result."""
        group_id, worker_index, task_id = self._assignments.popleft()
        self._events.append(
            MessagesReceived(
                group_id, [messages.TasksFinished(worker_index, {task_id: Value(b"result")}, duration_seconds)]
            )
        )
        self.schedule_tasks()
        self._events.append(MessagesReceived(CLIENT_CONNECTION, [messages.ReleaseObjects([task_id])]))

    def count_finished_tasks(self, function_name: str) -> int:
        return self._core.state.functions[function_name].succeeded_count

    def round_trip_status(self) -> Status:
        """Build the cluster status, encode it as a frame, and return the decoded copy."""
        (report,) = FrameReader(messages.ToClient).feed(
            encode_frames([messages.StatusReport(self._core.status.get_status())])
        )
        return report.status

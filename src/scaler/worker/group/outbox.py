"""Messages that the group has yet to send to the scheduler. No I/O and no clock."""

from collections import deque
from collections.abc import Iterator

from scaler.protocol.messages import Message, TasksFinished, TasksReturned
from scaler.protocol.values import Id, Value

RETAINED_REPORTS_PER_WORKER = 8


class Outbox:
    """Task reports in their three stages: being stored, unsent, and sent but perhaps lost with the connection."""

    def __init__(self, worker_count: int) -> None:
        self.unsent: list[Message] = []
        self._storing: dict[int, TasksFinished] = {}  # by object identity
        self._sent: deque[TasksFinished] = deque(maxlen=RETAINED_REPORTS_PER_WORKER * worker_count)

    @property
    def has_unsent_results(self) -> bool:
        return bool(self._storing) or any(type(message) is TasksFinished for message in self.unsent)

    def hold_until_stored(self, report: TasksFinished) -> None:
        self._storing[id(report)] = report

    def mark_stored(self, report: TasksFinished) -> None:
        self.unsent.append(self._storing.pop(id(report)))

    def take_unsent(self) -> list[Message]:
        messages, self.unsent = self.unsent, []
        for message in messages:
            if type(message) is TasksFinished:
                self._sent.append(message)
        return messages

    def list_unreported_tasks(self) -> Iterator[tuple[int, Id]]:
        """Yield the worker index and the id of each task whose report has not been sent."""
        for message in (*self.unsent, *self._storing.values()):
            if isinstance(message, TasksFinished | TasksReturned):
                for task_id in message.values if isinstance(message, TasksFinished) else message.ids:
                    yield message.worker, task_id

    def get_recent_results(self) -> dict[Id, Value]:
        return {
            task_id: value for report in self._sent for task_id, value in report.values.items() if not value.failure
        }

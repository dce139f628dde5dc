"""The session that all the clients in one worker process share."""

from typing import Any

from scaler.client.core.records import Scope
from scaler.client.future import ScalerFuture
from scaler.client.session import Session
from scaler.client.task_serializer import TaskSerializer
from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.protocol.values import Id
from scaler.task_context import TaskContext


class NestedSession:
    """Connects to the scheduler of `task`, and passes on the futures that tasks return."""

    def __init__(self, task: TaskContext) -> None:
        self.session = Session(task.scheduler, task.token, RECONNECT_SECONDS, ScalerFuture, is_nested=True)
        self.adopt = TaskSerializer(self.session).adopt
        self._closed_scopes: set[Scope] = set()

    def close_scope(self, scope: Scope) -> None:
        """Cancel the tasks of `scope` when the current task ends, except those that it returns."""
        self._closed_scopes.add(scope)

    def end_task(self, parent_id: Id, returned_handles: tuple[Any, ...]) -> None:
        """Transfer `returned_handles` to the result of the task `parent_id`, and cancel the closed scopes."""
        closed_scopes, self._closed_scopes = self._closed_scopes, set()
        if returned_handles or self.session.estimate_pending_count():
            self.session.end_parent_task(parent_id, closed_scopes, returned_handles)
            self.session.sync()  # the result is sent through the agent, and must not overtake these messages


def get_nested_session(task: TaskContext) -> NestedSession:
    """Return the session of the process that runs `task`, connecting if it has none that is open."""
    previous = task.session
    if isinstance(previous, NestedSession) and not previous.session.close_reason:
        return previous
    nested = NestedSession(task)
    if task.session is previous:
        task.session = nested
        return nested
    nested.session.close()  # another thread has connected in the meantime
    return get_nested_session(task)

"""The state that a `Client` shares with the submitters that its `options` returns."""

from collections.abc import Callable

from scaler.client.nested import get_nested_session
from scaler.client.session import Session
from scaler.client.task_serializer import TaskSerializer
from scaler.protocol.values import Profiling
from scaler.task_context import TaskContext


class ClientState:
    """Submits through `serializer`, with `profiling`. `open_session` replaces its session after a timeout.

    With `parent_task`, the tasks are its children, and the session belongs to the worker process. Otherwise, once this
    object is garbage collected and its tasks have ended, the session is closed and `on_abandoned` is called.
    """

    def __init__(
        self,
        serializer: TaskSerializer,
        open_session: Callable[[], Session],
        profiling: Profiling,
        parent_task: TaskContext | None,
        on_abandoned: Callable[[], object],
    ) -> None:
        self.serializer = serializer
        self.profiling = profiling
        self.parent_task = parent_task
        self._open_session = open_session
        self._on_abandoned = on_abandoned
        self._is_closed = False

    def get_serializer(self) -> TaskSerializer:
        """Return the serializer for a new task. It is replaced if the cluster may have lost what it has stored."""
        serializer = self.serializer
        if serializer.epoch == serializer.session.epoch or self._is_closed:
            return serializer
        if not serializer.session.has_timed_out:
            self.serializer = serializer.copy_settings(serializer.session, serializer.scope)
            return self.serializer
        replacement = serializer.copy_settings(self._open_session())
        if self.serializer is serializer and not self._is_closed:
            self.serializer = replacement
        elif not self.parent_task:  # another thread has reconnected or closed the client in the meantime
            replacement.session.close()
        return self.serializer

    def clear_scope(self) -> None:
        """Cancel the tasks and drop the objects that were created so far."""
        serializer = self._start_new_scope()
        serializer.session.clear_scope(serializer.scope)

    def close_session(self) -> bool:
        """Close the session, and return whether that has finished. In a task, only close the current scope."""
        if self.parent_task:
            get_nested_session(self.parent_task).close_scope(self._start_new_scope().scope)
            return True
        self._is_closed = True
        return self.serializer.session.close()

    def _start_new_scope(self) -> TaskSerializer:
        """Replace the serializer with one for a new scope, and return the previous one."""
        previous = self.serializer
        self.serializer = previous.copy_settings(previous.session)
        if previous.session.has_timed_out:
            self.serializer.epoch = previous.epoch
        return previous

    def __del__(self) -> None:
        if not self.parent_task and not self._is_closed:
            self.serializer.session.close_when_idle(self._on_abandoned)

"""A named lock that excludes every other holder in the cluster."""

from collections.abc import Callable
from functools import partial
from typing import Any

from scaler import task_context
from scaler.client.nested import get_nested_session
from scaler.client.session import Session
from scaler.errors import ConfigurationError

MAX_LOCK_NAME_LENGTH = 200


class ClusterLock:
    """Has the methods of `threading.Lock`, and is released when the process that holds it is lost.

    Requests go through `session`. Without one, as after unpickling, they use the session of the enclosing task.
    """

    def __init__(self, name: str, session: Session | None = None) -> None:
        if not isinstance(name, str) or not 0 < len(name) <= MAX_LOCK_NAME_LENGTH:
            raise ConfigurationError(f"name must be a string of 1 to {MAX_LOCK_NAME_LENGTH} characters, not {name!r}")
        self.name = name
        self._session = session
        self._release: Callable[[], None] | None = None

    def acquire(self, blocking: bool = True, timeout: float = -1) -> bool:
        """Return whether the lock was acquired. If `blocking`, wait `timeout` seconds, or indefinitely for -1."""
        if timeout != -1 and not blocking:
            raise ValueError("a non-blocking acquire takes no timeout")
        if timeout != -1 and not timeout >= 0:
            raise ValueError(f"timeout must be -1 or a non-negative number of seconds, not {timeout!r}")
        session = self._get_session()
        request_id = session.acquire_lock(self.name, 0 if not blocking else None if timeout == -1 else timeout)
        if request_id is None:
            return False
        self._release = partial(session.release_lock, request_id)
        return True

    def release(self) -> None:
        release, self._release = self._release, None
        if release is None:
            raise RuntimeError(f"the lock {self.name!r} was not acquired through this object")
        release()

    def locked(self) -> bool:
        """Return whether any process in the cluster holds the lock."""
        if self._release or not self.acquire(blocking=False):
            return True
        self.release()
        return False

    def __enter__(self) -> bool:
        return self.acquire()

    def __exit__(self, *_: object) -> None:
        self.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return ClusterLock, (self.name,)

    def __repr__(self) -> str:
        return f"<ClusterLock {self.name!r}>"

    def _get_session(self) -> Session:
        if self._session:
            return self._session
        if task_context.current is None:
            raise RuntimeError(f"the lock {self.name!r} has no client, so it works only inside a task")
        return get_nested_session(task_context.current).session

"""Named cluster-wide locks, granted in order of request."""

from dataclasses import dataclass, field

from scaler.protocol.messages import LockAcquired
from scaler.scheduler.core.commands import Outbox
from scaler.scheduler.core.state import Session

type _Request = tuple[Session, int]  # the session and its request id


@dataclass(slots=True)
class _Lock:
    # There are two holders only if one reconnected after the recovery grace period. Waiters then wait for both.
    holders: set[_Request] = field(default_factory=set)
    waiters: dict[_Request, None] = field(default_factory=dict)


class LockTable:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._locks: dict[str, _Lock] = {}
        self._requests: dict[Session, dict[tuple[str, int], None]] = {}
        self._is_in_grace_period = True  # a holder from before a restart may have yet to reconnect

    def acquire(self, session: Session, name: str, request_id: int, *, is_held: bool) -> None:
        """Queue `request_id` of `session` for the lock `name`, or record it as granted if `is_held`.

        Repeating it is harmless.
        """
        lock, request = self._locks.setdefault(name, _Lock()), (session, request_id)
        self._requests.setdefault(session, {})[name, request_id] = None
        if is_held:
            lock.waiters.pop(request, None)
            lock.holders.add(request)
        elif request in lock.holders:  # the grant was lost with a connection
            self._outbox.send(session, LockAcquired(request_id))
        else:
            lock.waiters[request] = None
            self._grant_next(name)

    def release(self, session: Session, name: str, request_id: int) -> None:
        """Remove the granted or waiting `request_id` of `session` for the lock `name`.

        An unknown request is ignored.
        """
        if lock := self._locks.get(name):
            self._requests.get(session, {}).pop((name, request_id), None)
            lock.holders.discard((session, request_id))
            lock.waiters.pop((session, request_id), None)
            self._grant_next(name)

    def release_all(self, session: Session) -> None:
        """Remove every request of `session`, which has ended."""
        for name, request_id in self._requests.pop(session, ()):
            self.release(session, name, request_id)

    def end_grace_period(self) -> None:
        if self._is_in_grace_period:
            self._is_in_grace_period = False
            for name in list(self._locks):
                self._grant_next(name)

    def _grant_next(self, name: str) -> None:
        lock = self._locks[name]
        if lock.holders:
            return
        if not lock.waiters:
            del self._locks[name]
        elif not self._is_in_grace_period:
            session, request_id = request = next(iter(lock.waiters))
            del lock.waiters[request]
            lock.holders.add(request)
            self._outbox.send(session, LockAcquired(request_id))

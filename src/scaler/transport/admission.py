"""Limits on the connections that a server has accepted and not yet authenticated."""

import resource
import threading
from collections.abc import Callable
lazy import logging

HANDSHAKE_TIMEOUT_SECONDS = 10.0
MAX_UNAUTHENTICATED_CONNECTIONS = 2000  # twice what 1,000 groups need when they reconnect simultaneously
ACCEPT_RETRY_SECONDS = 0.05  # after `accept` fails for lack of descriptors; connections wait in the listen backlog
REJECTION_LOG_INTERVAL_SECONDS = 1.0  # unauthenticated peers must not be able to flood the log


def get_open_file_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def get_unauthenticated_limit() -> int:
    """Return the maximum number of unauthenticated connections: at most a quarter of the open file limit."""
    return min(MAX_UNAUTHENTICATED_CONNECTIONS, get_open_file_limit() // 4)


class UnauthenticatedConnections[T]:
    """A bounded, thread-safe set of connections with handshake deadlines. `abort` is called on each evicted one."""

    def __init__(self, abort: Callable[[T], object]) -> None:
        self._abort = abort
        self._deadlines: dict[T, float] = {}  # oldest first
        self._lock = threading.RLock()  # reentrant, because `abort` may call `discard`
        self._next_log_at = 0.0

    def __len__(self) -> int:
        return len(self._deadlines)

    def __contains__(self, connection: T) -> bool:
        return connection in self._deadlines

    def add(self, connection: T, now: float) -> None:
        """Add `connection`, accepted at `now`. At the limit, evict the oldest, so idle peers cannot block new ones."""
        with self._lock:
            if len(self._deadlines) >= get_unauthenticated_limit():
                self._evict(next(iter(self._deadlines)))
            self._deadlines[connection] = now + HANDSHAKE_TIMEOUT_SECONDS

    def discard(self, connection: T) -> None:
        """Remove `connection`, which has authenticated or closed, if it is present."""
        with self._lock:
            self._deadlines.pop(connection, None)

    def evict_expired(self, now: float) -> None:
        """Evict the connections whose handshake deadline is before `now`."""
        with self._lock:
            for connection in [connection for connection, deadline in self._deadlines.items() if deadline < now]:
                self._evict(connection)

    def log_rejection(self, peer_address: object, reason: object, now: float) -> None:
        """Log that `peer_address` was rejected for `reason`, unless a rejection was logged just before `now`."""
        if now >= self._next_log_at:
            self._next_log_at = now + REJECTION_LOG_INTERVAL_SECONDS
            logging.getLogger(__name__).warning("refused a connection from %s: %s", peer_address, reason)

    def _evict(self, connection: T) -> None:
        del self._deadlines[connection]
        self._abort(connection)

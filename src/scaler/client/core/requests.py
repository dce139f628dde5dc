"""Tracks the requests that the scheduler replies to, so that they can be repeated after a reconnection."""

from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from scaler.protocol.messages import AcquireLock, Message, ReleaseLock, Sync

type ReplyCallback = Callable[[], object]


class RequestTable:
    """The outstanding `Sync` and lock requests of one session. `send` queues a message for the scheduler."""

    def __init__(self, send: Callable[[Message], None]) -> None:
        self._send = send
        self._sync_callbacks: dict[int, ReplyCallback] = {}
        self._lock_requests: dict[int, tuple[AcquireLock, ReplyCallback]] = {}
        # A release that is lost with a connection would leave the lock held, so it is kept until a `Sync` confirms it.
        self._unconfirmed_releases: dict[int, ReleaseLock] = {}

    def request_sync(self, request_id: int, callback: ReplyCallback) -> None:
        """Send `Sync(request_id)`, and call `callback` once the scheduler has replied to every earlier message."""
        self._sync_callbacks[request_id] = callback
        self._send(Sync(request_id))

    def acquire_lock(self, name: str, request_id: int, callback: ReplyCallback) -> None:
        """Request the lock `name` under `request_id`, and call `callback` when it is granted."""
        request = AcquireLock(name, request_id)
        self._lock_requests[request_id] = request, callback
        self._send(request)

    def release_lock(self, request_id: int) -> None:
        """Release the lock of `request_id`, or withdraw the request if it is still waiting."""
        if entry := self._lock_requests.pop(request_id, None):
            release = self._unconfirmed_releases[request_id] = ReleaseLock(entry[0].name, request_id)
            self._send(release)
            self.request_sync(request_id, partial(self._unconfirmed_releases.pop, request_id))

    def is_lock_held(self, request_id: int) -> bool:
        return request_id in self._lock_requests and self._lock_requests[request_id][0].is_held

    def on_sync(self, request_id: int) -> None:
        if callback := self._sync_callbacks.pop(request_id, None):
            callback()

    def on_lock_acquired(self, request_id: int) -> None:
        if entry := self._lock_requests.get(request_id):
            request, callback = entry
            self._lock_requests[request_id] = replace(request, is_held=True), callback
            callback()

    def resend_requests(self) -> None:
        """Send every outstanding request again, after a reconnection."""
        for request, _ in self._lock_requests.values():
            self._send(request)
        for release in self._unconfirmed_releases.values():
            self._send(release)
        for request_id in self._sync_callbacks:
            self._send(Sync(request_id))

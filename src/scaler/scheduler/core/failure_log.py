"""The most recent task failures. Those with the same function, exception type and source line share an entry."""

from typing import NamedTuple

from scaler.lru import LruCache
from scaler.protocol.status import FailureStatus
from scaler.protocol.values import Failure, FailureKind

MAX_FAILURE_ENTRIES = 50
MAX_MESSAGE_LENGTH = 4000  # enough for a Butler's reason why a task can never start


class _Entry(NamedTuple):
    failure_count: int
    failed_at: float
    failure: Failure
    traceback: str


class FailureLog:
    def __init__(self) -> None:
        self._entries: LruCache[tuple[str, str, str], _Entry] = LruCache(MAX_FAILURE_ENTRIES)

    def add_failure(self, function_name: str, failure: Failure, now: float) -> None:
        """Record `failure` of `function_name`, and move its traceback into the log, so that failed tasks do not each
        retain one.
        """
        traceback, failure.traceback = failure.traceback, ""
        error_type = failure.message.partition(":")[0] if failure.kind is FailureKind.EXCEPTION else failure.kind
        key = function_name, error_type, traceback.rpartition('  File "')[2]
        failure_count = entry.failure_count + 1 if (entry := self._entries.get(key)) else 1
        self._entries.put(key, _Entry(failure_count, now, failure, traceback))
        self._entries.evict()

    def list_failures(self, now: float) -> list[FailureStatus]:
        """Return the entries, newest first, with their ages at `now`."""
        entries = [(key[0], self._entries.peek(key)) for key in self._entries]
        return [
            FailureStatus(name, failure.kind, count, now - failed_at, failure.message[:MAX_MESSAGE_LENGTH], traceback)
            for name, (count, failed_at, failure, traceback) in reversed(entries)
        ]

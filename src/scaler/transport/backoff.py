"""Exponential backoff. This module reads no clock, so cores may import it."""

import math

_MAX_EXPONENT = 32  # prevents a float overflow after a long run of failures


def compute_backoff_seconds(failure_count: int, initial_seconds: float, max_seconds: float) -> float:
    """Return the delay after `failure_count` consecutive failures: `initial_seconds`, doubling up to `max_seconds`."""
    return min(initial_seconds * 2.0 ** min(failure_count - 1, _MAX_EXPONENT), max_seconds)


class Backoff:
    """The earliest time to retry a failing operation. The delay doubles from `initial_seconds` to `max_seconds`."""

    __slots__ = ("_initial_seconds", "_max_seconds", "failure_count", "reason", "retry_at")

    def __init__(self, initial_seconds: float, max_seconds: float) -> None:
        self._initial_seconds = initial_seconds
        self._max_seconds = max_seconds
        self.failure_count = 0
        self.retry_at = -math.inf
        self.reason = ""

    def record_failure(self, now: float, reason: str = "") -> None:
        """Record a failure at `now`, caused by `reason`. A failure before `retry_at` does not extend the delay."""
        self.reason = reason
        if now >= self.retry_at:
            self.failure_count += 1
            self.retry_at = now + compute_backoff_seconds(self.failure_count, self._initial_seconds, self._max_seconds)

    def reset(self) -> None:
        self.failure_count, self.retry_at, self.reason = 0, -math.inf, ""

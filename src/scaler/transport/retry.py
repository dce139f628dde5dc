"""Polling and retrying of blocking operations until a deadline."""

import time
from collections.abc import Callable, Iterator

from scaler.errors import AuthenticationError, DisconnectedError, ProtocolError

RETRY_INTERVAL_SECONDS = 0.25


def poll_until_timeout(timeout_seconds: float, interval_seconds: float) -> Iterator[None]:
    """Yield immediately, and then after each sleep of `interval_seconds` that begins within `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    yield
    while time.monotonic() < deadline:
        time.sleep(interval_seconds)
        yield


def retry_until_timeout[T](
    operation: Callable[[], T], timeout_seconds: float, is_cancelled: Callable[[], bool] = lambda: False
) -> T:
    """Return the result of `operation`, retrying on OSError for `timeout_seconds` or until `is_cancelled()` is true.

    The last error is raised as DisconnectedError. AuthenticationError and ProtocolError are not retried.
    """
    for _ in poll_until_timeout(timeout_seconds, RETRY_INTERVAL_SECONDS):
        try:
            return operation()
        except AuthenticationError, ProtocolError:
            raise
        except OSError as error:
            message = str(error)
        if is_cancelled():
            break
    raise DisconnectedError(message)

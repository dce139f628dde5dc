"""Backoff delays and retries."""

from unittest.mock import Mock

import pytest

from scaler.errors import AuthenticationError, DisconnectedError, ProtocolError
from scaler.transport import retry
from scaler.transport.backoff import Backoff, compute_backoff_seconds
from scaler.transport.retry import poll_until_timeout, retry_until_timeout


@pytest.fixture(autouse=True)
def short_retry_interval(monkeypatch):
    monkeypatch.setattr(retry, "RETRY_INTERVAL_SECONDS", 0.001)


def test_backoff_doubles_up_to_the_maximum():
    assert [compute_backoff_seconds(count, 2, 10) for count in (1, 2, 3, 4, 10**6)] == [2, 4, 8, 10, 10]


def test_failures_during_one_delay_count_once():
    backoff = Backoff(1, 60)
    backoff.record_failure(100, "first")
    backoff.record_failure(100.5, "second")
    assert (backoff.failure_count, backoff.retry_at, backoff.reason) == (1, 101, "second")
    backoff.record_failure(101)
    assert backoff.retry_at == 103
    backoff.reset()
    backoff.record_failure(102)
    assert backoff.retry_at == 103


def test_polling_with_no_timeout_yields_once():
    assert list(poll_until_timeout(0, interval_seconds=600)) == [None]


def test_os_errors_are_retried():
    assert retry_until_timeout(Mock(side_effect=[ConnectionRefusedError(), TimeoutError(), 7]), 60) == 7


@pytest.mark.parametrize("error_type", [AuthenticationError, ProtocolError, KeyError])
def test_other_errors_are_not_retried(error_type):
    with pytest.raises(error_type):
        retry_until_timeout(Mock(side_effect=[error_type(), 7]), 60)


@pytest.mark.parametrize(("timeout_seconds", "is_cancelled"), [(0.01, False), (600, True)])
def test_last_error_is_raised_on_timeout_or_cancellation(timeout_seconds, is_cancelled):
    with pytest.raises(DisconnectedError, match="no route"):
        retry_until_timeout(Mock(side_effect=OSError("no route")), timeout_seconds, lambda: is_cancelled)

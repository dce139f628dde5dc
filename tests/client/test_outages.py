"""A client whose connection to the scheduler is temporarily lost."""

import os
import time

import pytest

from scaler import Client, DisconnectedError
from scaler.client import transport
from scaler.transport.retry import retry_until_timeout
from tests.client.helpers import LARGE_BYTES, wait_until_empty
from tests.recovery.relay import Relay
from tests.support import get_status, wait_until

LOOKUP_TABLE = os.urandom(10_000)  # large enough to be stored, and cached with the function below


def count_bytes(payload):
    return len(payload) + len(LOOKUP_TABLE)


@pytest.fixture
def relay(cluster):
    with Relay(cluster.get_address()) as relay:
        yield relay


def test_every_hello_carries_the_clients_timeout_and_tasks_survive_an_outage(relay, latch, monkeypatch):
    hellos, register = [], transport.register_with_scheduler
    monkeypatch.setattr(
        transport, "register_with_scheduler", lambda *arguments: (hellos.append(arguments[2]), register(*arguments))[1]
    )
    with Client(relay.address, timeout_seconds=600) as client:
        future = client.submit(count_bytes, client.submit(latch.wait, bytes(LARGE_BYTES)))
        latch.wait_for_starts()
        relay.disconnect()
        wait_until(lambda: relay.refusal_count)
        submitted_while_disconnected = client.submit(count_bytes, b"")
        latch.open()
        relay.restore()
        assert (future.result(), submitted_while_disconnected.result()) == (LARGE_BYTES + 10_000, 10_000)
    assert {hello.timeout_seconds for hello in hellos} == {600}
    assert len(latch.read_starts()) == 1


def test_a_client_whose_session_expired_stores_its_functions_again(cluster, relay, monkeypatch):
    with Client(relay.address, timeout_seconds=0.1) as client:
        # The scheduler's timeout expires but the client's does not, as when the client's machine is suspended.
        monkeypatch.setattr(transport, "retry_until_timeout", lambda operation, _: retry_until_timeout(operation, 60))
        assert client.submit(count_bytes, b"").result() == 10_000
        relay.disconnect()
        wait_until(lambda: not get_status(cluster.get_address()).objects)
        relay.restore()
        assert client.session.sync(30)
        assert client.submit(count_bytes, b"").result() == 10_000
    wait_until_empty(cluster)


def test_a_client_that_timed_out_fails_its_futures_and_works_again_later(relay):
    with Client(relay.address, timeout_seconds=0.1) as client:
        prioritized, finished = client.options(priority=1), client.submit(bytes, LARGE_BYTES)
        assert client.submit(count_bytes, finished).result() == len(finished.result()) + 10_000
        unfinished = client.submit(time.sleep, 100)
        relay.disconnect()
        assert isinstance(unfinished.exception(), DisconnectedError)
        with pytest.raises(DisconnectedError):
            client.submit(int)
        relay.restore()
        assert prioritized.submit(count_bytes, finished).result() == LARGE_BYTES + 10_000
    with pytest.raises(DisconnectedError, match="closed"):
        client.submit(int)


def test_disconnect_during_an_outage_does_not_wait_for_the_timeout(relay):
    client = Client(relay.address, timeout_seconds=600)
    unfinished = client.options(tags=["absent"]).submit(int)
    relay.disconnect()
    wait_until(lambda: relay.refusal_count)
    client.disconnect()
    assert unfinished.cancelled()

"""The lifetime of the embedded store while no scheduler is connected."""

import os
import shutil
import socket
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from types import SimpleNamespace

import pytest

from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.storage.local.directory import PERSISTENT_PREFIX, get_directory_path, write_retention_seconds
from scaler.storage.server import embedded
from scaler.storage.server.handoff import (
    STOP_MESSAGE,
    create_handoff_listener,
    derive_handoff_credential,
    get_handoff_path,
)
from scaler.storage.server.store_server import StoreServer
from tests.support import wait_until

TOKEN = "a token"


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(embedded, "POLL_INTERVAL_SECONDS", 0.001)
    server = StoreServer(PERSISTENT_PREFIX + os.urandom(8).hex(), TOKEN)
    yield server
    server.remove_directory()


def connect_scheduler(server, token=TOKEN):
    """Return a handoff connection to `server` with `token`, or None if nothing is listening."""
    stream = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    if stream.connect_ex(get_handoff_path(server.directory_name)):
        return stream.close()
    stream.send(derive_handoff_credential(token))
    return stream


@pytest.mark.parametrize(("retention_seconds", "expected_seconds"), [(5, RECONNECT_SECONDS), (600, 600)])
def test_store_waits_for_a_scheduler_for_the_retention_period(retention_seconds, expected_seconds, server, monkeypatch):
    clock = count(step=10)
    monkeypatch.setattr(embedded, "time", SimpleNamespace(monotonic=clock.__next__))
    write_retention_seconds(server.directory_name, retention_seconds)
    with create_handoff_listener(server.directory_name) as listener:
        assert embedded.serve_schedulers(server, listener, 0)
    assert expected_seconds < next(clock) <= expected_seconds + 20


def test_restarted_scheduler_finds_the_store_after_its_directory_is_deleted(server):
    with ThreadPoolExecutor() as executor, create_handoff_listener(server.directory_name) as listener:
        with connect_scheduler(server):
            should_remove = executor.submit(embedded.serve_schedulers, server, listener, 0)
            wait_until(listener.gettimeout)
            shutil.rmtree(get_directory_path(server.directory_name))
        with wait_until(lambda: connect_scheduler(server)) as restarted_scheduler:
            restarted_scheduler.send(STOP_MESSAGE)
        assert should_remove.result(30)


@pytest.mark.parametrize("reason", ["different token", "replaced socket"])
def test_superseded_store_keeps_the_objects(reason, server):
    with ThreadPoolExecutor() as executor, create_handoff_listener(server.directory_name) as listener:
        should_remove = executor.submit(embedded.serve_schedulers, server, listener, 30)
        wait_until(listener.gettimeout)
        if reason == "different token":
            connect_scheduler(server, "another token").close()
        else:
            with open(path := get_handoff_path(server.directory_name) + ".new", "w"):
                os.rename(path, get_handoff_path(server.directory_name))
        assert should_remove.result(60) is False

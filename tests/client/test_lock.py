import os
import time

import pytest

from scaler import Client, ProcessorDiedError
from scaler.client.lock import ClusterLock
from tests.client.helpers import break_connection
from tests.support import wait_until


def test_a_cluster_lock_has_the_methods_of_a_threading_lock(client):
    first, second = ClusterLock("methods", client.session), ClusterLock("methods", client.session)
    with first:
        assert second.locked()
        assert not second.acquire(blocking=False)
        assert not second.acquire(timeout=0.01)
    assert not second.locked()
    assert second.acquire(blocking=False)
    second.release()
    with pytest.raises(RuntimeError, match="not acquired"):
        second.release()
    with pytest.raises(ValueError, match="timeout"):
        first.acquire(blocking=False, timeout=1)


def test_tasks_exclude_each_other(client, tmp_path):
    def increment_counter(lock):
        with lock:
            count = int(path.read_text())
            time.sleep(0.002)
            path.write_text(str(count + 1))

    path = tmp_path / "counter"
    path.write_text("0")
    client.map(increment_counter, [ClusterLock("counter")] * 40)
    assert path.read_text() == "40"


def test_a_holder_that_dies_or_is_cancelled_releases_the_lock(client):
    def hold_lock(action, argument):
        with ClusterLock("holder"):
            action(argument)

    lock = ClusterLock("holder", client.session)
    assert isinstance(client.submit(hold_lock, os._exit, 1).exception(), ProcessorDiedError)
    assert lock.acquire(timeout=30)
    lock.release()
    future = client.submit(hold_lock, time.sleep, 100)
    wait_until(lock.locked)
    future.cancel()
    assert lock.acquire(timeout=30)


def test_a_lock_stays_held_across_a_reconnection(cluster, client):
    with Client(cluster.get_address()) as holder:
        with ClusterLock("reconnection", holder.session):
            break_connection(holder)
            assert holder.session.sync(30)
            assert ClusterLock("reconnection", client.session).locked()
            break_connection(holder)  # the release is lost
        assert ClusterLock("reconnection", client.session).acquire(timeout=30)

"""Cluster leases, and garbage collection of terminated clusters' objects in a shared store."""

import time
from contextlib import contextmanager
from queue import SimpleQueue
from threading import Event

import pytest

from scaler.errors import StorageError
from scaler.scheduler import garbage_collector
from scaler.scheduler.core.commands import DeleteKeys, ListSessionKeys, SaveClientTimeout
from scaler.scheduler.core.events import ClientTimeoutsLoaded, KeysListed
from scaler.scheduler.garbage_collector import GarbageCollector
from scaler.storage import open_store
from scaler.storage.keys import create_object_key, get_lease_key, get_session_prefix
from tests.support import wait_until


@pytest.fixture
def store(tmp_path):
    return open_store(tmp_path.as_uri())


@pytest.fixture
def short_intervals(monkeypatch):
    for name in ("RENEW_INTERVAL_SECONDS", "SWEEP_INTERVAL_SECONDS", "FIRST_SWEEP_DELAY_SECONDS"):
        monkeypatch.setattr(garbage_collector, name, 0.01)


@contextmanager
def run_collector(store, report_event=lambda _: None, *, is_shared=True, is_first_start=True, removes_cluster=True):
    crashes = []
    collector = GarbageCollector(
        store, "ours", report_event, crashes.append, is_shared=is_shared, is_first_start=is_first_start
    )
    yield collector
    collector.close(removes_cluster=removes_cluster)
    collector.thread.join()
    assert crashes == []


def create_cluster_keys(store, cluster_id, lease_seconds=None):
    """Put an object of `cluster_id` in `store`, and a lease of `lease_seconds` unless that is None. Return the keys."""
    values = {create_object_key(cluster_id, 1): b"object"}
    if lease_seconds is not None:
        values[get_lease_key(cluster_id)] = b"%d" % (time.time() + lease_seconds)
    store.put_many(values)
    return set(values)


def test_startup_sweep_deletes_only_clusters_with_expired_leases(store):
    dead, live = create_cluster_keys(store, "dead", -1), create_cluster_keys(store, "live", 600)
    unrelated_keys = {"prices", "scaler.notes", "scaler.notes.1.txt"}
    store.put_many(dict.fromkeys(unrelated_keys, b""))
    with run_collector(store):
        wait_until(lambda: dead.isdisjoint(store.list()))
        create_cluster_keys(store, "ours")
    assert set(store.list()) == live | unrelated_keys


def test_objects_without_a_lease_are_deleted_after_a_new_lease_expires(store, short_intervals):
    orphans = create_cluster_keys(store, "unknown")
    with run_collector(store):
        wait_until(lambda: get_lease_key("unknown") in store.list())
        assert int(store.get(get_lease_key("unknown"))) > time.time() + garbage_collector.LEASE_SECONDS / 2
        assert orphans < set(store.list())
        store.put(get_lease_key("unknown"), b"1")
        wait_until(lambda: store.list() == [get_lease_key("ours")])


def test_missing_lease_is_rewritten(store, short_intervals):
    with run_collector(store):
        store.delete(get_lease_key("ours"))
        wait_until(lambda: store.list() == [get_lease_key("ours")])


def test_own_keys_are_listed_for_the_orphan_sweep(store, short_intervals):
    listings, keys = SimpleQueue(), sorted(create_cluster_keys(store, "ours"))
    with run_collector(store, listings.put) as collector:
        assert listings.get(timeout=30) == KeysListed(dict.fromkeys(keys, 1), is_whole_cluster=True)
        collector.submit(ListSessionKeys(2))
        wait_until(lambda: listings.get(timeout=30) == KeysListed({}, is_whole_cluster=False))


def test_deletion_is_retried_after_an_outage_while_writes_fail(store, short_intervals, monkeypatch):
    keys, failed_calls = create_cluster_keys(store, "ours"), []

    def raise_storage_error(*arguments):
        failed_calls.append(arguments)
        raise StorageError("refused")

    with run_collector(store) as collector:
        monkeypatch.setattr(store, "put", raise_storage_error)
        with pytest.MonkeyPatch.context() as outage:
            outage.setattr(store, "delete_many", raise_storage_error)
            collector.submit(DeleteKeys(list(keys)))
            wait_until(lambda: (list(keys),) in failed_calls)
        wait_until(lambda: keys.isdisjoint(store.list()))


def test_operation_that_close_interrupts_logs_no_warning(store, monkeypatch, caplog):
    listing, closed = Event(), Event()

    def list_until_closed(prefix):
        listing.set()
        closed.wait(30)
        raise StorageError("closed")

    monkeypatch.setattr(store, "list", list_until_closed)
    monkeypatch.setattr(store, "close", closed.set)
    with run_collector(store, is_shared=False) as collector:
        collector.submit(ListSessionKeys(1))
        assert listing.wait(30)
    assert caplog.text == ""


def test_restart_keeps_objects_and_client_timeouts_and_extends_the_lease(store):
    keys, events = create_cluster_keys(store, "ours"), SimpleQueue()
    with run_collector(store, removes_cluster=False) as collector:
        collector.submit(SaveClientTimeout(3, 7200))
        collector.submit(SaveClientTimeout(5, 600))
        wait_until(lambda: store.list(get_session_prefix("ours", 5)))
        collector.submit(SaveClientTimeout(5, None))
        wait_until(lambda: not store.list(get_session_prefix("ours", 5)))
    assert keys < set(store.list())
    assert int(store.get(get_lease_key("ours"))) > time.time() + 7200
    with run_collector(store, events.put, is_first_start=False):
        assert events.get(timeout=30) == ClientTimeoutsLoaded({3: 7200})

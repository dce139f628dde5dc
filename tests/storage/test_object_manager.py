"""Downloads through the object manager and the client's transfers: timeouts, retries, ordering and thread limits."""

import threading
from contextlib import closing

import pytest

from scaler.client.transfers import ObjectTransfers
from scaler.errors import MissingObjects, StorageError
from scaler.protocol.values import StoreAccess, Stored
from scaler.storage import open_store
from scaler.storage.local.directory import StoreDirectory
from scaler.storage.local.node_cache import NodeCache
from scaler.storage.object_manager import ObjectManager
from scaler.storage.sources.interface import ObjectSource
from scaler.storage.transfer_pool import MAX_BATCH_OBJECTS, MAX_THREADS_PER_CLASS
from tests.storage.helpers import MEBIBYTE, get_keys, list_cached_keys
from tests.support import wait_until


class FakeSource(ObjectSource):
    """Serves zero-filled objects. A request for any of `blocked_keys` waits until `unblocked` is set."""

    def __init__(self):
        self.sizes = {}
        self.requests = []
        self.blocked_keys = set()
        self.unblocked = threading.Event()
        self.is_available = True

    def add_object(self, size, *, is_blocked=False):
        self.sizes[key := f"scaler.{id(self)}.{len(self.sizes)}"] = size
        if is_blocked:
            self.blocked_keys.add(key)
        return Stored(key, size)

    def download_objects(self, keys, consume_value):
        self.requests.append(keys)
        if not self.blocked_keys.isdisjoint(keys):
            assert self.unblocked.wait(60)
        if not self.is_available:
            raise StorageError("unavailable")
        for key in keys:
            if key in self.sizes:
                consume_value(key, self.sizes[key], [bytes(self.sizes[key])])
        return {}

    def close(self):
        self.unblocked.set()


def create_manager(*sources):
    cache = NodeCache(StoreDirectory.create("cache-remote"))
    return closing(ObjectManager("remote", StoreAccess("", "", "off"), cache, sources))


@pytest.fixture
def source():
    return FakeSource()


@pytest.fixture
def manager(source, private_shared_memory):
    with create_manager(source) as manager:
        yield manager


@pytest.mark.parametrize("timeout_seconds", [0, 0.01])
def test_read_resumes_the_download_that_timed_out(timeout_seconds, manager, source):
    stored = source.add_object(9000, is_blocked=True)
    for _ in range(2):
        with pytest.raises(TimeoutError):
            manager.read(stored, timeout_seconds)
    source.unblocked.set()
    assert manager.read(stored, 30) == bytes(9000)
    assert source.requests == [[stored.key]]


def test_failed_download_can_be_retried(manager, source):
    stored, source.is_available = source.add_object(9000), False
    with pytest.raises(StorageError, match="unavailable"):
        manager.read(stored)
    source.is_available = True
    assert manager.read(stored) == bytes(9000)


def test_large_downloads_are_bounded_and_do_not_delay_a_small_one(manager, source):
    large_objects = [source.add_object(2**25, is_blocked=True) for _ in range(3 * MAX_THREADS_PER_CLASS)]
    small = source.add_object(9000)
    download = manager.start_download([*large_objects, small])
    wait_until(lambda: len(source.requests) > MAX_THREADS_PER_CLASS)
    assert manager.read(small, 30) == bytes(9000)
    assert len(source.requests) == MAX_THREADS_PER_CLASS + 1
    assert not download.cancel()
    source.sizes.clear()
    source.unblocked.set()
    assert download.result(30).keys() == get_keys(*large_objects)


def test_download_runs_on_the_calling_thread_if_no_thread_can_start(manager, source, monkeypatch):
    def fail_to_start(_):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", fail_to_start)
    assert [manager.read(source.add_object(9000)) for _ in range(2)] == [bytes(9000)] * 2


def test_read_interrupted_while_it_starts_a_thread_can_be_repeated(manager, source):
    def interrupt(_):
        raise KeyboardInterrupt

    stored = source.add_object(9000)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threading.Thread, "start", interrupt)
        for _ in range(MAX_THREADS_PER_CLASS):
            with pytest.raises(KeyboardInterrupt):
                manager.read(stored)
    assert manager.read(stored, 30) == bytes(9000)


def test_object_deleted_during_its_download_is_not_cached(manager, source):
    deleted, retained = source.add_object(9000, is_blocked=True), source.add_object(9000)
    download = manager.start_download([deleted, retained])
    manager.delete_copies([deleted.key])
    source.unblocked.set()
    assert download.result(30) == {}
    assert list_cached_keys("remote") == get_keys(retained)


def test_sources_are_tried_in_order(private_shared_memory):
    first, second = FakeSource(), FakeSource()
    in_first, in_second, missing = first.add_object(10), second.add_object(20), Stored("missing", 30)
    with create_manager(first, second) as manager:
        assert manager.start_download([in_first, in_second, missing]).result(30).keys() == {"missing"}
        assert second.requests == [[in_second.key, "missing"]]
        first.is_available = False
        assert manager.read(second.add_object(40)) == bytes(40)
        with pytest.raises(StorageError, match="unavailable"):
            manager.read(missing)


def test_closed_manager_raises_storage_errors(manager, source, private_shared_memory):
    manager.close()
    for call in [lambda: manager.read(source.add_object(10)), lambda: manager.write(1, [b"value"])]:
        with pytest.raises(StorageError, match="is closed"):
            call()
    assert list(private_shared_memory.iterdir()) == []


def test_altered_swapped_or_lost_object_fails_only_its_own_readers(open_manager, upload_values, file_store_url):
    altered, swapped, lost, intact = objects = upload_values(*(bytes([index]) * 9000 for index in range(4)))
    with open_store(file_store_url) as store:
        store.put(altered.key, store.get(altered.key)[:-1] + bytes([store.get(altered.key)[-1] ^ 1]))
        store.put(swapped.key, store.get(intact.key))
        store.delete(lost.key)
    manager = open_manager("remote")
    assert manager.start_download(objects).result().keys() == get_keys(altered, swapped, lost)
    assert list_cached_keys("remote") == get_keys(intact)
    for stored, reason in [(altered, "altered"), (swapped, "another key"), (lost, "has lost")]:
        with pytest.raises(MissingObjects, match=reason):
            manager.read(stored)


def test_client_prefetches_one_batch_of_similar_results(manager, source):
    transfers = ObjectTransfers(manager, 1)
    large, requested = source.add_object(12 * MEBIBYTE), source.add_object(5000)
    small_objects = [source.add_object(5000, is_blocked=True) for _ in range(MAX_BATCH_OBJECTS + 1)]
    unread_results = [large, requested, *small_objects]
    assert transfers.prefetch_results(source.add_object(large.size), unread_results) == []
    assert set(transfers.prefetch_results(requested, unread_results)) == get_keys(requested, *small_objects[:-1])
    assert transfers.read(requested, 30) == bytes(5000)
    assert transfers.prefetch_results(requested, unread_results) == []
    source.unblocked.set()
    assert transfers.read(small_objects[0], 30) == bytes(5000)
    assert sorted(map(len, source.requests)) == [1, MAX_BATCH_OBJECTS]


@pytest.mark.parametrize("failure", ["outage", "timeout"])
def test_closing_client_keeps_the_results_that_are_already_local(failure, manager, source):
    transfers = ObjectTransfers(manager, 1)
    local, remote = source.add_object(10), source.add_object(20, is_blocked=failure == "timeout")
    transfers.start_download(local).result(30)
    source.is_available = failure != "outage"
    assert transfers.read_available([remote, local], 0.05) == {local.key: bytes(10)}

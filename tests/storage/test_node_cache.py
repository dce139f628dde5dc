"""The node cache in front of a file store: sharing, eviction and limits."""

import os
import shutil
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from scaler import system
from scaler.errors import StorageError
from scaler.storage.local.directory import StoreDirectory, get_directory_path
from scaler.storage.local.files import TEMPORARY_PREFIX, get_view, scan_files
from scaler.storage.local.node_store import NodeStore
from scaler.system.memory import PrivateMapping
from tests.storage.helpers import MEBIBYTE, get_keys, list_cached_keys


def test_concurrent_readers_share_one_download(open_manager, upload_values, requested_keys):
    value = os.urandom(4 * MEBIBYTE)
    (stored,) = upload_values(value)
    barrier = threading.Barrier(8)

    def read_and_compare(manager):
        barrier.wait()
        return bytes(get_view(manager.read(stored))) == value

    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(read_and_compare, [open_manager("remote") for _ in range(8)]))
    assert requested_keys == [stored.key]


def test_large_object_is_mapped_copy_on_write(open_manager, upload_values):
    (stored,) = upload_values(bytes(20 * MEBIBYTE))
    first, second = open_manager("remote").read(stored), open_manager("remote").read(stored)
    assert isinstance(first, PrivateMapping)
    get_view(first)[-1] = 1
    assert (get_view(first)[-1], get_view(second)[-1]) == (1, 0)


def test_spilled_replica_is_unmapped_with_its_last_view(open_manager, upload_values):
    (stored,) = upload_values(bytes(5 * MEBIBYTE))
    view = open_manager("remote", 1).read(stored)
    assert isinstance(view, memoryview)
    assert stored.key in Path("/proc/self/maps").read_text()
    del view
    assert stored.key not in Path("/proc/self/maps").read_text()


def test_least_recently_used_replica_is_evicted(open_manager, upload_values, requested_keys):
    oldest, recent, newest = upload_values(*(bytes([index]) * 3 * MEBIBYTE for index in range(3)))
    manager = open_manager("remote", 8 * MEBIBYTE)
    manager.read(recent)
    evicted_buffer = manager.read(oldest)
    os.utime(f"{get_directory_path('cache-remote')}/o{oldest.key}", (1, 1))  # timestamps are too coarse to order reads
    manager.read(newest)
    assert (list_cached_keys("remote"), list_cached_keys("remote", "disk")) == (get_keys(recent, newest), set())
    assert bytes(get_view(evicted_buffer)) == bytes(get_view(manager.read(oldest))) == bytes(3 * MEBIBYTE)
    assert requested_keys == [recent.key, oldest.key, newest.key, oldest.key]


def test_pending_upload_and_unread_replica_are_not_evicted(open_manager, upload_values):
    prefetched, spilled = upload_values(*[bytes(3 * MEBIBYTE)] * 2)
    manager = open_manager("remote", 8 * MEBIBYTE)
    result = manager.write(1, [bytes(3 * MEBIBYTE)])
    manager.start_download([prefetched, spilled]).result()
    assert list_cached_keys("remote") == get_keys(result, prefetched)
    assert list_cached_keys("remote", "disk") == get_keys(spilled)


def test_replicas_use_at_most_half_of_the_available_disk(open_manager, upload_values, monkeypatch):
    objects = upload_values(*[bytes(2 * MEBIBYTE)] * 10)
    manager = open_manager("remote", 1)

    def fake_statvfs(path):
        used_bytes = sum(status.st_size for _, status in scan_files(path))
        return SimpleNamespace(f_frsize=1, f_bavail=20 * MEBIBYTE - used_bytes)

    monkeypatch.setattr(os, "statvfs", fake_statvfs)
    for stored in objects:
        manager.read(stored)
        assert stored.key in list_cached_keys("remote", "disk")
        assert len(list_cached_keys("remote", "disk")) <= 5


@pytest.mark.parametrize(
    ("memory_bytes", "shared_memory_bytes", "expected_bytes"), [(2**28, 2**34, 2**26), (2**34, 2**26, 2**25)]
)
def test_default_limit_depends_on_the_container(
    memory_bytes, shared_memory_bytes, expected_bytes, private_shared_memory, monkeypatch
):
    monkeypatch.setattr(system, "get_memory_limit_bytes", lambda: memory_bytes)
    monkeypatch.setattr(os, "statvfs", lambda _: SimpleNamespace(f_frsize=1, f_blocks=shared_memory_bytes))
    node_store = NodeStore(StoreDirectory.create("limited"))
    with node_store.lock_usage() as usage:
        assert usage.memory_limit_bytes == expected_bytes
    node_store.close(remove_if_unused=True)


def test_space_of_a_killed_writer_is_reclaimed(open_manager, upload_values):
    (stored,) = upload_values(bytes(3 * MEBIBYTE))
    manager = open_manager("remote", 4 * MEBIBYTE)
    incomplete = manager.write(1, [bytes(3 * MEBIBYTE)])
    memory_path = Path(get_directory_path("cache-remote"))
    temporary_path = (memory_path / f"o{incomplete.key}").rename(memory_path / f"{TEMPORARY_PREFIX}0")
    os.utime(temporary_path, (time.time() - 3600,) * 2)
    manager.read(stored)
    assert list_cached_keys("remote") == get_keys(stored)
    assert not temporary_path.exists()


def test_truncated_replica_is_downloaded_again(open_manager, upload_values):
    (stored,) = upload_values(b"x" * 9000)
    open_manager("remote").start_download([stored]).result()
    replica_path = Path(get_directory_path("cache-remote"), f"o{stored.key}")
    replica_path.chmod(0o600)
    os.truncate(replica_path, 10)
    assert open_manager("remote").read(stored) == b"x" * 9000


@pytest.mark.parametrize("deleted_tier", ["", "disk"], ids=["shared-memory", "spill-directory"])
def test_deleted_cache_is_recreated_with_its_limit(deleted_tier, open_manager, upload_values):
    (uploaded,) = upload_values(b"x" * 9000)
    manager = open_manager("remote", MEBIBYTE)
    manager.read(uploaded)
    lost = manager.write(1, [bytes(2 * MEBIBYTE if deleted_tier else 9000)])
    shutil.rmtree(Path(get_directory_path("cache-remote"), deleted_tier).resolve())
    with pytest.raises(StorageError, match="before its upload"):
        manager.upload([lost])
    assert manager.read(uploaded) == b"x" * 9000
    manager.upload([spilled := manager.write(1, [bytes(2 * MEBIBYTE)])])
    assert list_cached_keys("remote", "disk") == get_keys(spilled)


@pytest.mark.parametrize(
    ("file_system", "environment", "expected_path"),
    [("tmpfs", {}, "/var/tmp"), ("ext4", {}, None), ("tmpfs", {"TMPDIR": "/scratch"}, None)],
)
def test_spill_directory_avoids_an_in_memory_tmp(file_system, environment, expected_path, tmp_path, monkeypatch):
    (mounts := tmp_path / "mounts").write_text(f"tmpfs /dev/shm tmpfs rw 0 0\nnone /tmp {file_system} rw 0 0\n")
    monkeypatch.setattr("scaler.system.machine.MOUNTS", mounts)
    monkeypatch.setattr(os, "environ", environment)
    assert system.get_spill_directory() == (expected_path or tempfile.gettempdir())

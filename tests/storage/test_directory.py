"""Store directories are removed when they are unused and their retention period has expired, and no earlier."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest

from scaler import system
from scaler.errors import StorageError
from scaler.storage.local.directory import (
    PERSISTENT_PREFIX,
    StoreDirectory,
    get_directory_path,
    remove_abandoned_directories,
    write_retention_seconds,
)


@pytest.fixture(autouse=True)
def _use_private_directories(private_shared_memory, tmp_path, monkeypatch):
    monkeypatch.setattr(system, "get_spill_directory", lambda: str(tmp_path))


def create_orphan_spill_directory(host_name, boot_id):
    """Return a spill directory of `boot_id` as a reboot of `host_name` leaves it: without its store directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(system, "get_boot_id", lambda: boot_id)
        patch.setattr(os, "uname", lambda: os.uname_result(("Linux", host_name, "", "", "")))
        directory = StoreDirectory.create("orphan")
    Path(directory.spill_path, "object").write_bytes(b"spilled")
    directory.close(remove_if_unused=False)
    shutil.rmtree(directory.memory_path)
    return Path(directory.spill_path)


def test_only_this_hosts_spill_directories_from_earlier_boots_are_removed():
    host_name = os.uname().nodename
    boots = (host_name, "earlier"), (f"{host_name}-2", "other"), (host_name, system.get_boot_id())
    spill_paths = [create_orphan_spill_directory(*boot) for boot in boots]
    remove_abandoned_directories()
    assert [path.exists() for path in spill_paths] == [False, True, True]


@pytest.mark.parametrize(
    ("retention_seconds", "heartbeat_age_seconds", "is_retained"),
    [(None, 65, True), (None, 80, False), (600, 605, True), (600, 620, False)],
)
def test_persistent_directory_outlives_its_server(retention_seconds, heartbeat_age_seconds, is_retained):
    directory = StoreDirectory.create(PERSISTENT_PREFIX + "killed")
    if retention_seconds:
        write_retention_seconds(directory.name, retention_seconds)
    directory.close(remove_if_unused=False)
    os.utime(directory.memory_path, (time.time() - heartbeat_age_seconds,) * 2)
    remove_abandoned_directories()
    assert os.path.exists(directory.memory_path) == is_retained


def test_cleanup_skips_a_directory_that_is_being_created(monkeypatch, tmp_path):
    mkdtemp = tempfile.mkdtemp
    monkeypatch.setattr(
        "scaler.storage.local.directory.mkdtemp",
        lambda *arguments: remove_abandoned_directories() or mkdtemp(*arguments),
    )
    directory = StoreDirectory.create("new")
    assert list(tmp_path.glob("scaler-*")) == [Path(directory.disk_path).resolve()]
    directory.close(remove_if_unused=True)
    assert list(tmp_path.rglob("scaler-*")) == []


def test_closing_a_deleted_directory_leaks_nothing_and_keeps_its_replacement(tmp_path):
    deleted = StoreDirectory.create("shared")
    shutil.rmtree(deleted.memory_path)
    replacement = StoreDirectory.create("shared")
    deleted.close(remove_if_unused=True)
    assert set(tmp_path.rglob("scaler-*")) == {Path(replacement.memory_path), Path(replacement.spill_path)}
    shutil.rmtree(replacement.memory_path)
    replacement.close(remove_if_unused=True)
    assert list(tmp_path.rglob("scaler-*")) == []


def test_directory_that_other_users_can_open_is_rejected():
    os.mkdir(path := get_directory_path("open"))
    os.chmod(path, 0o755)
    with pytest.raises(StorageError, match="other users have access"):
        StoreDirectory.create("open")

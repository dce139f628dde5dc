"""Store directories: owner-only directories in shared memory, each with a symlink to a spill directory on disk.

Every process that uses a store directory holds a shared `flock` on it, so an unlocked one has no live user.
"""

import fcntl
import os
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
lazy from shutil import rmtree
lazy from tempfile import mkdtemp

from scaler import system
from scaler.errors import StorageError
from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.storage.local.files import write_file
from scaler.system.processes import kill_by_variable

# A directory whose name has this prefix is kept for its retention period after its server exits, for a restart.
PERSISTENT_PREFIX = "store-"
# A server updates its directory's modification time at this interval, so its exit may be this much later.
HEARTBEAT_INTERVAL_SECONDS = 15.0
# When an abandoned directory is removed, processes with its name in this environment variable are killed.
GROUP_DIRECTORY_VARIABLE = "SCALER_GROUP_HOME"
RETENTION_FILE = "retention"
MAX_CREATE_ATTEMPTS = 3  # the directory's last user may be removing it concurrently

_OPEN_FLAGS = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class StoreDirectory:
    """An open store directory. `descriptor` holds the shared lock."""

    def __init__(self, name: str, descriptor: int) -> None:
        self.name = name
        self.memory_path = get_directory_path(name)
        self.disk_path = f"{self.memory_path}/disk"
        self.spill_path = os.readlink(self.disk_path)
        self._descriptor = descriptor

    @classmethod
    def open(cls, name: str, initialize: Callable[[str], None] = lambda _: None) -> StoreDirectory | None:
        """Open the directory `name`, or return None if this user has none. `initialize(path)` runs under the lock."""
        path = get_directory_path(name)
        with ExitStack() as cleanup:
            try:
                descriptor = os.open(path, _OPEN_FLAGS)
            except OSError:
                return None
            cleanup.callback(os.close, descriptor)
            if _is_owner_only(os.stat(descriptor)):
                fcntl.flock(descriptor, fcntl.LOCK_SH)
                if os.stat(descriptor).st_nlink:  # zero if it was removed while `flock` blocked
                    initialize(path)
                    with suppress(FileNotFoundError):
                        if os.path.isdir((directory := cls(name, descriptor)).disk_path):
                            cleanup.pop_all()
                            return directory
        return None

    @classmethod
    def create(cls, name: str, spill_path: str = "") -> StoreDirectory:
        """Open the directory `name`, creating it if necessary. A new one links to `spill_path` if that exists."""
        path = get_directory_path(name)
        try:
            for _ in range(MAX_CREATE_ATTEMPTS):
                os.makedirs(path, mode=0o700, exist_ok=True)
                if directory := cls.open(name, lambda _: _link_spill_directory(f"{path}/disk", spill_path)):
                    return directory
        except OSError as error:
            raise StorageError(f"cannot create the directory {path}: {error}") from None
        raise StorageError(f"cannot use the directory {path}: other users have access to it")

    def recreate(self) -> StoreDirectory:
        """Return an open replacement for this directory after it was deleted, as by systemd's RemoveIPC."""
        replacement = self.create(self.name, self.spill_path)
        if replacement.spill_path != self.spill_path:
            rmtree(self.spill_path, ignore_errors=True)
        return replacement

    def record_heartbeat(self) -> None:
        os.utime(self._descriptor)

    def close(self, *, remove_if_unused: bool) -> None:
        """Release the lock. With `remove_if_unused`, remove the directory unless another user holds it open."""
        if remove_if_unused and not os.stat(self._descriptor).st_nlink:
            with suppress(StorageError):  # the spill directory still exists, and a replacement may be using it
                self.recreate().close(remove_if_unused=True)
        elif remove_if_unused and _try_exclusive_lock(self._descriptor):
            remove_directory(self.name)
        os.close(self._descriptor)


def get_directory_path(name: str) -> str:
    return f"{system.get_shared_memory_directory()}/scaler-{os.getuid()}-{name}"


def write_retention_seconds(name: str, retention_seconds: float) -> None:
    """Keep the persistent directory `name` for `retention_seconds` after its scheduler or its server exits."""
    with suppress(OSError):  # the default applies
        write_file(f"{get_directory_path(name)}/{RETENTION_FILE}", 0, [str(retention_seconds).encode()])


def read_retention_seconds(name: str) -> float:
    """Return the retention period of the directory `name`: at least RECONNECT_SECONDS if persistent, else zero."""
    if not name.startswith(PERSISTENT_PREFIX):
        return 0
    with suppress(OSError, ValueError):
        return max(RECONNECT_SECONDS, float(Path(get_directory_path(name), RETENTION_FILE).read_text()))
    return RECONNECT_SECONDS


def remove_directory(name: str) -> None:
    """Remove the store directory `name` and its spill directory, even if they are in use."""
    path = get_directory_path(name)
    with suppress(OSError):
        rmtree(os.readlink(f"{path}/disk"), ignore_errors=True)
    rmtree(path, ignore_errors=True)


def remove_abandoned_directories() -> None:
    """Remove this user's store directories that no process holds open and whose retention period has expired."""
    parent, prefix = os.path.split(get_directory_path(""))
    for name in [entry.removeprefix(prefix) for entry in os.listdir(parent) if entry.startswith(prefix)]:
        with suppress(OSError):
            descriptor = os.open(get_directory_path(name), _OPEN_FLAGS)
            try:
                status = os.stat(descriptor)
                if _is_owner_only(status) and not _is_retained(name, status) and _try_exclusive_lock(descriptor):
                    kill_by_variable(GROUP_DIRECTORY_VARIABLE, name)
                    remove_directory(name)
            finally:
                os.close(descriptor)
    with suppress(OSError):
        _remove_stale_spill_directories()


def _is_retained(name: str, status: os.stat_result) -> bool:
    retention_seconds = read_retention_seconds(name)
    return retention_seconds > 0 and time.time() - status.st_mtime < retention_seconds + HEARTBEAT_INTERVAL_SECONDS


def _remove_stale_spill_directories() -> None:
    """Remove this host's spill directories from earlier boots. A reboot clears shared memory but not the disk."""
    parent, host_prefix, boot_prefix = (
        system.get_spill_directory(),
        _get_spill_prefix(""),
        _get_spill_prefix(system.get_boot_id()),
    )
    for entry in os.listdir(parent):
        path = f"{parent}/{entry}"
        if entry.startswith(host_prefix) and not entry.startswith(boot_prefix) and _is_owner_only(os.lstat(path)):
            rmtree(path, ignore_errors=True)


def _get_spill_prefix(boot_id: str) -> str:
    """Return the name prefix of spill directories for `boot_id`. It has the host name, as hosts may share $TMPDIR."""
    return f"scaler-{os.getuid()}-{os.uname().nodename}@{boot_id}"


def _link_spill_directory(link_path: str, spill_path: str) -> None:
    """Unless `link_path` leads to a directory, link it to `spill_path`, or to a new directory if that is missing."""
    if os.path.isdir(link_path):
        return
    is_reused = os.path.isdir(spill_path) and _is_owner_only(os.lstat(spill_path))
    if not is_reused:
        spill_path = mkdtemp("", _get_spill_prefix(system.get_boot_id()) + "-", system.get_spill_directory())
    try:
        if os.path.islink(link_path) and not os.path.isdir(link_path):
            os.unlink(link_path)
        os.symlink(spill_path, link_path)
    except FileExistsError, FileNotFoundError:  # another process created or removed the store directory
        if not is_reused:
            os.rmdir(spill_path)


def _is_owner_only(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & 0o077


def _try_exclusive_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True

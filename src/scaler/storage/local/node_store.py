"""The node store: the objects in one store directory, shared by every process that opens it.

Objects are written to shared memory up to a limit, and spill to disk beyond it.
"""

import errno
import fcntl
import hashlib
import os
import struct
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from urllib.parse import quote, unquote

from scaler import system
from scaler.errors import StorageError
from scaler.storage.interface import Bytes
from scaler.storage.local import files
from scaler.storage.local.directory import RETENTION_FILE, StoreDirectory
from scaler.storage.local.files import ObjectBuffer, round_up_to_pages

INCOMPLETE_FILE_TIMEOUT_SECONDS = 120  # an incomplete file that is unmodified for this long has no live writer

# The first character of a file name gives its type. A key too long for a file name is hashed, and saved in a key file.
_OBJECT_PREFIX, _HASHED_OBJECT_PREFIX, _KEY_FILE_PREFIX = "o", "h", "k"
_MAX_NAME_LENGTH = 240
_USAGE_FILE = "usage"
_USAGE_FORMAT = struct.Struct("qqq")


@dataclass(slots=True)
class SpaceUsage:
    memory_bytes: int
    memory_limit_bytes: int
    disk_bytes: int


class NodeStore:
    """Stores objects in `directory` and never evicts them. Thread-safe.

    `memory_limit_bytes` applies to every user of the directory; its default depends on the container's memory.
    If the directory is deleted, `reopen_directory(directory)` supplies its replacement.
    """

    def __init__(
        self,
        directory: StoreDirectory,
        memory_limit_bytes: int | None = None,
        reopen_directory: Callable[[StoreDirectory], StoreDirectory] = StoreDirectory.recreate,
    ) -> None:
        self.directory = directory
        self._memory_limit_bytes = memory_limit_bytes
        self._reopen_directory = reopen_directory
        self._lock = threading.RLock()  # reentrant, because a signal handler may close the client
        self._open_usage_file()

    def __contains__(self, key: str) -> bool:
        return any(map(os.path.exists, self._get_paths(key)))

    def write(self, key: str, size: int, chunks: Iterable[Bytes]) -> str:
        """Store `chunks`, of `size` bytes in total, under `key`, and return the path. A list needs a new `key`."""
        memory_path, disk_path = self._get_paths(key)
        try:
            if key_path := self._get_key_file_path(memory_path):
                files.write_file(key_path, 0, [key.encode()])
            if self._try_write_to_memory(memory_path, size, chunks):
                return memory_path
            self.restore_directory()
            self._evict_from_disk(size)
            files.write_file(disk_path, size, chunks)
            with self.lock_usage() as usage:
                usage.disk_bytes += round_up_to_pages(size)
            self._remove_file(memory_path)
        except OSError as error:
            if isinstance(error, ConnectionError | TimeoutError):
                raise  # raised by the `chunks` iterator
            location = f"{os.path.dirname(self.directory.spill_path)} on {os.uname().nodename}"
            hint = ": free some, or set $TMPDIR there to a larger disk" if error.errno == errno.ENOSPC else ""
            raise StorageError(
                f"cannot write {size} bytes to shared memory or to {location}: {error.strerror}{hint}"
            ) from None
        return disk_path

    def read(self, key: str) -> ObjectBuffer:
        """Return a private, writable buffer with the object `key`, or raise `KeyError`."""
        for path in self._get_paths(key):
            try:
                return self._read_file(path)
            except FileNotFoundError:
                continue
            except OSError as error:
                raise StorageError(f"cannot read {path}: {error.strerror}") from None
        raise KeyError(key)

    def delete(self, key: str) -> None:
        for path in (paths := self._get_paths(key)):
            self._remove_file(path)
        if key_path := self._get_key_file_path(paths[0]):
            files.remove_file(key_path)

    def list_keys(self) -> set[str]:
        self.restore_directory()
        keys = set()
        for name in (*os.listdir(self.directory.memory_path), *os.listdir(self.directory.disk_path)):
            if name.startswith(_OBJECT_PREFIX) and files.STRIPE_SEPARATOR not in name:
                keys.add(unquote(name[1:]))
            elif key_path := self._get_key_file_path(name):
                with suppress(FileNotFoundError):
                    keys.add(Path(key_path).read_bytes().decode())
        return keys

    def reconcile_usage(self) -> None:
        """Remove the incomplete files of killed writers, and recompute the usage from the remaining files."""
        self.restore_directory()
        memory_bytes, disk_bytes = map(_clean_and_measure, (self.directory.memory_path, self.directory.disk_path))
        with self.lock_usage() as usage:
            usage.memory_bytes, usage.disk_bytes = memory_bytes, disk_bytes

    @contextmanager
    def lock_usage(self) -> Iterator[SpaceUsage]:
        """Yield the usage under an inter-process lock, and save the changes that the block makes to it."""
        if self._is_usage_file_deleted():
            self.restore_directory()
        with self._lock:
            self.check_open()
            file = self._usage_file
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
                if data := os.pread(file.fileno(), _USAGE_FORMAT.size, 0):
                    usage = SpaceUsage(*_USAGE_FORMAT.unpack(data))
                else:
                    usage = SpaceUsage(0, _compute_default_limit(self.directory.memory_path), 0)
                yield usage
                self.check_open()
                data = _USAGE_FORMAT.pack(
                    max(0, usage.memory_bytes), usage.memory_limit_bytes, max(0, usage.disk_bytes)
                )
                os.pwrite(file.fileno(), data, 0)
            finally:
                if not file.closed:
                    fcntl.flock(file, fcntl.LOCK_UN)

    def restore_directory(self) -> None:
        """Reopen the store directory if it, or its spill directory, was deleted."""
        if not self._is_usage_file_deleted() and os.path.isdir(self.directory.disk_path):
            return
        unused_directory = self._reopen_directory(self.directory)
        with self._lock:
            is_closed = self._usage_file.closed
            if not is_closed:
                self.directory, unused_directory = unused_directory, self.directory
                with self._usage_file:
                    self._open_usage_file()
        unused_directory.close(remove_if_unused=is_closed)
        self.check_open()

    def check_open(self) -> None:
        if self._usage_file.closed:
            raise StorageError(f"the node store at {self.directory.memory_path} is closed")

    def close(self, *, remove_if_unused: bool = False) -> None:
        """Close the store. With `remove_if_unused`, remove its directory unless another user holds it open."""
        with self._lock:
            if self._usage_file.closed:
                return
            self._usage_file.close()
        self.directory.close(remove_if_unused=remove_if_unused)

    def _open_usage_file(self) -> None:
        try:
            path = f"{self.directory.memory_path}/{_USAGE_FILE}"
            self._usage_file: FileIO = FileIO(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+")
            with self.lock_usage() as usage:
                if self._memory_limit_bytes is not None:
                    usage.memory_limit_bytes = max(1, self._memory_limit_bytes)
        except OSError as error:
            raise StorageError(f"cannot store objects in {self.directory.memory_path}: {error.strerror}") from None

    def _is_usage_file_deleted(self) -> bool:
        with self._lock:
            self.check_open()
            return not os.fstat(self._usage_file.fileno()).st_nlink

    def _read_file(self, path: str) -> ObjectBuffer:
        return files.read_file(path)

    def _evict_from_memory(self, size: int) -> bool:
        """Hook: free shared memory for an object of `size` bytes. Return whether to retry the reservation."""
        return False

    def _evict_from_disk(self, size: int) -> None:
        """Hook: free disk space for an object of `size` bytes."""

    def _try_write_to_memory(self, path: str, size: int, chunks: Iterable[Bytes]) -> bool:
        """Write `chunks` to `path`. Return False if `size` bytes exceed the limit or the free shared memory."""
        if not (self._reserve_memory(size) or (self._evict_from_memory(size) and self._reserve_memory(size))):
            return False
        try:
            files.write_striped_file(path, size, chunks)
        except BaseException as error:
            with self.lock_usage() as usage:
                usage.memory_bytes -= round_up_to_pages(size)
            if isinstance(error, OSError) and error.errno == errno.ENOSPC:
                return False
            raise
        return True

    def _reserve_memory(self, size: int) -> bool:
        with self.lock_usage() as usage:
            if is_within_limit := usage.memory_bytes + round_up_to_pages(size) <= usage.memory_limit_bytes:
                usage.memory_bytes += round_up_to_pages(size)
        return is_within_limit

    def _remove_file(self, path: str) -> int:
        """Remove the object at `path`, update the usage, and return the number of bytes freed."""
        if freed_bytes := files.remove_file(path):
            with self.lock_usage() as usage:
                if self._is_on_disk(path):
                    usage.disk_bytes -= freed_bytes
                else:
                    usage.memory_bytes -= freed_bytes
        return freed_bytes

    def _is_on_disk(self, path: str) -> bool:
        return path.startswith(f"{self.directory.disk_path}/")

    def _get_paths(self, key: str) -> tuple[str, str]:
        """Return the paths of the object `key` in shared memory and on disk."""
        name = _OBJECT_PREFIX + quote(key, safe="")
        if len(name) > _MAX_NAME_LENGTH:
            name = _HASHED_OBJECT_PREFIX + hashlib.sha256(key.encode()).hexdigest()
        return f"{self.directory.memory_path}/{name}", f"{self.directory.disk_path}/{name}"

    def _get_key_file_path(self, object_path: str) -> str | None:
        """Return the path of the key file of `object_path`, or None if its name is not hashed."""
        name = object_path.rpartition("/")[2]
        is_hashed = name.startswith(_HASHED_OBJECT_PREFIX)
        return f"{self.directory.disk_path}/{_KEY_FILE_PREFIX}{name}" if is_hashed else None


def _clean_and_measure(directory_path: str) -> int:
    """Remove the expired incomplete files in `directory_path`, and return the bytes that its objects occupy."""
    used_bytes = 0
    for entry, status in files.scan_files(directory_path):
        if time.time() - status.st_mtime > INCOMPLETE_FILE_TIMEOUT_SECONDS and files.is_incomplete(entry):
            files.remove_file(entry.path)
        elif entry.name not in (_USAGE_FILE, RETENTION_FILE):
            used_bytes += round_up_to_pages(status.st_size)
    return used_bytes


def _compute_default_limit(memory_path: str) -> int:
    """Return a quarter of the container's memory, or half of the file system at `memory_path` if that is less."""
    file_system = os.statvfs(memory_path)
    return min(system.get_memory_limit_bytes() // 4, (file_system.f_blocks * file_system.f_frsize or 2**62) // 2)

"""The node cache: a node store that evicts least recently used replicas.

Eviction state is kept in file metadata, so that all processes share it. A read-only file is a replica, which can be
downloaded again; a writable one is the only copy. The modification time is the time of the last read, or a time in the
future while the replica is pinned for its first reader.
"""

import fcntl
import math
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress

from scaler.errors import StorageError
from scaler.storage.interface import Bytes
from scaler.storage.local import files
from scaler.storage.local.directory import StoreDirectory
from scaler.storage.local.node_store import NodeStore

PIN_SECONDS = 300.0  # how long a prefetched replica stays pinned in memory if no task reads it
RECONCILE_INTERVAL_SECONDS = 15.0
HEADROOM_DIVISOR = 8  # an extra eighth of the limit is evicted, so that directory scans are infrequent
SCAN_BACKOFF_FACTOR = 10  # scans that free too little take at most a tenth of a writer's time

_REPLICA_MODE = 0o400


class NodeCache(NodeStore):
    def __init__(self, directory: StoreDirectory, memory_limit_bytes: int | None = None) -> None:
        super().__init__(directory, memory_limit_bytes)
        self._next_reconcile_time = self._next_scan_time = 0.0

    def write_replica(self, key: str, size: int, chunks: Iterable[Bytes]) -> None:
        """Store `chunks`, of `size` bytes in total, as a replica of `key` that is pinned until its first read."""
        path = self.write(key, size, chunks)
        with suppress(FileNotFoundError):
            os.utime(path, (pin_deadline := time.time() + PIN_SECONDS, pin_deadline))
            os.chmod(path, _REPLICA_MODE)

    def mark_as_replica(self, key: str) -> None:
        """Make the object `key` evictable."""
        for path in self._get_paths(key):
            with suppress(FileNotFoundError):
                os.chmod(path, _REPLICA_MODE)
                return

    @contextmanager
    def lock_keys(self, keys: Iterable[str]) -> Iterator[None]:
        """Hold an inter-process lock on each of `keys`, so that the machine downloads each object once."""
        self.restore_directory()
        with ExitStack() as locks:
            for key in sorted(keys):  # a global order prevents deadlock
                try:
                    locks.enter_context(_lock_file(f"{self._get_paths(key)[0]}.lock"))
                except OSError as error:
                    raise StorageError(f"cannot lock {key} in the node cache: {error}") from None
            yield

    def _read_file(self, path: str) -> files.ObjectBuffer:
        buffer = files.read_file(path)
        with suppress(FileNotFoundError):
            os.utime(path)
        # Workers cache a PrivateMapping but not a view. Cached, it would keep an evicted file's disk space allocated.
        return files.get_view(buffer) if self._is_on_disk(path) else buffer

    def _evict_from_memory(self, size: int) -> bool:
        self._reconcile_usage_if_due()
        with self.lock_usage() as usage:
            excess_bytes = usage.memory_bytes + files.round_up_to_pages(size) - usage.memory_limit_bytes
        if size > usage.memory_limit_bytes or (start_time := time.monotonic()) < self._next_scan_time:
            return False
        target_bytes = excess_bytes + usage.memory_limit_bytes // HEADROOM_DIVISOR
        if self._evict_replicas(self.directory.memory_path, target_bytes, time.time()) < excess_bytes:
            self._next_scan_time = start_time + (time.monotonic() - start_time) * SCAN_BACKOFF_FACTOR
        return True

    def _evict_from_disk(self, size: int) -> None:
        """Evict replicas so that, with `size` more bytes, the cache uses at most half of the disk available to it."""
        self._reconcile_usage_if_due()
        file_system = os.statvfs(self.directory.disk_path)
        with self.lock_usage() as usage:
            limit_bytes = (usage.disk_bytes + file_system.f_bavail * file_system.f_frsize) // 2
        if (excess_bytes := usage.disk_bytes + size - limit_bytes) > 0:
            self._evict_replicas(self.directory.disk_path, excess_bytes + limit_bytes // HEADROOM_DIVISOR, math.inf)

    def _reconcile_usage_if_due(self) -> None:
        if time.monotonic() > self._next_reconcile_time:
            self._next_reconcile_time = time.monotonic() + RECONCILE_INTERVAL_SECONDS
            self.reconcile_usage()

    def _evict_replicas(self, directory_path: str, target_bytes: int, max_modification_time: float) -> int:
        """Evict replicas from `directory_path`, oldest first, until `target_bytes` are freed. Return the bytes freed.

        Replicas with a modification time after `max_modification_time` are skipped.
        """
        replicas = [
            (status.st_mtime_ns, entry.path)
            for entry, status in files.scan_files(directory_path)
            if status.st_mode & 0o777 == _REPLICA_MODE and status.st_mtime <= max_modification_time
        ]
        freed_bytes = 0
        for _, path in sorted(replicas):
            if freed_bytes >= target_bytes:
                break
            freed_bytes += self._remove_file(path)
        return freed_bytes


@contextmanager
def _lock_file(path: str) -> Iterator[None]:
    """Hold an exclusive lock on a file that is created at `path` and removed afterwards."""
    while True:
        with open(path, "wb", buffering=0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if os.fstat(file.fileno()).st_nlink:  # zero if the previous holder removed it while `flock` blocked
                    try:
                        yield
                    finally:
                        files.remove_file(path)
                    return
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # closing does not unlock if the process has forked

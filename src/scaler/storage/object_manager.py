"""The object manager: how a client, an agent or a worker process writes, reads and transfers large objects.

Every read and write goes through the machine's node store. An object that is not there is downloaded from a list of
sources, tried in order. On the built-in store's machine the node store is the store itself, and the list is empty.
"""

import threading
import time
from collections import ChainMap
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import closing, suppress
from typing import Self

from msgspec.structs import replace

from scaler.errors import ConfigurationError, MissingObjects, StorageError
from scaler.protocol.values import StoreAccess, Stored
from scaler.storage.interface import Bytes
from scaler.storage.keys import create_object_key, get_lease_key
from scaler.storage.local.directory import StoreDirectory, remove_abandoned_directories
from scaler.storage.local.files import ObjectBuffer, get_view
from scaler.storage.local.node_cache import NodeCache
from scaler.storage.local.node_store import NodeStore
from scaler.storage.sources import create_store_source
from scaler.storage.sources.interface import ObjectSource, StoreSource
from scaler.storage.transfer_pool import TransferPool, combine_futures, create_running_future, split_into_requests
from scaler.transport.address import Address

MAX_READ_ATTEMPTS = 5  # on a disk that is too small, other downloads can evict an object before it is read
LATENCY_SAMPLE_COUNT = 2  # load only lengthens a round trip, so the minimum is used

type DownloadErrors = dict[str, MissingObjects]  # by key


class ObjectManager:
    """Thread-safe, and holds no lock during a transfer. With `sources`, `node_store` must be a `NodeCache`."""

    def __init__(
        self, cluster_id: str, access: StoreAccess, node_store: NodeStore, sources: Sequence[ObjectSource] = ()
    ) -> None:
        self.access = access  # what `attach` needs to open the same node store in another process
        self._cluster_id = cluster_id
        self._node_store = node_store
        self._sources = sources
        self._upload_targets = [source for source in sources if isinstance(source, StoreSource)]
        self._pool = TransferPool()
        self._lock = threading.RLock()  # guards the next two; reentrant, because a signal handler may read a result
        self._downloads: dict[str, Future[DownloadErrors]] = {}  # queued or running, by key
        self._deleted_during_download: set[str] = set()

    @classmethod
    def connect(
        cls,
        cluster_id: str,
        access: StoreAccess,
        scheduler_address: Address,
        token: str,
        *,
        cache_bytes: int | None = None,
        reconnect_seconds: float | None = None,
    ) -> Self:
        """Return a manager for the store in `access`, without network I/O.

        If the store's directory is not on this machine, use a node cache with `cache_bytes` of shared memory, and
        retry requests to a built-in store for `reconnect_seconds`.
        """
        if access.directory_name and (directory := StoreDirectory.open(access.directory_name)):
            return cls(cluster_id, access, _create_node_store(directory, access, scheduler_address, token))
        source = create_store_source(access, scheduler_address, token, reconnect_seconds)
        cache = NodeCache(StoreDirectory.create(f"cache-{cluster_id}"), cache_bytes)
        return cls(cluster_id, replace(access, directory_name=""), cache, [source])

    @classmethod
    def attach(cls, cluster_id: str, access: StoreAccess, scheduler_address: Address, token: str) -> Self:
        """Return a manager for the same node store as the manager, in another process, whose `access` is given."""
        if not access.directory_name:
            return cls.connect(cluster_id, access, scheduler_address, token)
        directory = _open_store_directory(access, scheduler_address, token)
        return cls(cluster_id, access, _create_node_store(directory, access, scheduler_address, token))

    def verify_store(self) -> None:
        """Raise `StorageError` or `ConfigurationError` unless the store's URL leads to the scheduler's store."""
        hint = "--storage must be a URL that refers to the same directory or server on every machine"
        for target in self._upload_targets:
            remove_abandoned_directories()
            if not self.access.url:  # the scheduler's own port cannot lead to a different store
                self._has_lease(target)
                continue
            try:
                target.connect()
                has_lease = self._has_lease(target)
            except StorageError as error:
                raise StorageError(f"{str(error).rstrip('.')}. The scheduler does reach this store: {hint}") from None
            if not has_lease:
                raise ConfigurationError(f"{target} is not the same store here as it is for the scheduler: {hint}")

    def measure_latency_seconds(self) -> float:
        """Return the round-trip time to the store, or zero if its files are local."""
        samples = []
        for target in self._upload_targets * LATENCY_SAMPLE_COUNT:
            start_time = time.perf_counter()
            self._has_lease(target)
            samples.append(time.perf_counter() - start_time)
        return min(samples, default=0)

    def write(self, session: int, chunks: list[Bytes]) -> Stored:
        """Write `chunks` to the node store as a new object of `session`. It is not uploaded."""
        stored = Stored(create_object_key(self._cluster_id, session), sum(map(len, chunks)))
        self._node_store.write(stored.key, stored.size, chunks)
        return stored

    def read(self, stored: Stored, timeout_seconds: float | None = None) -> ObjectBuffer:
        """Return a private buffer with the object `stored`, downloading it if necessary.

        After `timeout_seconds`, raise `TimeoutError`; the download continues, and a later call waits for the same one.
        Raise `MissingObjects` if no source has the object, and `StorageError` if a source or the cache fails.
        """
        deadline = None if timeout_seconds is None else time.monotonic() + timeout_seconds
        for _ in range(MAX_READ_ATTEMPTS):
            with suppress(KeyError):
                buffer = self._node_store.read(stored.key)
                if (len(buffer) if isinstance(buffer, memoryview) else buffer.size) == stored.size:
                    return buffer
                self.delete_copies([stored.key])
            if not self._sources:
                raise _create_missing_error(stored)
            try:
                errors = self.start_download([stored]).result(deadline and max(0, deadline - time.monotonic()))
            except StorageError:
                if stored.key not in self._node_store:  # otherwise another object in the request caused it
                    raise
            else:
                if stored.key in errors:
                    raise errors[stored.key]
        raise StorageError(f"the node cache has no space for {stored.size} bytes: set $TMPDIR to a larger disk")

    def select_for_download(self, objects: Iterable[Stored]) -> list[Stored]:
        """Return those of `objects` that `read` would download. Without sources, `objects` is not iterated."""
        return [stored for stored in objects if stored.key not in self._node_store] if self._sources else []

    def select_for_upload(self, objects: Iterable[Stored]) -> list[Stored]:
        """Return those of the newly written `objects` that other machines can read only after an upload."""
        return list(objects) if self._upload_targets else []

    def start_download(self, objects: Iterable[Stored]) -> Future[DownloadErrors]:
        """Download `objects` in the background, joining any downloads of them that are in progress.

        The future has the errors of lost or corrupt objects, or raises `StorageError`. Another call retries either.
        """
        absent = {stored.key: stored for stored in self.select_for_download(objects)}
        with self._lock:
            self._deleted_during_download.difference_update(absent)
            futures = list({self._downloads[key] for key in absent if key in self._downloads})
            for batch in split_into_requests(stored for key, stored in absent.items() if key not in self._downloads):
                # Submitted first, so that KeyboardInterrupt cannot leave a registered download that never runs.
                futures.append(future := self._pool.submit(self._run_download, batch, create_running_future()))
                if not future.done():
                    self._downloads.update({stored.key: future for stored in batch})
        return combine_futures(futures, lambda errors: dict(ChainMap(*errors)))

    def start_upload(self, objects: Iterable[Stored]) -> Future[None]:
        """Run `upload(objects)` in the background."""
        batches = split_into_requests(self.select_for_upload(objects))
        futures = [self._pool.submit(self.upload, batch, create_running_future()) for batch in batches]
        return combine_futures(futures, lambda _: None)

    def upload(self, objects: Iterable[Stored]) -> None:
        """Upload `objects` from the node store, after which they can be evicted. Raise `StorageError` on failure."""
        for batch in split_into_requests(self.select_for_upload(objects)):
            self._cache.check_open()
            try:
                values = {stored.key: get_view(self._cache.read(stored.key)) for stored in batch}
            except KeyError as error:
                path = self._cache.directory.memory_path
                raise StorageError(f"the object {error} was removed from {path} before its upload") from None
            for target in self._upload_targets:
                target.upload(values)
            for stored in batch:
                self._cache.mark_as_replica(stored.key)

    def discard(self, objects: Iterable[Stored]) -> None:
        """Delete `objects`, which were written on this machine and never reported to the scheduler."""
        for stored in objects:
            self._node_store.delete(stored.key)

    def delete_copies(self, keys: Iterable[str]) -> None:
        """Delete `keys` from the node cache, now or when their download ends. The store's own files are kept."""
        for key in keys if self._sources else ():
            with self._lock:
                if key in self._downloads:
                    self._deleted_during_download.add(key)
            self._node_store.delete(key)

    def close(self) -> None:
        """Close the sources and the node store. The last user of a node cache removes it."""
        self._node_store.close(remove_if_unused=bool(self._sources))
        for source in self._sources:
            source.close()

    @property
    def _cache(self) -> NodeCache:
        assert isinstance(self._node_store, NodeCache)
        return self._node_store

    def _has_lease(self, target: StoreSource) -> bool:
        return bool(target.store.get_many([get_lease_key(self._cluster_id)]))

    def _run_download(self, batch: list[Stored]) -> DownloadErrors:
        """Download `batch`, except what another process downloads first, and then unregister it."""
        keys = {stored.key for stored in batch}
        try:
            with self._cache.lock_keys(keys):
                return self._download_from_sources({stored.key: stored for stored in self.select_for_download(batch)})
        finally:
            with self._lock:
                for key in keys:
                    self._downloads.pop(key, None)
                deleted_keys = keys & self._deleted_during_download
                self._deleted_during_download -= keys
            self.delete_copies(deleted_keys)

    def _download_from_sources(self, remaining: dict[str, Stored]) -> DownloadErrors:
        """Request the objects in `remaining` from each source in turn, removing each one that arrives."""

        def write_replica(key: str, size: int, chunks: Iterable[Bytes]) -> None:
            if key in remaining and size == remaining[key].size:
                self._cache.write_replica(key, size, chunks)
                del remaining[key]

        errors: DownloadErrors = {}
        source_error = None
        for source in self._sources:
            try:
                errors |= source.download_objects(list(remaining), write_replica) if remaining else {}
            except StorageError as error:
                source_error = error
        if remaining and source_error:  # the source that failed may have the objects, so they are not known to be lost
            raise source_error
        return {key: errors.get(key) or _create_missing_error(stored) for key, stored in remaining.items()}


def _create_node_store(
    directory: StoreDirectory, access: StoreAccess, scheduler_address: Address, token: str
) -> NodeStore:
    """Return a node store for the built-in store's own `directory`, which only the store's server may recreate."""
    return NodeStore(directory, reopen_directory=lambda _: _open_store_directory(access, scheduler_address, token))


def _open_store_directory(access: StoreAccess, scheduler_address: Address, token: str) -> StoreDirectory:
    """Open the directory in `access`.

    If it was deleted, first connect to its server with `scheduler_address` and `token`, which then recreates it.
    """
    if directory := StoreDirectory.open(access.directory_name):
        return directory
    with closing(create_store_source(access, scheduler_address, token)) as source, suppress(StorageError):
        source.connect()
    if directory := StoreDirectory.open(access.directory_name):
        return directory
    raise StorageError(f"the built-in store at {source} has been stopped, and has removed its objects")


def _create_missing_error(stored: Stored) -> MissingObjects:
    return MissingObjects(f"the store has lost an object of {stored.size} bytes ({stored.key})")

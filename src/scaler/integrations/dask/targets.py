"""Decides which process writes to a target of `dask.array.store`.

Workers write to Zarr stores, whose chunks are separate files or objects. The client writes to any other target: it has
the target open, and formats such as netCDF and HDF5 allow one writing process.
"""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dask.utils import SerializableLock
from xxhash import xxh3_128_hexdigest

from scaler.errors import ConfigurationError
from scaler.integrations.arrays import get_memmap_mode, is_numpy_array
from scaler.integrations.dask.xarray_adapter import SERIALIZABLE_LOCK_CLASS

ZARR_METADATA_FILES = {2: ".zarray", 3: "zarr.json"}  # by Zarr format
CLOUD_PROTOCOLS = frozenset({"s3", "gs", "gcs", "abfs", "az"})  # of fsspec
CLOUD_STORE_CLASSES = frozenset({"S3Store", "GCSStore", "AzureStore"})  # of obstore


@dataclass(frozen=True, slots=True)
class FileIdentity:
    """Lets a worker check that `path` is the same file for it as for the client."""

    path: str
    signature: tuple[int, int, int] | None

    @classmethod
    def read(cls, path: str) -> FileIdentity:
        try:
            status = os.stat(path)
        except OSError:
            return cls(path, None)
        return cls(path, (status.st_ino, status.st_size, status.st_mtime_ns))

    def is_visible(self) -> bool:
        return self.signature is not None and FileIdentity.read(self.path) == self


@dataclass(frozen=True, slots=True)
class WorkerAccess:
    """Workers may write to the target. With a `required_file`, only those for which that file is visible may."""

    required_file: FileIdentity | None = None


def get_worker_access(target: Any) -> WorkerAccess | None:
    """Return the condition for workers to write to `target`, or None if only the client may."""
    if not _is_zarr_array(target):
        return None
    storage, store = sys.modules["zarr.storage"], target.store
    if type(store) is storage.LocalStore:
        metadata_path = Path(store.root, target.path, ZARR_METADATA_FILES[target.metadata.zarr_format])
        return WorkerAccess(FileIdentity.read(str(metadata_path)))
    if isinstance(store, storage.FsspecStore) and CLOUD_PROTOCOLS & _get_protocols(store):
        return WorkerAccess()
    if isinstance(store, storage.ObjectStore) and type(store.store).__name__ in CLOUD_STORE_CLASSES:
        return WorkerAccess()
    return None


def check_not_in_memory(target: Any) -> None:
    """Raise `ConfigurationError` if `target` is an array in the memory of the client."""
    if is_numpy_array(target) and get_memmap_mode(target) in (None, "c"):
        description = "a copy-on-write numpy.memmap" if get_memmap_mode(target) else "a NumPy array"
    elif _is_zarr_array(target) and _is_memory_store(target.store):
        description = "an in-memory Zarr store"
    else:
        return
    raise ConfigurationError(
        f"the target is {description} of shape {target.shape}, in the memory of the client, so the cluster cannot "
        "store into it: store into a file, or assign the result of compute()"
    )


def get_cluster_lock_name(lock: Any) -> str | None:
    """Return the name of the cluster lock for a `SerializableLock`, or None for any other `lock`."""
    if isinstance(lock, SerializableLock) or (type(lock).__module__, type(lock).__name__) == SERIALIZABLE_LOCK_CLASS:
        return f"dask-{xxh3_128_hexdigest(repr(lock.token).encode())}"
    return None


def _is_zarr_array(target: object) -> bool:
    return (zarr := sys.modules.get("zarr")) is not None and isinstance(target, zarr.Array)


def _is_memory_store(store: Any) -> bool:
    storage = sys.modules["zarr.storage"]
    return isinstance(store, storage.MemoryStore) or (
        isinstance(store, storage.FsspecStore) and "memory" in _get_protocols(store)
    )


def _get_protocols(store: Any) -> set[str]:
    protocol = store.fs.protocol
    return {protocol} if isinstance(protocol, str) else set(protocol)

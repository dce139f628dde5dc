"""A base class for servers that limit the size of items and of their names: Redis and Memcached.

Each key has one root item. A small value is stored in the root. A large one is first written as chunks under unique
names, and then a manifest that references them is stored in the root. Writes are therefore atomic, even if writers
are concurrent or crash. Chunks are removed only after the root no longer references them.
"""

import builtins
import hashlib
import os
import struct
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import ClassVar, NamedTuple, Self

from scaler.errors import StorageError
from scaler.storage.adapters.names import escape_key, unescape_key
from scaler.storage.adapters.url import DURATION_OPTIONS, StoreUrl
from scaler.storage.batching import split_into_batches
from scaler.storage.interface import BatchStore, Bytes
from scaler.system.memory import allocate_buffer

URL_OPTIONS = ("prefix", *DURATION_OPTIONS)

MANIFEST_MAGIC = b"\0scaler chunks 1"
MANIFEST = struct.Struct(">16s16sQI")  # Followed by the escaped key, since a long key is truncated in its name.
MAX_CHUNK_COUNT = 1 << 20  # Bounds the work that a corrupt manifest can cause.

# Together with the separators and a digest, these keep a name within Memcached's 250 characters.
MAX_PREFIX_LENGTH = 48
MAX_ESCAPED_KEY_LENGTH = 160
DIGEST_SEPARATOR = "+"
CHUNK_MARKER = "#"

# Requests are bounded, so that neither end copies a whole large value or blocks on unread responses.
MAX_BATCH_BYTES = 8 << 20
MAX_BATCH_ITEMS = 1000


class Manifest(NamedTuple):
    write_id: bytes
    value_bytes: int
    chunk_bytes: int

    def pack(self, key: str) -> bytes:
        return MANIFEST.pack(MANIFEST_MAGIC, *self) + escape_key(key).encode()

    @classmethod
    def parse(cls, root: Bytes) -> Self | None:
        """Return the manifest in `root`, or None if `root` is a value or is corrupt."""
        if len(root) < MANIFEST.size or not _has_manifest_magic(root):
            return None
        manifest = cls(*MANIFEST.unpack_from(root)[1:])
        return manifest if 0 < manifest.chunk_bytes >= manifest.value_bytes / MAX_CHUNK_COUNT else None


class Chunk(NamedTuple):
    name: str
    offset: int
    byte_count: int


class ChunkedStore(BatchStore):
    error_types: ClassVar[tuple[type[Exception], ...]]  # every exception that the client library raises
    connection_error_types: ClassVar[tuple[type[Exception], ...]]  # those that mean that the server did not respond
    chunk_bytes: int

    def __init__(self, url: StoreUrl) -> None:
        self._url = url
        prefix = escape_key(url.options.get("prefix", "scaler"))
        if not url.host:
            raise url.create_error("the host is missing")
        if not 0 < len(prefix) <= MAX_PREFIX_LENGTH:
            raise url.create_error(f"the prefix must have 1 to {MAX_PREFIX_LENGTH} characters")
        self._prefix = f"{prefix}:"

    @abstractmethod
    def _read_items(self, names: Sequence[str]) -> Mapping[str, bytes]:
        """Return the item of each of `names` that exists."""

    @abstractmethod
    def _write_chunks(self, chunks: Mapping[str, Bytes]) -> None: ...

    @abstractmethod
    def _write_roots(self, roots: Mapping[str, Bytes], chunk_names: Sequence[str]) -> Iterable[bytes]:
        """Write `roots`, which reference `chunk_names`. Return at least the header of each replaced manifest."""

    @abstractmethod
    def _remove_roots(self, names: Sequence[str]) -> Iterable[bytes]:
        """Remove the roots `names`, and return at least the header of each manifest among them."""

    @abstractmethod
    def _remove_items(self, names: Sequence[str]) -> None: ...

    @abstractmethod
    def _list_names(self, prefix: str) -> Iterable[str]:
        """Return the item names that start with `prefix`. Duplicates are allowed."""

    def put_many(self, values: Mapping[str, Bytes]) -> None:
        roots: dict[str, Bytes] = {}
        chunks: dict[str, dict[str, Bytes]] = {}  # by root name, until the root is written
        for key, value in values.items():
            name = self._encode_key(key)
            view = memoryview(value).cast("B")
            if len(view) <= self.chunk_bytes and DIGEST_SEPARATOR not in name and not _has_manifest_magic(view):
                roots[name] = value if isinstance(value, bytes) else view
            else:
                manifest = Manifest(os.urandom(16), len(view), self.chunk_bytes)
                roots[name] = manifest.pack(key)
                chunks[name] = {
                    chunk.name: view[chunk.offset :][: chunk.byte_count] for chunk in self._iterate_chunks(manifest)
                }
        with self._url.translate_errors(self.error_types):
            try:
                self._write_values(roots, chunks)
            except self.error_types as error:
                if not isinstance(error, self.connection_error_types):  # For example out of memory: free the chunks.
                    self._remove_in_batches(name for value_chunks in chunks.values() for name in value_chunks)
                raise

    def get_many(self, keys: Sequence[str]) -> dict[str, Bytes]:
        keys_by_name = {self._encode_key(key): key for key in keys}
        values_by_key: dict[str, Bytes] = {}
        incomplete_manifests: dict[str, Manifest] = {}
        deadline = None
        with self._url.translate_errors(self.error_types):
            roots = self._read_in_batches(keys_by_name)
            while True:
                manifests = {}
                for name, root in roots.items():
                    if not _has_manifest_magic(root):
                        values_by_key[keys_by_name[name]] = root
                    elif (manifest := Manifest.parse(root)) and manifest != incomplete_manifests.get(name):
                        manifests[name] = manifest
                values = self._read_chunked_values(manifests)
                values_by_key.update((keys_by_name[name], value) for name, value in values.items())
                incomplete_manifests = {name: manifest for name, manifest in manifests.items() if name not in values}
                if not incomplete_manifests:
                    return values_by_key
                # If the root has changed, a concurrent write removed the chunks. Otherwise they are lost.
                deadline = deadline or time.monotonic() + self._url.timeout_seconds
                if time.monotonic() > deadline:
                    raise StorageError(f"a value at {self._url} is overwritten faster than it can be read")
                roots = self._read_in_batches(incomplete_manifests)

    def delete_many(self, keys: Iterable[str]) -> None:
        with self._url.translate_errors(self.error_types):
            for names in _split_batches(map(self._encode_key, keys)):
                self._remove_in_batches(self._collect_chunk_names(self._remove_roots(names)))

    def list(self, prefix: str = "") -> builtins.list[str]:
        with self._url.translate_errors(self.error_types):
            name_prefix = self._prefix + escape_key(prefix, safe_characters="/")[:MAX_ESCAPED_KEY_LENGTH]
            names = {name for name in self._list_names(name_prefix) if CHUNK_MARKER not in name}
            truncated_names = {name for name in names if DIGEST_SEPARATOR in name}
            escaped_keys = [name.removeprefix(self._prefix) for name in names - truncated_names]
            roots = self._read_in_batches(truncated_names)
            escaped_keys += [root[MANIFEST.size :].decode("latin-1") for root in roots.values()]
        return sorted(key for key in map(unescape_key, escaped_keys) if key.startswith(prefix))

    def _encode_key(self, key: str) -> str:
        name = escape_key(key, safe_characters="/")
        if len(name) > MAX_ESCAPED_KEY_LENGTH:
            name = name[:MAX_ESCAPED_KEY_LENGTH] + DIGEST_SEPARATOR + hashlib.sha256(name.encode()).hexdigest()[:32]
        return self._prefix + name

    def _iterate_chunks(self, manifest: Manifest) -> Iterator[Chunk]:
        name_prefix = f"{self._prefix}{CHUNK_MARKER}{manifest.write_id.hex()}"
        for offset in range(0, manifest.value_bytes, manifest.chunk_bytes):
            yield Chunk(f"{name_prefix}.{offset}", offset, min(manifest.chunk_bytes, manifest.value_bytes - offset))

    def _collect_chunk_names(self, roots: Iterable[bytes]) -> set[str]:
        manifests = filter(None, map(Manifest.parse, roots))
        return {chunk.name for manifest in manifests for chunk in self._iterate_chunks(manifest)}

    def _write_values(self, roots: Mapping[str, Bytes], chunks: dict[str, dict[str, Bytes]]) -> None:
        """Write `chunks` and then `roots`. Remove each entry from `chunks` once its root is written."""
        all_chunks = (item for value_chunks in chunks.values() for item in value_chunks.items())
        for batch in _split_batches(all_chunks, lambda item: len(item[1])):
            self._write_chunks(dict(batch))
        for batch in _split_batches(roots.items(), lambda item: len(item[1])):
            chunk_names = [chunk_name for name, _ in batch for chunk_name in chunks.get(name, ())]
            replaced_roots = self._write_roots(dict(batch), chunk_names)
            for name, _ in batch:
                chunks.pop(name, None)
            # A write that the library retried after a lost response replaces its own manifest.
            self._remove_in_batches(self._collect_chunk_names(replaced_roots).difference(chunk_names))

    def _read_chunked_values(self, manifests: Mapping[str, Manifest]) -> dict[str, memoryview]:
        """Return, by root name, the value of each of `manifests` whose chunks all exist."""
        values = {name: allocate_buffer(manifest.value_bytes) for name, manifest in manifests.items()}
        remaining_chunks = (
            (name, chunk)
            for name, manifest in manifests.items()
            for chunk in self._iterate_chunks(manifest)
            if name in values
        )
        for batch in _split_batches(remaining_chunks, lambda item: item[1].byte_count):
            items = self._read_items([chunk.name for _, chunk in batch])
            for name, chunk in batch:
                if name in values and len(items.get(chunk.name, b"")) == chunk.byte_count:
                    values[name][chunk.offset : chunk.offset + chunk.byte_count] = items[chunk.name]
                else:
                    values.pop(name, None)
        return values

    def _read_in_batches(self, names: Iterable[str]) -> dict[str, bytes]:
        return {name: item for batch in _split_batches(names) for name, item in self._read_items(batch).items()}

    def _remove_in_batches(self, names: Iterable[str]) -> None:
        for batch in _split_batches(names):
            self._remove_items(batch)


def _has_manifest_magic(root: Bytes) -> bool:
    """Return whether `root` starts with MANIFEST_MAGIC. A value that does is stored in chunks, never in a root."""
    return root[: len(MANIFEST_MAGIC)] == MANIFEST_MAGIC


def _split_batches[T](items: Iterable[T], get_size: Callable[[T], int] = lambda _: 0) -> Iterator[list[T]]:
    return split_into_batches(items, get_size, MAX_BATCH_BYTES, MAX_BATCH_ITEMS)

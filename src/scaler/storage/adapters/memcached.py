"""The Memcached adapter. By default the server evicts least recently used items when it is full."""

import socket
from collections.abc import Iterable, Mapping, Sequence
from types import SimpleNamespace
from urllib.parse import unquote

from pymemcache import MemcacheError, MemcacheServerError, MemcacheUnexpectedCloseError, PooledClient
from pymemcache.client.retrying import RetryingClient

from scaler.errors import StorageError
from scaler.storage.adapters.chunked import CHUNK_MARKER, URL_OPTIONS, ChunkedStore, Manifest
from scaler.storage.adapters.url import RETRY_DELAY_SECONDS, StoreUrl
from scaler.storage.interface import Bytes, Store

DEFAULT_PORT = 11211
MAX_ITEM_BYTES = 1 << 20
ITEM_OVERHEAD_BYTES = 512  # The item size limit includes the name and the server's header.
MIN_READ_BYTES = 64 << 10


def connect(url_text: str) -> Store:
    url = StoreUrl(url_text, "memcached://HOST[:PORT]", URL_OPTIONS)
    if url.path.strip("/"):
        raise url.create_error("it must have no path; to share a server, add ?prefix=NAME")
    return MemcachedStore(url)


class CrawlerBusyError(Exception):
    """The server is busy with another key listing."""


class LargeReadSocket(socket.socket):
    """Reads at least MIN_READ_BYTES. The library requests 4 KiB, and each read with a timeout is two system calls."""

    def recv(self, byte_count: int, flags: int = 0, /) -> bytes:
        return super().recv(max(byte_count, MIN_READ_BYTES), flags)


class ListingClient(PooledClient):  # type: ignore[misc]
    def list_names(self, prefix: str) -> list[str]:
        """Return the item names that start with `prefix`. The library's `raw_command` truncates long responses."""
        with socket.create_connection(self.server, self.timeout) as connection, connection.makefile("rb") as response:
            # Unlike `all`, `hash` does not miss items that move in the LRU list during the scan.
            connection.sendall(b"lru_crawler metadump hash\r\n")
            names = []
            for line in response:
                if line.startswith(b"key="):
                    name = unquote(line.split()[0].removeprefix(b"key=").decode("latin-1"))
                    if name.startswith(prefix):
                        names.append(name)
                elif line.startswith(b"END"):
                    return names
                elif line.startswith(b"BUSY") or b"try again" in line:
                    raise CrawlerBusyError(CrawlerBusyError.__doc__)
                else:
                    raise MemcacheServerError(f"it does not list its keys ({line.strip()!r})")
        raise MemcacheUnexpectedCloseError


class MemcachedStore(ChunkedStore):
    """Stores a copy of each manifest in a separate item, because Memcached cannot read part of an item.

    A writer reads the copy to find obsolete chunks, without downloading a root that may hold a whole value.
    """

    error_types = (MemcacheError, OSError, CrawlerBusyError)
    connection_error_types = (MemcacheUnexpectedCloseError, OSError)

    def __init__(self, url: StoreUrl) -> None:
        super().__init__(url)
        client = ListingClient(
            (url.host, DEFAULT_PORT if url.port is None else url.port),
            connect_timeout=url.timeout_seconds,
            timeout=url.timeout_seconds,
            no_delay=True,
            socket_module=SimpleNamespace(**vars(socket) | {"socket": LargeReadSocket}),
            default_noreply=False,  # Otherwise a rejected write appears to succeed.
        )
        self._client = RetryingClient(
            client,
            attempts=1 + url.retry_count,
            retry_delay=RETRY_DELAY_SECONDS,
            retry_for=(*self.connection_error_types, CrawlerBusyError),
            do_not_retry_for=(TimeoutError,),  # The timeout has already elapsed.
        )
        with url.translate_errors((*self.error_types, KeyError), "Check the URL, and that Memcached runs there."):
            settings = self._client.stats("settings")
            self.chunk_bytes = min(settings[b"item_size_max"], MAX_ITEM_BYTES) - ITEM_OVERHEAD_BYTES
            self._capacity_bytes: int = settings[b"maxbytes"]

    def put_many(self, values: Mapping[str, Bytes]) -> None:
        # The server would accept too large a batch, by evicting every other item and then part of the batch.
        total_bytes = sum(memoryview(value).nbytes for value in values.values())
        if total_bytes > self._capacity_bytes:
            raise StorageError(
                f"{total_bytes} bytes do not fit in the store at {self._url}, which holds {self._capacity_bytes}: "
                "start memcached with a larger -m"
            )
        super().put_many(values)

    def close(self) -> None:
        self._client.close()

    def _read_items(self, names: Sequence[str]) -> Mapping[str, bytes]:
        items: dict[str, bytes] = self._client.get_many(names)
        return items

    def _write_chunks(self, chunks: Mapping[str, Bytes]) -> None:
        # The library would store the `str()` of any other type.
        if self._client.set_many({name: bytes(chunk) for name, chunk in chunks.items()}):
            raise MemcacheServerError(f"the server did not store all of {len(chunks)} chunks")

    def _write_roots(self, roots: Mapping[str, Bytes], chunk_names: Sequence[str]) -> Iterable[bytes]:
        # Small values skip the lookup. Obsolete chunks are removed with the key, or by its next large value.
        manifest_copies = {name + CHUNK_MARKER: root for name, root in roots.items() if Manifest.parse(root)}
        replaced_manifests = self._read_items(list(manifest_copies)) if manifest_copies else {}
        self._write_chunks({**roots, **manifest_copies})
        return replaced_manifests.values()

    def _remove_roots(self, names: Sequence[str]) -> Iterable[bytes]:
        manifest_copies = self._read_items([name + CHUNK_MARKER for name in names])
        self._remove_items([*names, *manifest_copies])
        return manifest_copies.values()

    def _remove_items(self, names: Sequence[str]) -> None:
        self._client.delete_many(names)

    def _list_names(self, prefix: str) -> Iterable[str]:
        names: list[str] = self._client.list_names(prefix)
        return names

"""The adapter for Redis and Valkey, with or without TLS."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import redis
from redis.backoff import ConstantBackoff
from redis.retry import Retry

from scaler.errors import ConfigurationError
from scaler.storage.adapters.chunked import MANIFEST, MAX_BATCH_ITEMS, URL_OPTIONS, ChunkedStore
from scaler.storage.adapters.url import RETRY_DELAY_SECONDS, StoreUrl
from scaler.storage.interface import Bytes, Store

DEFAULT_PORT = 6379
TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")

# Chunks have a TTL until their root is written, so that a killed writer does not leak them.
UNCOMMITTED_CHUNK_TTL_SECONDS = 6 * 3600


def connect(url_text: str) -> Store:
    options = URL_OPTIONS + (TLS_OPTIONS if url_text.startswith("rediss") else ())
    return RedisStore(
        StoreUrl(url_text, "redis://[[USER]:PASSWORD@]HOST[:PORT][/DATABASE]", options, takes_password=True)
    )


class RedisStore(ChunkedStore):
    error_types = (redis.RedisError, OSError)
    connection_error_types = (redis.ConnectionError, redis.TimeoutError, OSError)

    # Far below the limit of 512 MB, because the single-threaded server blocks while it copies an item.
    # Slightly below a power of two, because its allocator rounds up the size of an item plus its header.
    chunk_bytes = (2 << 20) - 1024

    def __init__(self, url: StoreUrl) -> None:
        super().__init__(url)
        database = url.path.strip("/") or "0"
        if not re.fullmatch(r"[0-9]{1,9}", database):
            raise url.create_error("the database must be a number")
        tls_files: dict[str, Any] = {name: url.options[name] for name in TLS_OPTIONS if name in url.options}
        self._client = redis.Redis(
            host=url.host,
            port=DEFAULT_PORT if url.port is None else url.port,
            db=int(database),
            username=url.username or None,
            password=url.password or None,
            ssl=url.scheme == "rediss",
            socket_timeout=url.timeout_seconds,
            socket_connect_timeout=url.timeout_seconds,
            socket_keepalive=True,
            max_connections=1 << 16,  # An exhausted pool raises instead of blocking, and each thread needs one.
            retry=Retry(
                ConstantBackoff(RETRY_DELAY_SECONDS),
                url.retry_count,
                supported_errors=(redis.ConnectionError,),  # after a TimeoutError, the timeout has already elapsed
                is_retryable=lambda error: not isinstance(error, redis.AuthenticationError),
            ),
            **tls_files,
        )
        with url.translate_errors(self.error_types, "Check the URL, and that Redis runs there."):
            try:
                self._client.exists(self._prefix)
            except redis.AuthenticationError, redis.exceptions.NoPermissionError:
                raise ConfigurationError(
                    f"Redis at {url} denies access: give a user and password that may use the keys {self._prefix}*, "
                    f"as in {url.scheme}://USER:PASSWORD@HOST or {url.scheme}://:PASSWORD@HOST"
                ) from None

    def close(self) -> None:
        self._client.close()

    def _read_items(self, names: Sequence[str]) -> Mapping[str, bytes]:
        items = self._client.mget(names)
        return {name: item for name, item in zip(names, items, strict=True) if isinstance(item, bytes)}

    def _write_chunks(self, chunks: Mapping[str, Bytes]) -> None:
        pipeline = self._client.pipeline(transaction=False)
        for name, chunk in chunks.items():
            pipeline.set(name, chunk, ex=UNCOMMITTED_CHUNK_TTL_SECONDS)
        pipeline.execute()

    def _write_roots(self, roots: Mapping[str, Bytes], chunk_names: Sequence[str]) -> Iterable[bytes]:
        # In a transaction, each concurrent writer reads exactly the root that it replaces.
        pipeline = self._create_manifest_pipeline(roots, transaction=True)
        pipeline.mset({name: memoryview(root) for name, root in roots.items()})  # The library copies other types.
        for name in chunk_names:
            pipeline.persist(name)
        return pipeline.execute()[: len(roots)]

    def _remove_roots(self, names: Sequence[str]) -> Iterable[bytes]:
        # A full server rejects every transaction, even one that would free memory.
        pipeline = self._create_manifest_pipeline(names, transaction=False)
        pipeline.unlink(*names)
        return pipeline.execute()[: len(names)]

    def _remove_items(self, names: Sequence[str]) -> None:
        self._client.unlink(*names)

    def _list_names(self, prefix: str) -> Iterable[str]:
        # An escaped prefix contains no glob characters.
        return (name.decode("latin-1") for name in self._client.scan_iter(f"{prefix}*", count=MAX_BATCH_ITEMS))

    def _create_manifest_pipeline(self, names: Iterable[str], *, transaction: bool) -> redis.client.Pipeline:
        """Return a pipeline whose first commands read the manifest header of each root in `names`."""
        pipeline = self._client.pipeline(transaction=transaction)
        for name in names:
            pipeline.getrange(name, 0, MANIFEST.size - 1)
        return pipeline

"""The adapter for S3 and compatible servers, such as MinIO."""

import builtins
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any
from urllib.parse import urlsplit

from obstore.exceptions import BaseError
from obstore.store import S3Store as Bucket

from scaler.errors import StorageError
from scaler.storage.adapters.names import OBJECT_SUFFIX, encode_key_as_path, unescape_key
from scaler.storage.adapters.url import DEFAULT_TIMEOUT_SECONDS, DURATION_OPTIONS, RETRY_DELAY_SECONDS, StoreUrl
from scaler.storage.interface import Bytes, Store

# Limits of S3.
MIN_PART_BYTES = 5 << 20
MAX_PART_COUNT = 10_000
MAX_PATH_BYTES = 1024

MAX_PARALLEL_PARTS = 8  # All must upload within one timeout, so more would raise the minimum bandwidth.
MAX_PARALLEL_REQUESTS = 16
TIMEOUT_SECONDS = 150.0  # The server responds only after an upload, and parallel uploads take this long at 5 Mbit/s.
EMPTY_COMPONENT = "%"  # The library rejects empty path components. Escaping never produces a lone `%`.

ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")
ERROR_TYPES = (BaseError, OSError, ValueError)
CONNECTION_ADVICE = (
    "Check the endpoint and the region, that the bucket exists, and that $AWS_ACCESS_KEY_ID and "
    "$AWS_SECRET_ACCESS_KEY, or the machine's role, may list, read, write and delete under the prefix."
)


def connect(url_text: str) -> Store:
    options = ("endpoint", "region", *DURATION_OPTIONS)
    url = StoreUrl(
        url_text, "s3://[KEY_ID:SECRET@]BUCKET[/PREFIX]", options, takes_password=True, timeout_seconds=TIMEOUT_SECONDS
    )
    if url.port is not None or not re.fullmatch(r"[\w.-]+", url.host, re.ASCII):
        raise url.create_error("it must start with a bucket name; specify a server with ?endpoint=http://HOST:PORT")
    if url.password and not (url.username.isascii() and url.username.isprintable() and url.username):
        raise url.create_error("the access key id is missing or malformed")
    if {".", "..", ""} & set((url.path.strip("/") or "any").split("/")) or not url.path.isprintable():
        raise url.create_error("no component of the prefix may be empty, . or ..")
    # The library panics on a malformed endpoint or region.
    endpoints = [url.options.get("endpoint"), *map(os.environ.get, ENDPOINT_VARIABLES)]
    if not _is_valid_endpoint(next((endpoint for endpoint in endpoints if endpoint is not None), "https://default")):
        raise url.create_error(
            "the endpoint must have the form http://HOST:PORT or https://HOST, here or in $AWS_ENDPOINT_URL"
        )
    if not re.fullmatch(r"[\w-]+", url.options.get("region", "any"), re.ASCII):
        raise url.create_error("the region must be a name such as eu-west-1")
    with url.translate_errors(ERROR_TYPES, CONNECTION_ADVICE):
        return S3Store(url)


class S3Store(Store):
    """Writes a large value as one multipart upload, which S3 makes visible atomically."""

    def __init__(self, url: StoreUrl) -> None:
        self._url = url
        self._prefix = url.path.strip("/")
        settings: dict[str, Any] = {name: url.options[name] for name in ("endpoint", "region") if name in url.options}
        if "endpoint" in settings:
            settings["aws_endpoint_url_s3"] = settings["endpoint"]  # Overrides $AWS_ENDPOINT_URL_S3.
        if url.password:
            settings.update(access_key_id=url.username, secret_access_key=url.password)
        timeout = timedelta(seconds=url.timeout_seconds)
        connect_timeout = min(timeout, timedelta(seconds=DEFAULT_TIMEOUT_SECONDS))
        delay = timedelta(seconds=RETRY_DELAY_SECONDS)
        self._bucket = Bucket(
            url.host,
            prefix=self._prefix or None,
            # Plain HTTP is used only if the endpoint specifies it. Downloads time out only if stalled.
            client_options={
                "allow_http": True,
                "connect_timeout": connect_timeout,
                "read_timeout": timeout,
                "timeout": "1day",
            },
            retry_config={
                "backoff": {"init_backoff": delay, "max_backoff": 4 * delay, "base": 2},
                "max_retries": url.retry_count,
                "retry_timeout": timedelta(seconds=url.retry_seconds),
            },
            **settings,
        )
        # Only a listing distinguishes a missing bucket from a missing key, and without the list permission a missing
        # key is reported as forbidden. No key has this prefix, so the response is empty.
        self._bucket.list(OBJECT_SUFFIX).collect()

    def put(self, key: str, value: Bytes) -> None:
        path = _encode_key(key)
        if not self._is_within_length_limit(path):
            raise StorageError(f"the key {key!r} is too long for S3, which allows {MAX_PATH_BYTES} bytes once escaped")
        view = memoryview(value).cast("B")
        part_bytes = max(MIN_PART_BYTES, -(-len(view) // MAX_PART_COUNT))
        with self._url.translate_errors(ERROR_TYPES):
            self._bucket.put(path, view, chunk_size=part_bytes, max_concurrency=MAX_PARALLEL_PARTS)

    def get(self, key: str) -> Bytes:
        if self._is_within_length_limit(path := _encode_key(key)):
            with self._url.translate_errors(ERROR_TYPES), suppress(FileNotFoundError):
                return memoryview(self._bucket.get(path).bytes())
        raise KeyError(key)

    def delete(self, key: str) -> None:
        self.delete_many([key])

    def list(self, prefix: str = "") -> builtins.list[str]:
        # The library filters by whole path components, so list the deepest directory in `prefix`.
        directory, separator, _ = prefix.rpartition("/")
        with self._url.translate_errors(ERROR_TYPES):
            objects = self._bucket.list(_encode_key(directory, suffix="") if separator else None).collect()
        keys = (_decode_path(entry["path"]) for entry in objects if entry["path"].endswith(OBJECT_SUFFIX))
        return sorted(key for key in keys if key.startswith(prefix))

    def put_many(self, values: Mapping[str, Bytes]) -> None:
        large_keys = {key for key, value in values.items() if memoryview(value).nbytes > MIN_PART_BYTES}
        _map_in_parallel(lambda key: self.put(key, values[key]), [key for key in values if key not in large_keys])
        for key in large_keys:  # A multipart upload is already parallel.
            self.put(key, values[key])

    def get_many(self, keys: Sequence[str]) -> dict[str, Bytes]:
        results = _map_in_parallel(lambda key: Store.get_many(self, [key]), keys)
        return {key: value for result in results for key, value in result.items()}

    def delete_many(self, keys: Iterable[str]) -> None:
        # MinIO returns a malformed response if a request contains a key twice.
        if paths := [path for path in map(_encode_key, set(keys)) if self._is_within_length_limit(path)]:
            with self._url.translate_errors(ERROR_TYPES):
                self._bucket.delete(paths)

    def close(self) -> None:
        """Do nothing: the library closes connections when they are idle, or when the store is garbage collected."""

    def _is_within_length_limit(self, path: str) -> bool:
        return len(f"{self._prefix}/{path}".encode()) <= MAX_PATH_BYTES


def _is_valid_endpoint(text: str) -> bool:
    with suppress(ValueError):
        return bool(re.fullmatch(r"https?://[\w.:\[\]-]+(/[\w./-]*)?", text, re.ASCII)) and urlsplit(text).port != 0
    return False


def _encode_key(key: str, suffix: str = OBJECT_SUFFIX) -> str:
    return "/".join(encode_key_as_path(component) or EMPTY_COMPONENT for component in key.split("/")) + suffix


def _decode_path(path: str) -> str:
    components = path.removesuffix(OBJECT_SUFFIX).split("/")
    return unescape_key("/".join("" if component == EMPTY_COMPONENT else component for component in components))


def _map_in_parallel[T](request: Callable[[str], T], keys: Sequence[str]) -> list[T]:
    """Return `request(key)` for each of `keys`, run in parallel. The first failure cancels those not yet started."""
    if len(keys) <= 1:
        return [request(key) for key in keys]
    with ThreadPoolExecutor(MAX_PARALLEL_REQUESTS, thread_name_prefix="scaler-s3") as executor:
        return list(executor.map(request, keys))

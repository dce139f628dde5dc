"""The format of objects in third-party stores: a header, optional compression, and authenticated encryption.

docs/storage.md specifies it. No payload is decompressed or returned before it is authenticated.
"""

import hmac
import os
import struct
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple, Self, get_args

lazy from cryptography.exceptions import InvalidTag
lazy from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from scaler.errors import ConfigurationError, MissingObjects, StorageError
from scaler.storage.compression import (
    FAST_LINK_BYTES_PER_SECOND,
    BandwidthEstimator,
    Compression,
    compress,
    decompress_into,
)
from scaler.storage.interface import Bytes, Store
from scaler.system.memory import allocate_buffer
from scaler.transport.credentials import derive_secret

MAGIC = b"SCLR"
VERSION = 1
HEADER = struct.Struct(">4sB?2xQQ8x32s")  # 64 bytes, to keep the payload aligned
SALT_BYTES = 32

SEGMENT_BYTES = 1 << 20  # One AES-GCM call accepts less than 2 GiB, so the payload is encrypted in segments.
TAG_BYTES = 16
NONCE_BYTES = 12

PROBE_BLOCK_BYTES = 4096


class Header(NamedTuple):
    is_compressed: bool
    object_bytes: int
    payload_bytes: int  # after compression, before encryption
    salt: bytes  # for deriving the object's encryption key

    def pack(self) -> bytes:
        return HEADER.pack(MAGIC, VERSION, *self)

    @classmethod
    def parse(cls, stored: Bytes) -> Self:
        """Return the header of `stored`. Raise `ValueError` if it is malformed or does not match the length."""
        if len(stored) < HEADER.size or stored[: len(MAGIC)] != MAGIC:
            raise ValueError("it has no Scaler header")
        _, version, *fields = HEADER.unpack_from(stored)
        if version != VERSION:
            raise ValueError(f"its format is version {version}, and this release of Scaler reads version {VERSION}")
        header = cls(*fields)
        if header.pack() != stored[: HEADER.size] or not (
            header.is_compressed or header.object_bytes == header.payload_bytes
        ):
            raise ValueError("its header is malformed")
        if len(stored) != header.stored_bytes:
            raise ValueError(f"it has {len(stored)} bytes instead of {header.stored_bytes}")
        return header

    @property
    def segment_count(self) -> int:
        """The number of segments. An empty payload has one, whose tag authenticates the header."""
        return max(1, -(-self.payload_bytes // SEGMENT_BYTES))

    @property
    def stored_bytes(self) -> int:
        return HEADER.size + self.payload_bytes + self.segment_count * TAG_BYTES

    def build_associated_data(self, key: str) -> bytes:
        """Return the AES-GCM associated data of the object `key`."""
        return self.pack() + key.encode(errors="surrogatepass")


class Envelope:
    """Encodes and decodes the objects of one store, with keys derived from `token`. Thread-safe.

    If `compression` is `auto`, the bandwidth is measured before the first large compressible object, by writing and
    deleting `KEY.probe` in `probe_store`.
    """

    def __init__(self, compression: str, token: str, probe_store: Store | None = None) -> None:
        if compression not in get_args(Compression):
            raise ConfigurationError(
                f"compression must be one of {', '.join(get_args(Compression))}, not {compression!r}"
            )
        self._compression = compression
        self._secret = derive_secret(token, "objects")
        self.probe_store = probe_store
        self._probe_lock = threading.Lock()
        self._bandwidth = BandwidthEstimator()

    def wrap_object(self, key: str, data: Bytes) -> Bytes:
        """Return `data` in the stored format, valid only under `key`."""
        view = memoryview(data).cast("B")
        payload = self._compress_payload(key, view)
        header = Header(payload is not view, len(view), len(payload), os.urandom(SALT_BYTES))
        stored = allocate_buffer(header.stored_bytes)
        cipher, associated_data = _derive_cipher(self._secret, header), header.build_associated_data(key)
        for nonce, plaintext, ciphertext in _iterate_segments(header, payload, stored[HEADER.size :]):
            cipher.encrypt_into(nonce, plaintext, associated_data, ciphertext)
        stored[: HEADER.size] = header.pack()
        return stored

    def unwrap_object(self, key: str, stored: Bytes) -> Bytes:
        """Return the data in `stored`. Raise `MissingObjects` unless it is authentic and was stored under `key`."""
        view = memoryview(stored).cast("B")
        try:
            header = Header.parse(view)
            payload = self._decrypt_payload(key, header, view[HEADER.size :])
            if not header.is_compressed:
                return payload
            data = allocate_buffer(header.object_bytes)
            decompress_into(payload, data)
        except ValueError as error:
            raise MissingObjects(f"the store's copy of {key!r} cannot be used: {error}") from None
        return data

    def record_transfer(self, byte_count: int, seconds: float) -> None:
        """Update the bandwidth estimate with an upload or download of `byte_count` bytes that took `seconds`."""
        self._bandwidth.record_transfer(byte_count, seconds)

    def _decrypt_payload(self, key: str, header: Header, body: memoryview) -> memoryview:
        payload = allocate_buffer(header.payload_bytes)
        cipher, associated_data = _derive_cipher(self._secret, header), header.build_associated_data(key)
        try:
            for nonce, plaintext, ciphertext in _iterate_segments(header, payload, body):
                cipher.decrypt_into(nonce, ciphertext, associated_data, plaintext)
        except InvalidTag:
            raise ValueError("it was altered, belongs to another key, or was encrypted with another token") from None
        return payload

    def _compress_payload(self, key: str, data: memoryview) -> memoryview:
        """Return `data` compressed, or the same view if the object `key` should not be compressed."""
        if self._compression == "zstd":
            return memoryview(compress(data))
        probe = partial(self._probe_bandwidth, self.probe_store, f"{key}.probe") if self.probe_store else None
        if self._compression == "auto" and self._bandwidth.should_compress(data, probe):
            compressed = compress(data)
            if len(compressed) < len(data):
                return memoryview(compressed)
        return data

    def _probe_bandwidth(self, store: Store, key: str, byte_count: int) -> None:
        """Time a write of `byte_count` bytes to `key` in `store`, unless the bandwidth is already known."""
        with self._probe_lock:
            if self._bandwidth.bytes_per_second is not None:
                return
            # A file system may not write zeros, and generating random bytes is slow, so one random block is repeated.
            probe_data = os.urandom(PROBE_BLOCK_BYTES) * (byte_count // PROBE_BLOCK_BYTES)
            seconds = _measure_put_seconds(store, key, probe_data)
            if len(probe_data) < seconds * FAST_LINK_BYTES_PER_SECOND:  # This may be latency alone.
                self._bandwidth.record_transfer(0, _measure_put_seconds(store, key, b""))
            self._bandwidth.record_transfer(len(probe_data), seconds)
            with suppress(StorageError):  # The key shares the object's prefix, so garbage collection finds it.
                store.delete(key)


def _measure_put_seconds(store: Store, key: str, value: bytes) -> float:
    start_time = time.perf_counter()
    store.put(key, value)
    return time.perf_counter() - start_time


def _derive_cipher(secret: bytes, header: Header) -> AESGCM:
    """Derive a cipher from `secret` and the salt in `header`. Per-object keys avoid AES-GCM's usage limits."""
    return AESGCM(hmac.digest(secret, header.salt, "sha256"))


def _iterate_segments(
    header: Header, payload: memoryview, body: memoryview
) -> Iterator[tuple[bytes, memoryview, memoryview]]:
    """Yield the nonce of each segment of `header`, its slice of `payload`, and its slice of the encrypted `body`."""
    ciphertext_bytes = SEGMENT_BYTES + TAG_BYTES
    for index in range(header.segment_count):
        plaintext = payload[index * SEGMENT_BYTES :][:SEGMENT_BYTES]
        yield index.to_bytes(NONCE_BYTES), plaintext, body[index * ciphertext_bytes :][:ciphertext_bytes]

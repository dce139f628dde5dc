"""Streaming values to and from the built-in store. The protocol is the same in both directions.

Values are sent in chunks, so neither end buffers a whole value. Compression is per chunk, and in transit only.
"""

import time
from collections.abc import Iterable, Iterator
from functools import partial
from typing import cast

from scaler.errors import ProtocolError, StorageError
from scaler.protocol.store import CHUNK_BYTES, Chunk, Echo, Finished, Header
from scaler.storage.compression import BandwidthEstimator, compress, decompress
from scaler.storage.interface import Bytes, ValueConsumer
from scaler.transport.connection import Connection


def send_values(
    connection: Connection, values: Iterable[tuple[str, Bytes]], compression: str, bandwidth: BandwidthEstimator
) -> str:
    """Send the key-value pairs `values` on `connection`. Return the receiver's error message, or an empty string.

    With `compression` set to `auto`, `bandwidth` decides which values are compressed.
    """
    sender = _ValueSender(connection, bandwidth)
    for key, value in values:
        sender.send_value(key, memoryview(value).cast("B"), compression)
    return sender.await_acknowledgement(Finished()).error


def receive_values(connection: Connection, consume_value: ValueConsumer) -> str:
    """Call `consume_value` for each value received on `connection`.

    Return the message of the last `StorageError` that it raised, or an empty string. The sender receives the same.
    """
    error_message = ""
    while isinstance(message := connection.receive(), Header):
        chunks = _receive_chunks(connection, message.size)
        try:
            consume_value(message.key, message.size, chunks)
        except StorageError as error:
            error_message = str(error)
        for _ in chunks:  # the sender reads no response until it has sent everything
            pass
    check_finished(message)
    connection.send([Finished(error_message)])
    return error_message


def check_finished(message: object) -> None:
    """Raise `ProtocolError` unless `message` is `Finished`, and `StorageError` if it carries an error."""
    if error_message := _expect_message(Finished, message).error:
        raise StorageError(error_message)


def _expect_message[T](message_type: type[T], message: object) -> T:
    if not isinstance(message, message_type):
        raise ProtocolError(f"expected {message_type.__name__}, received {type(message).__name__}")
    return message


class _ValueSender:
    def __init__(self, connection: Connection, bandwidth: BandwidthEstimator) -> None:
        self._connection = connection
        self._bandwidth = bandwidth
        self._buffered_messages: list[object] = []  # small values share a system call
        self._buffered_bytes = 0
        self._sent_bytes = 0  # since `_start_time`
        self._start_time = time.perf_counter()
        self._offset = 0  # in the current value

    def send_value(self, key: str, value: memoryview, compression: str) -> None:
        self._buffered_messages.append(Header(key, len(value)))
        self._offset = 0
        is_compressed = compression == "zstd" or (
            compression == "auto" and self._bandwidth.should_compress(value, partial(self._probe_bandwidth, value))
        )
        self._send_chunks(value, len(value), is_compressed=is_compressed)

    def await_acknowledgement[T: (Echo, Finished)](self, message: T) -> T:
        """Send `message`, return the receiver's response, and record the elapsed time as a bandwidth sample."""
        self._buffered_messages.append(message)
        self._flush()
        response = _expect_message(type(message), self._connection.receive())
        now = time.perf_counter()
        self._bandwidth.record_transfer(self._sent_bytes, now - self._start_time)
        self._sent_bytes, self._start_time = 0, now
        return response

    def _probe_bandwidth(self, value: memoryview, byte_count: int) -> None:
        """Measure the latency with an empty round trip, then the bandwidth with the first `byte_count` of `value`."""
        self.await_acknowledgement(Echo())
        self._send_chunks(value, byte_count, is_compressed=False)
        self.await_acknowledgement(Echo())

    def _send_chunks(self, value: memoryview, end_offset: int, *, is_compressed: bool) -> None:
        """Send `value` from the current offset to `end_offset`, compressing each chunk if `is_compressed`."""
        for offset in range(self._offset, end_offset, CHUNK_BYTES):
            data: Bytes = value[offset : min(end_offset, offset + CHUNK_BYTES)]
            decompressed_size = 0
            if is_compressed:
                compression_start_time = time.perf_counter()
                decompressed_size, data = len(data), compress(data)
                self._start_time += time.perf_counter() - compression_start_time  # excluded from the bandwidth sample
            self._buffered_messages.append(Chunk(cast(bytes, data), decompressed_size))
            self._buffered_bytes += len(data)
            if self._buffered_bytes >= CHUNK_BYTES // 4:
                self._flush()
        self._offset = end_offset

    def _flush(self) -> None:
        self._connection.send(self._buffered_messages)
        self._sent_bytes += self._buffered_bytes
        self._buffered_messages, self._buffered_bytes = [], 0


def _receive_chunks(connection: Connection, remaining_bytes: int) -> Iterator[Bytes]:
    """Yield decompressed chunks from `connection` until they add up to `remaining_bytes`."""
    while remaining_bytes:
        try:
            while isinstance(message := connection.receive(), Echo):
                connection.send([message])
        except ConnectionError, TimeoutError:
            raise
        except OSError as error:  # the consumer must not mistake it for a disk error
            raise ConnectionError(str(error)) from None
        chunk = _expect_message(Chunk, message)
        if not 0 < (chunk_bytes := chunk.decompressed_size or len(chunk.data)) <= min(remaining_bytes, CHUNK_BYTES):
            raise ProtocolError(f"invalid chunk of {chunk_bytes} bytes, with {remaining_bytes} bytes remaining")
        remaining_bytes -= chunk_bytes
        yield _decompress_chunk(chunk) if chunk.decompressed_size else chunk.data


def _decompress_chunk(chunk: Chunk) -> bytes:
    try:
        return decompress(chunk.data, chunk.decompressed_size)
    except ValueError as error:
        raise ProtocolError(f"invalid chunk: {error}") from None

"""Zstandard compression, and the estimate of whether it would shorten a transfer."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Literal
lazy from compression import zstd

from scaler.storage.interface import Bytes

Compression = Literal["auto", "off", "zstd"]

ZSTD_LEVEL = 1  # Compression delays the transfer, so speed matters more than ratio.
FAST_LINK_BYTES_PER_SECOND = 250e6  # At this bandwidth, sending typical data is faster than compressing it.
DECOMPRESSION_TIME_RATIO = 0.5  # The maximum ratio of decompression time to compression time.
MIN_SAVING_RATIO = 0.15  # A margin for sampling error, as a fraction of the size.

# Each block releases the GIL several times, and with another busy thread each release costs 5 ms. So blocks are large.
DECOMPRESSION_BLOCK_BYTES = 2**24

MIN_COMPRESSION_BYTES = 8 * 1024
SAMPLE_SLICE_BYTES = 4096
MAX_SAMPLE_SLICES = 8
BYTES_PER_SAMPLE_SLICE = 16 * SAMPLE_SLICE_BYTES

MAX_LATENCY_SAMPLE_BYTES = 4096  # Transfers up to this size measure latency.
MIN_BANDWIDTH_SAMPLE_BYTES = 64 * 1024  # Transfers from this size measure bandwidth.
SAMPLE_WINDOW_LENGTH = 16

# A probe is a small fraction of the object that triggers it, so that it is cheap on a fast link.
PROBE_SIZE_DIVISOR = 32
MAX_PROBE_BYTES = 1 << 20


class BandwidthEstimator:
    """Estimates the bandwidth of a link from its recent transfers. Thread-safe."""

    def __init__(self) -> None:
        self._latencies_seconds: deque[float] = deque(maxlen=SAMPLE_WINDOW_LENGTH)
        self._transfers: deque[tuple[int, float]] = deque(maxlen=SAMPLE_WINDOW_LENGTH)
        self._lock = threading.Lock()
        self.bytes_per_second: float | None = None

    def record_transfer(self, byte_count: int, seconds: float) -> None:
        """Update the estimate with a transfer of `byte_count` bytes that took `seconds`."""
        if seconds <= 0:
            return
        with self._lock:
            if byte_count <= MAX_LATENCY_SAMPLE_BYTES:
                self._latencies_seconds.append(seconds)
            elif byte_count >= MIN_BANDWIDTH_SAMPLE_BYTES:
                # Latency is excluded. The lower bound limits the effect of an outlier among the latency samples.
                transmission_seconds = max(seconds - min(self._latencies_seconds, default=0), seconds / 4)
                self._transfers.append((byte_count, transmission_seconds))
                byte_counts, durations = zip(*self._transfers, strict=True)
                self.bytes_per_second = sum(byte_counts) / sum(durations)

    @property
    def is_fast(self) -> bool:
        return (self.bytes_per_second or 0) >= FAST_LINK_BYTES_PER_SECOND

    def should_compress(self, data: memoryview, probe: Callable[[int], None] | None) -> bool:
        """Return whether compression shortens the transfer of `data`. `probe(byte_count)` records a test transfer."""
        if len(data) < MIN_COMPRESSION_BYTES or self.is_fast:
            return False
        probe_bytes = min(len(data) // PROBE_SIZE_DIVISOR, MAX_PROBE_BYTES)
        if self.bytes_per_second is None and (probe is None or probe_bytes < MIN_BANDWIDTH_SAMPLE_BYTES):
            return False  # The uncompressed transfer provides the first sample.
        break_even_bandwidth = estimate_break_even_bandwidth(data)
        if break_even_bandwidth and probe and self.bytes_per_second is None:
            probe(probe_bytes)
        bandwidth = self.bytes_per_second
        return bandwidth is not None and bandwidth < break_even_bandwidth and not self.is_fast


def estimate_break_even_bandwidth(data: memoryview) -> float:
    """Return the bytes per second below which compression shortens the transfer of `data`, from a strided sample."""
    slice_count = min(MAX_SAMPLE_SLICES, max(1, len(data) // BYTES_PER_SAMPLE_SLICE))
    stride = len(data) // slice_count
    offsets = range((stride - SAMPLE_SLICE_BYTES) // 2, stride * slice_count, stride)
    sample = b"".join(data[offset : offset + SAMPLE_SLICE_BYTES] for offset in offsets)

    compressor = zstd.ZstdCompressor(ZSTD_LEVEL)  # Resolves the lazy import, which must not be timed.
    start_time = time.thread_time()  # Unlike the wall clock, this excludes other threads' time.
    saved_bytes = len(sample) * (1 - MIN_SAVING_RATIO) - len(compressor.compress(sample, compressor.FLUSH_FRAME))
    cost_seconds = (time.thread_time() - start_time) * (1 + DECOMPRESSION_TIME_RATIO)
    return max(0, saved_bytes) / max(cost_seconds, 1e-6)


def compress(data: Bytes) -> bytes:
    return zstd.compress(data, ZSTD_LEVEL)


def decompress(compressed: Bytes, byte_count: int) -> bytes:
    """Decompress the frame `compressed`. Raise `ValueError` unless it holds exactly `byte_count` bytes."""
    return b"".join(_decompress_blocks(compressed, byte_count))


def decompress_into(compressed: Bytes, target: memoryview) -> None:
    """Decompress the frame `compressed` into `target`. Raise `ValueError` unless it fills `target` exactly."""
    offset = 0
    for block in _decompress_blocks(compressed, len(target)):
        target[offset : offset + len(block)] = block
        offset += len(block)


def _decompress_blocks(compressed: Bytes, byte_count: int) -> Iterator[bytes]:
    """Yield at most `byte_count` bytes from `compressed`, in blocks, because the decompressor copies its buffers."""
    decompressor, unread, remaining_bytes = zstd.ZstdDecompressor(), memoryview(compressed), byte_count
    while not decompressor.eof and (unread or not decompressor.needs_input):
        input_bytes = DECOMPRESSION_BLOCK_BYTES if decompressor.needs_input else 0
        try:
            block = decompressor.decompress(unread[:input_bytes], min(DECOMPRESSION_BLOCK_BYTES, remaining_bytes + 1))
        except zstd.ZstdError as error:
            raise ValueError(f"it cannot be decompressed ({error})") from None
        unread = unread[input_bytes:]
        remaining_bytes -= len(block)
        if remaining_bytes < 0:
            break
        yield block
    if remaining_bytes or unread or not decompressor.eof or decompressor.unused_data:
        raise ValueError(f"it is not one frame that decompresses to {byte_count} bytes")

"""The layout of a payload.

A payload is a plain pickle, or else a table of sizes followed by the pickle and its large buffers. The buffers are
aligned, so that arrays can use them in place. Only the second form may contain aliases, which are persistent ids.
"""

import io
import pickle
import struct
from collections.abc import Sequence
from typing import Any

from xxhash import xxh3_128

from scaler.serialization import named, scope
from scaler.storage.interface import Bytes
from scaler.system.memory import MIN_HUGE_PAGE_BUFFER_BYTES, advise_huge_pages

type Payload = bytes | list[Bytes]
"""A list shares memory with the pickled object, so it must be written before the object can change."""

PICKLE_START = pickle.PROTO[0]
_ALIGNMENT_BYTES = 64


def get_chunks(payload: Payload) -> list[Bytes]:
    return [payload] if isinstance(payload, bytes) else payload


def join_chunks(payload: Payload) -> bytes:
    return b"".join(get_chunks(payload))


def get_size(payload: Payload) -> int:
    return sum(map(len, get_chunks(payload)))


def compute_digest(payload: Payload) -> bytes:
    digest = xxh3_128()
    for chunk in get_chunks(payload):
        digest.update(chunk)
    return digest.digest()


def build_table_payload(pickle_chunks: Sequence[Bytes], buffers: Sequence[memoryview]) -> list[Bytes]:
    """Return the second form of a payload, from its `pickle_chunks` and its out-of-band `buffers`."""
    segments: list[Sequence[Bytes]] = [pickle_chunks, *[(buffer,) for buffer in buffers]]
    sizes = [sum(map(len, segment)) for segment in segments]
    payload: list[Bytes] = [struct.pack(f">{1 + len(sizes)}Q", len(sizes), *sizes)]
    offset = len(payload[0])
    for segment, size in zip(segments, sizes, strict=True):
        padding = -offset % _ALIGNMENT_BYTES
        payload += [bytes(padding), *segment]
        offset += padding + size
    return payload


def load(payload: bytes | memoryview) -> Any:
    """Return the object in `payload`, which is pickled or MessagePack."""
    if payload[0] == PICKLE_START and 1 < len(payload) < MIN_HUGE_PAGE_BUFFER_BYTES:
        return pickle.loads(payload)
    if named.is_message_pack(payload):
        return named.decode(payload)
    return _create_unpickler(payload).load()


def load_with_memo(payload: bytes | memoryview) -> tuple[Any, dict[int, Any]]:
    """Return the object in `payload`, and all the objects within it by their index in the pickle's memo."""
    unpickler = _create_unpickler(payload)
    return unpickler.load(), unpickler.memo.copy()


def copy_to_writable(payload: bytes) -> memoryview:
    """Return a copy of `payload` in which arrays can be used in place."""
    return memoryview(bytearray(payload))


def _create_unpickler(payload: bytes | memoryview) -> pickle.Unpickler:
    view = memoryview(payload)
    segments = [view]
    if view[0] != PICKLE_START:
        (segment_count,) = struct.unpack_from(">Q", view)
        offset = 8 * (1 + segment_count)
        segments = []
        for size in struct.unpack_from(f">{segment_count}Q", view, 8):
            offset += -offset % _ALIGNMENT_BYTES
            segments.append(view[offset : offset + size])
            offset += size
    file = io.BytesIO(segments[0]) if len(segments[0]) < MIN_HUGE_PAGE_BUFFER_BYTES else _LargePickleFile(segments[0])
    unpickler = pickle.Unpickler(file, buffers=segments[1:])
    unpickler.persistent_load = scope.active.resolve_alias  # type: ignore[method-assign]
    return unpickler


class _LargePickleFile(io.RawIOBase):
    """Requests huge pages for each byte string that the unpickler allocates, since page faults dominate its time."""

    def __init__(self, content: memoryview) -> None:
        self._unread = content

    def read(self, size: int = -1) -> bytes:
        return bytes(self._consume(len(self._unread) if size < 0 else size))

    def readinto(self, target: Any) -> int:
        memory = memoryview(target)
        advise_huge_pages(memory)
        data = self._consume(len(memory))
        memory[: len(data)] = data
        return len(data)

    def _consume(self, size: int) -> memoryview:
        data, self._unread = self._unread[:size], self._unread[size:]
        return data

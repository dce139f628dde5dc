"""Message framing: a four-byte big-endian length, followed by one MessagePack message."""

import struct
from collections.abc import Iterable
from functools import cache
from typing import Any, get_args

import msgspec

from scaler.errors import ProtocolError

# Inline payloads are small, so only a task with very many inputs approaches this limit.
MAX_FRAME_BYTES = 256 * 2**20

_LENGTH = struct.Struct(">I")
_LENGTH_BYTES = _LENGTH.size
_SMALL_FRAME_BYTES = 2**14
_pack_length = _LENGTH.pack_into
_encode_into = msgspec.msgpack.Encoder().encode_into
_get_decoder = cache(msgspec.msgpack.Decoder)


class _MessageHeader(msgspec.Struct, array_like=True):
    name: str


def encode_frames(messages: Iterable[object]) -> bytearray:
    frames = bytearray()
    for message in messages:
        start = len(frames)
        _encode_into(message, frames, start + _LENGTH_BYTES)
        _pack_length(frames, start, len(frames) - start - _LENGTH_BYTES)
    return frames


class FrameReader:
    """An incremental decoder of frames into messages of the union `message_types`.

    With `skips_unknown_messages`, a message with any other name is discarded instead of being an error.
    """

    def __init__(self, message_types: Any) -> None:
        self.skips_unknown_messages = False
        self._message_types = message_types
        self._decode = _get_decoder(message_types).decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """Append `data` to the buffer and return the complete messages. Raise ProtocolError on an invalid frame."""
        buffer = self._buffer
        if not buffer and int.from_bytes(data[:_LENGTH_BYTES]) == len(data) - _LENGTH_BYTES < _SMALL_FRAME_BYTES:
            try:  # fast path: exactly one small frame
                return [self._decode(data[_LENGTH_BYTES:])]
            except RecursionError, ValueError:
                pass  # the loop below raises the error
        buffer += data
        messages = []
        while len(buffer) >= _LENGTH_BYTES:
            (size,) = _LENGTH.unpack_from(buffer)
            if size > MAX_FRAME_BYTES:
                raise ProtocolError(f"a frame of {size} bytes exceeds the limit of {MAX_FRAME_BYTES}")
            end = _LENGTH_BYTES + size
            if len(buffer) < end:
                break
            try:
                messages.append(self._decode(memoryview(buffer)[_LENGTH_BYTES:end]))
            except RecursionError:  # its message differs between Python versions
                raise ProtocolError("a message is nested too deeply") from None
            except ValueError as error:
                if (name := self._find_unknown_name(buffer[_LENGTH_BYTES:end])) is None:
                    raise ProtocolError(f"a message is malformed or exceeds a limit: {error}") from None
                if not self.skips_unknown_messages:
                    raise ProtocolError(f"the message type {name[:100]!r} is not supported by this release") from None
            del buffer[:end]
        return messages

    def _find_unknown_name(self, body: bytearray) -> str | None:
        """Return the name of the message in `body`, if it is well-formed and not one of `message_types`."""
        try:
            name: str = _get_decoder(_MessageHeader).decode(body).name
        except RecursionError, ValueError:
            return None
        known_types = get_args(self._message_types) or [self._message_types]
        return None if any(name == message_type.__name__ for message_type in known_types) else name

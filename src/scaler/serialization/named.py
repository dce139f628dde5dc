"""The MessagePack payloads of named functions, which every language can read.

A future or a reference in one is an extension value that holds its id. A pickled payload is longer than one byte and
starts with 0x00 or 0x80, which no MessagePack value does, so a payload identifies its own format.
"""

from typing import Any

from msgspec import msgpack

from scaler.errors import SerializationError
from scaler.protocol.values import REFERENCE_EXTENSION
from scaler.serialization.references import Referable, ReferenceKind, reference_context, resolve_reference


class EncodedPayload(bytes):
    """A payload that is already encoded."""


def is_message_pack(payload: bytes | memoryview) -> bool:
    return len(payload) == 1 or payload[0] not in (0x00, 0x80)


def encode(obj: object, description: str) -> bytes:
    """Encode `obj`, which an error message calls `description`."""
    try:
        return _encode(obj)
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise SerializationError(f"{description} cannot be sent as MessagePack: {error}") from None


def decode(payload: bytes | memoryview) -> Any:
    try:
        return _decode(payload)
    except (ValueError, RecursionError) as error:
        raise SerializationError(f"a named function's arguments or result cannot be decoded: {error}") from None


def _encode_other_type(obj: Any) -> Any:
    if isinstance(obj, Referable):
        reduced: Any = obj.__reduce__()  # a call of `resolve_reference`, with the id first
        return msgpack.Ext(REFERENCE_EXTENSION, reduced[1][0].to_bytes(8))
    if type(obj).__module__ == "numpy" and hasattr(obj, "tolist"):
        return obj.tolist()
    raise TypeError(f"it has no encoding for {type(obj).__name__!r}")


def _decode_extension(code: int, data: memoryview) -> Any:
    if code == REFERENCE_EXTENSION and reference_context.resolver:
        return resolve_reference(int.from_bytes(data), ReferenceKind.FUTURE)
    return msgpack.Ext(code, bytes(data))


_encode = msgpack.Encoder(enc_hook=_encode_other_type).encode
_decode = msgpack.Decoder(ext_hook=_decode_extension).decode

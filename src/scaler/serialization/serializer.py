"""Custom serializers. Their output is embedded in an ordinary payload, with the serializer that can read it."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from scaler.serialization.coroutines import await_if_coroutine
from scaler.serialization.payloads import copy_to_writable, join_chunks, load
from scaler.serialization.references import Referable
from scaler.serialization.self_contained import dump_self_contained


class Serializer(ABC):
    """Turns the function, each argument and the result into bytes. The instance itself is pickled."""

    @abstractmethod
    def serialize(self, obj: Any) -> bytes: ...

    @abstractmethod
    def deserialize(self, payload: bytes) -> Any: ...


class Codec:
    """A serializer with its own pickle. The `wrap` methods return objects that are pickled through the serializer."""

    def __init__(self, serializer: Serializer, pickled: bytes = b"") -> None:
        self.serializer = serializer
        self._pickled = pickled or join_chunks(dump_self_contained(serializer, description="the serializer")[0])
        _codecs[self._pickled] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_codec, (self._pickled,)

    def wrap(self, obj: object) -> object:
        return obj if isinstance(obj, Referable) else _SerializedObject(self, obj)

    def wrap_arguments(self, arguments: Any) -> Any:
        if isinstance(arguments, tuple):
            return tuple(map(self.wrap, arguments))
        positional, keywords = arguments
        return [self.wrap_arguments(positional), {name: self.wrap(value) for name, value in keywords.items()}]

    def wrap_function(self, function: Callable[..., Any]) -> object:
        return _SerializingCall(self, self.wrap(function))


class _SerializedObject:
    """Is unpickled as the object itself."""

    def __init__(self, codec: Codec, obj: object) -> None:
        self._codec = codec
        self._obj = obj

    def __reduce__(self) -> tuple[Any, ...]:
        return _deserialize_payload, (self._codec, self._codec.serializer.serialize(self._obj))


class _SerializingCall(NamedTuple):
    codec: Codec
    function: Any

    def __call__(self, /, *args: Any, **kwargs: Any) -> object:
        return self.codec.wrap(await_if_coroutine(self.function(*args, **kwargs)))


# A codec lives as long as the client or the loaded function that uses it.
_codecs: WeakValueDictionary[bytes, Codec] = WeakValueDictionary()


def _load_codec(pickled: bytes) -> Codec:
    return _codecs.get(pickled) or Codec(load(copy_to_writable(pickled)), pickled)


def _deserialize_payload(codec: Codec, payload: bytes) -> Any:
    return codec.serializer.deserialize(payload)

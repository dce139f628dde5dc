"""The key-value interface that every store implements."""

import builtins
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Self

Bytes = bytes | bytearray | memoryview
# Receives a value's key, size and chunks. It need not exhaust the chunks. `StorageError` rejects the value.
ValueConsumer = Callable[[str, int, Iterable[Bytes]], object]


class Store(ABC):
    """Methods block and are thread-safe. An unavailable or full store, or denied access, raises `StorageError`."""

    @abstractmethod
    def put(self, key: str, value: Bytes) -> None:
        """Store `value` under `key` atomically."""

    @abstractmethod
    def get(self, key: str) -> Bytes:
        """Return the value of `key`, or raise `KeyError`."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Delete `key` if it exists."""

    @abstractmethod
    def list(self, prefix: str = "") -> builtins.list[str]:
        """Return the keys that start with `prefix`, sorted."""

    def put_many(self, values: Mapping[str, Bytes]) -> None:
        for key, value in values.items():
            self.put(key, value)

    def get_many(self, keys: Sequence[str]) -> dict[str, Bytes]:
        """Return the value of each of `keys` that exists."""
        values = {}
        for key in keys:
            with suppress(KeyError):
                values[key] = self.get(key)
        return values

    def delete_many(self, keys: Iterable[str]) -> None:
        for key in keys:
            self.delete(key)

    @abstractmethod
    def close(self) -> None:
        """Close the connections to the server."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class BatchStore(Store):
    """A store that implements the batch methods, and derives the single-key methods from them."""

    def put(self, key: str, value: Bytes) -> None:
        self.put_many({key: value})

    def get(self, key: str) -> Bytes:
        return self.get_many([key])[key]

    def delete(self, key: str) -> None:
        self.delete_many([key])

    @abstractmethod
    def put_many(self, values: Mapping[str, Bytes]) -> None: ...

    @abstractmethod
    def get_many(self, keys: Sequence[str]) -> dict[str, Bytes]: ...

    @abstractmethod
    def delete_many(self, keys: Iterable[str]) -> None: ...

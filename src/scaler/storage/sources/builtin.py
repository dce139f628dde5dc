"""The built-in store as an object source. Objects are streamed, and stored unmodified."""

from collections.abc import Mapping, Sequence

from scaler.errors import MissingObjects
from scaler.storage.adapters.builtin import BuiltinStore
from scaler.storage.interface import Bytes, Store, ValueConsumer
from scaler.storage.sources.interface import StoreSource


class BuiltinSource(StoreSource):
    def __init__(self, store: BuiltinStore) -> None:
        self._store = store

    def __str__(self) -> str:
        return str(self._store.address)

    @property
    def store(self) -> Store:
        return self._store

    @property
    def directory_name(self) -> str:
        return self._store.directory_name

    def connect(self) -> None:
        self._store.connect()

    def upload(self, values: Mapping[str, Bytes]) -> None:
        self._store.put_many(values)

    def download_objects(self, keys: Sequence[str], consume_value: ValueConsumer) -> dict[str, MissingObjects]:
        self._store.stream_values(keys, consume_value)
        return {}

    def close(self) -> None:
        self._store.close()

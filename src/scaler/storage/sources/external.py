"""A third-party store as an object source. Objects are stored in an encrypted envelope."""

import time
from collections.abc import Mapping, Sequence

from scaler.errors import MissingObjects
from scaler.storage import open_store
from scaler.storage.adapters.url import redact_password
from scaler.storage.envelope import Envelope
from scaler.storage.interface import Bytes, Store, ValueConsumer
from scaler.storage.sources.interface import StoreSource


class ExternalSource(StoreSource):
    """The store at `url`, opened on first use, so that a process that transfers nothing imports no client library."""

    def __init__(self, url: str, compression: str, token: str) -> None:
        self._url = url
        self._opened_stores: list[Store] = []  # the first is used; concurrent first calls may each open one
        self._envelope = Envelope(compression, token)

    def __str__(self) -> str:
        return redact_password(self._url)

    @property
    def store(self) -> Store:
        self.connect()
        return self._opened_stores[0]

    def connect(self) -> None:
        if not self._opened_stores:
            self._opened_stores.append(open_store(self._url))
            self._envelope.probe_store = self._opened_stores[0]

    def upload(self, values: Mapping[str, Bytes]) -> None:
        store = self.store
        wrapped_values = {key: self._envelope.wrap_object(key, value) for key, value in values.items()}
        start_time = time.perf_counter()
        store.put_many(wrapped_values)
        self._envelope.record_transfer(sum(map(len, wrapped_values.values())), time.perf_counter() - start_time)

    def download_objects(self, keys: Sequence[str], consume_value: ValueConsumer) -> dict[str, MissingObjects]:
        store, start_time = self.store, time.perf_counter()
        wrapped_values = store.get_many(keys)
        self._envelope.record_transfer(sum(map(len, wrapped_values.values())), time.perf_counter() - start_time)
        errors = {}
        for key in list(wrapped_values):
            try:
                data = self._envelope.unwrap_object(key, wrapped_values.pop(key))
            except MissingObjects as error:
                errors[key] = MissingObjects(str(error))  # the original's traceback references the object's buffer
            else:
                consume_value(key, len(data), [data])
        return errors

    def close(self) -> None:
        for store in self._opened_stores:
            store.close()

"""The interfaces through which the object manager transfers objects. Calls block, and are thread-safe."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from scaler.errors import MissingObjects
from scaler.storage.interface import Bytes, Store, ValueConsumer


class ObjectSource(ABC):
    @abstractmethod
    def download_objects(self, keys: Sequence[str], consume_value: ValueConsumer) -> dict[str, MissingObjects]:
        """Call `consume_value` for each of `keys` that the source has. Return the errors of corrupt objects by key.

        Raise `StorageError` if the source is unavailable.
        """

    @abstractmethod
    def close(self) -> None: ...


class StoreSource(ObjectSource):
    """The cluster's object store: a source that also accepts uploads. `str()` gives its redacted URL."""

    @property
    @abstractmethod
    def store(self) -> Store:
        """The underlying key-value store."""

    @property
    def directory_name(self) -> str:
        """The name of the store directory that holds the objects on the store's machine, if there is one."""
        return ""

    @abstractmethod
    def connect(self) -> None:
        """Connect now instead of on first use. Raise `ConfigurationError` or `StorageError` if that fails."""

    @abstractmethod
    def upload(self, values: Mapping[str, Bytes]) -> None:
        """Store each of `values` under its key."""

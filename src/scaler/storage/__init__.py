"""Object storage. `open_store` is the public entry point; clients and workers use `object_manager`."""

from importlib import import_module

from scaler.errors import ConfigurationError
from scaler.storage.interface import Store
lazy from scaler.storage.adapters.url import redact_password

__all__ = ["Store", "open_store"]

# Maps a URL scheme to a module in `scaler.storage.adapters`, and to the extra of the same name if it needs one.
ADAPTERS = {
    "tcp": "builtin",
    "file": "file",
    "redis": "redis",
    "rediss": "redis",
    "memcached": "memcached",
    "s3": "s3",
}


def open_store(url: str) -> Store:
    """Connect to the store at `url`. Raise `ConfigurationError` or `StorageError` if it cannot be used."""
    url = url.strip()
    scheme, separator, _ = url.partition("://")
    if not separator or scheme not in ADAPTERS:
        schemes = ", ".join(f"{name}://" for name in ADAPTERS)
        raise ConfigurationError(f"{redact_password(url)!r} is not a store URL: start it with one of {schemes}")
    adapter_name = ADAPTERS[scheme]
    try:
        adapter = import_module(f"scaler.storage.adapters.{adapter_name}")
    except ModuleNotFoundError as error:
        raise ConfigurationError(
            f"{scheme}:// stores need the {error.name} package: run `pip install 'scaler-engine[{adapter_name}]'`"
        ) from None
    store: Store = adapter.connect(url)
    return store

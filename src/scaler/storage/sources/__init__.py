"""The sources from which a machine downloads the objects that its node cache lacks."""

from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.protocol.values import StoreAccess
from scaler.storage.sources.interface import StoreSource
from scaler.transport.address import Address
lazy from scaler.storage.adapters.builtin import BuiltinStore
lazy from scaler.storage.adapters.url import redact_password
lazy from scaler.storage.sources.builtin import BuiltinSource
lazy from scaler.storage.sources.external import ExternalSource


def create_store_source(
    access: StoreAccess, scheduler_address: Address, token: str, reconnect_seconds: float | None = None
) -> StoreSource:
    """Return an unconnected source that uses `token`, for the store in `access`.

    Without a URL, it is the one at `scheduler_address`.

    Requests to a built-in store are retried for `reconnect_seconds`, but for at least RECONNECT_SECONDS.
    """
    url = access.url.strip()
    if url and not url.startswith("tcp://"):
        return ExternalSource(url, access.compression, token)
    address = Address.parse(redact_password(url)) if url else scheduler_address
    retry_seconds = max(reconnect_seconds or 0, RECONNECT_SECONDS)
    return BuiltinSource(BuiltinStore(address, token, access.compression, retry_seconds))

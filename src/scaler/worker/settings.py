"""The configuration of a worker group."""

from msgspec import Struct

from scaler.preload import Preload
from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.transport.address import Address


class GroupSettings(Struct, kw_only=True):
    scheduler: Address
    worker_count: int
    tags: tuple[str, ...] = ()
    reserved_for: tuple[str, ...] = ()
    group_id: str | None = None  # assigned by a Butler
    worker_ids: tuple[str, ...] = ()
    share_gpus: bool = False
    cache_bytes: int | None = None
    search_path: list[str] = []  # prepended to `sys.path` in worker processes
    preload: Preload | None = None
    function_modules: tuple[str, ...] = ()  # modules whose functions Python workers offer by name
    command: tuple[str, ...] = ()  # the external program that each worker process runs instead of Python
    lifetime_seconds: float | None = None
    drain_seconds: float | None = None  # how long before the end of its lifetime the group starts draining
    spot_notice: tuple[str, str | None] | None = None  # the cloud provider, and a URL overriding its metadata service
    first_join_timeout_seconds: float = 0
    reconnect_seconds: float = RECONNECT_SECONDS

    @property
    def has_startup_code(self) -> bool:
        """Whether each process sends `Preloaded` or `Offer` before its first task."""
        return bool(self.preload or self.function_modules or self.command)

"""The back-end interface: start, list and stop worker groups at one provider."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import ClassVar, Literal, NamedTuple

from scaler.butler.launch import Launch
from scaler.butler.pool import Pool
from scaler.butler.scope import Scope
from scaler.errors import ScalerError

State = Literal["starting", "running", "failed", "ended"]

# Large enough for a traceback, and small enough to send for each of hundreds of groups.
LOG_TAIL_BYTES = 2000


class BackendError(ScalerError):
    """The provider rejected or failed a call. The message is shown to users, and includes the provider's error text."""


class AnswerLostError(BackendError):
    """No conclusive response arrived from the provider, so the call may have taken effect."""


def format_error(error: Exception) -> str:
    """Format `error`, any exception from a back end, as a message of bounded length for users."""
    message = str(error) if isinstance(error, ScalerError) else f"{type(error).__name__}: {error}"
    return message.strip()[:LOG_TAIL_BYTES]


class Sighting(NamedTuple):
    """One group's entry in a provider listing.

    The `state` is `starting` until the script runs (in a queue, for example), `failed` after a known error, and `ended`
    if the group has terminated or is terminating for any other reason. Map unknown provider states to `running`.
    """

    group_id: str
    handle: str
    state: State
    reason: str = ""  # the provider's message: why the group is pending, or how it terminated


class Backend[PoolT: Pool](ABC):
    """Provider calls for one pool. The methods block, run concurrently in threads, and must enforce their own timeouts.

    A handle is the provider's identifier for a group, such as a job id.
    """

    settings: ClassVar[type[Pool]] = Pool  # the type of `self.pool`

    # Properties of the provider. `__init__` may set them from the pool's settings.
    costs_money: bool = True  # if true, the pool must set `max_groups`
    reaches_loopback: bool = False  # groups can connect to the loopback address of the Butler's host
    shares_files: bool = False  # groups share the Butler's file system, so they use its Python and a token file
    detected_tags: tuple[str, ...] = ()  # tags that every worker detects automatically
    spot_notice: Literal["ec2", "gce", "azure"] | None = None  # polled if `VirtualMachinePool.spot` is set
    listing_lag_seconds: float = 30  # the maximum delay before a start or stop is visible in listings
    threads: int = 16  # per call type: enough to hide latency, and few enough to stay under rate limits

    # Pool settings with the same names override these defaults.
    shell: str = "/bin/sh"
    startup_deadline_seconds: float = 600
    listing_interval_seconds: float = 10

    def __init__(self, pool: PoolT, scope: Scope) -> None:
        """Store `pool` and `scope`. Raise `ValueError` to reject `pool`.

        Do not call the provider here: configuration files are validated and rendered offline.
        """
        self.pool = pool
        self.scope = scope
        self.shell = pool.shell or self.shell
        self.startup_deadline_seconds = pool.startup_deadline_seconds or self.startup_deadline_seconds
        self.listing_interval_seconds = pool.listing_interval_seconds or self.listing_interval_seconds

    @abstractmethod
    def start_group(self, launch: Launch) -> str:
        """Create the group that `launch` describes, labelled with its id and `scope.labels`, and return its handle.

        This is called once per group id. Raise `BackendError` if the provider rejects the request. After
        `AnswerLostError`, or any exception other than `BackendError`, the Butler waits for the group to appear in a
        listing.
        """

    @abstractmethod
    def list_groups(self) -> Iterable[Sighting]:
        """Return all of the pool's groups at the provider, including terminated ones, using one query.

        Raise an exception if the listing is incomplete. The Butler ignores ids that belong to other pools.
        """

    @abstractmethod
    def stop_group(self, group_id: str, handle: str) -> None:
        """Terminate `group_id`, identified by `handle`, and delete its resources. This must be idempotent."""

    def render(self, launch: Launch) -> str:
        """Return what `start_group` would submit for `launch`, as human-readable text."""
        return launch.script()

    def read_log(self, group_id: str, handle: str) -> str:
        """Return the log tail of the failed group `group_id`, identified by `handle`.

        This is called before `stop_group`. Override it unless the group writes to `scope.log_file`.
        """
        try:
            with self.scope.log_file(group_id).open("rb") as log:
                log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
                return log.read().decode(errors="replace")
        except FileNotFoundError:
            return ""

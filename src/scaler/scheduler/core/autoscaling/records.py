"""The autoscaler's records of Butlers and their groups, the calls that it makes, and their responses."""

from dataclasses import dataclass, field
from enum import StrEnum
from math import inf
from typing import NamedTuple

from scaler.protocol.webhooks import GroupListing, ReleaseRequest, WorkerRequest, WorkerResponse
from scaler.scheduler.core.autoscaling.demand_statistics import DemandStatistics, IdleHistory
from scaler.scheduler.core.state import Group, TaskRequirements
from scaler.transport.backoff import Backoff

INITIAL_BACKOFF_SECONDS = 1.0
MAX_BACKOFF_SECONDS = 15.0  # a call is cheap, and a Butler that has capacity again should be used soon
MAX_FAILED_START_BACKOFF_SECONDS = 300.0  # an unusable group still costs money
MAX_REASON_LENGTH = 4000  # enough for the end of a job's log


class DemandKey(NamedTuple):
    """Identifies the tasks that share one entry in a request: those with equal requirements, at any nesting depth."""

    tags: tuple[str, ...]
    preferred_tags: tuple[str, ...]
    runtime: str

    @classmethod
    def from_requirements(cls, requirements: TaskRequirements) -> DemandKey:
        return cls(requirements.tags, requirements.preferred_tags, requirements.runtime)


def create_backoff(max_seconds: float = MAX_BACKOFF_SECONDS) -> Backoff:
    return Backoff(INITIAL_BACKOFF_SECONDS, max_seconds)


@dataclass(slots=True)
class DemandBackoffs:
    """The back-offs of one Butler for one demand key."""

    refusals: Backoff = field(default_factory=create_backoff)  # it started fewer workers than were requested
    # Its groups did not connect, or could not run the tasks.
    failed_starts: Backoff = field(default_factory=lambda: create_backoff(MAX_FAILED_START_BACKOFF_SECONDS))
    is_unsatisfiable: bool = False  # its last refusal had `never` set


@dataclass(eq=False, slots=True)
class Butler:
    url: str
    request_backoff: Backoff = field(default_factory=create_backoff)  # for failed `/request` calls
    demand_backoffs: dict[DemandKey, DemandBackoffs] = field(default_factory=dict)
    unacknowledged_request: RequestCall | None = None  # it may have taken effect, so it is repeated unchanged
    max_startup_seconds: float = 0
    is_release_in_flight: bool = False
    list_at: float | None = -inf  # None while a listing is in flight
    supports_listing: bool = False

    def is_available(self, key: DemandKey, now: float) -> bool:
        """Return whether no back-off for `key` is in effect at `now`."""
        backoffs = self.demand_backoffs.get(key)
        return not backoffs or now >= max(backoffs.refusals.retry_at, backoffs.failed_starts.retry_at)

    def has_refused_permanently(self, key: DemandKey, now: float) -> bool:
        backoffs = self.demand_backoffs.get(key)
        return backoffs is not None and backoffs.is_unsatisfiable and now < backoffs.refusals.retry_at

    def ensure_backoffs(self, key: DemandKey) -> DemandBackoffs:
        return self.demand_backoffs.setdefault(key, DemandBackoffs())

    def list_errors(self, key: DemandKey) -> list[str]:
        backoffs = self.demand_backoffs.get(key) or DemandBackoffs()
        return [
            each.reason for each in (self.request_backoff, backoffs.failed_starts, backoffs.refusals) if each.reason
        ]


class AllocationState(StrEnum):
    STARTING = "starting"
    RUNNING = "running"
    RELEASING = "releasing"


@dataclass(eq=False, slots=True)
class GroupAllocation:
    """A Butler's group, from when the scheduler first receives its id until its release has succeeded."""

    id: str
    idle_history: IdleHistory
    butler: Butler | None = None  # unknown if the group connected before the response, or before a restart
    state: AllocationState = AllocationState.STARTING
    group: Group | None = None  # while it is connected
    worker_count: int = 0
    demand_keys: tuple[DemandKey, ...] = ()  # those that it was started for
    tags: frozenset[str] = frozenset()  # those that it will satisfy, if it is known only from a listing
    requested_at: float | None = None
    joined_at: float | None = None
    connect_deadline: float = inf
    statistics: DemandStatistics = field(default_factory=DemandStatistics)  # of its first demand key
    is_idle: bool = False  # at its last report
    has_reported_tasks: bool = False
    idle_check_at: float = inf
    is_pinned: bool = False  # its Butler's listing has `keep` set
    reason: str = ""  # the Butler's explanation of its state
    pending_releases: list[Butler] = field(default_factory=list)  # the Butlers that have yet to confirm its release
    release_backoffs: dict[Butler, Backoff] = field(default_factory=dict)  # for each Butler that was called

    @property
    def startup_seconds(self) -> float | None:
        return None if self.requested_at is None or self.joined_at is None else self.joined_at - self.requested_at


@dataclass(eq=False, slots=True)
class RequestCall:
    """`POST /request`."""

    butler: Butler
    number: int  # for the idempotency key; unchanged when the call is repeated
    worker_counts: dict[DemandKey, int]
    body: WorkerRequest
    created_at: float


class ReleaseCall(NamedTuple):
    """`POST /release`."""

    butler: Butler
    body: ReleaseRequest


class ListCall(NamedTuple):
    """`GET /groups`."""

    butler: Butler
    created_at: float


class RequestSucceeded(NamedTuple):
    call: RequestCall
    response: WorkerResponse


class RequestFailed(NamedTuple):
    call: RequestCall
    error: str
    is_response_lost: bool  # the Butler may have received the request


class ReleaseCompleted(NamedTuple):
    call: ReleaseCall
    error: str = ""


class ListSucceeded(NamedTuple):
    call: ListCall
    listing: GroupListing


class ListFailed(NamedTuple):
    call: ListCall
    is_supported: bool  # False if the Butler has no such endpoint


type ButlerCall = RequestCall | ReleaseCall | ListCall
type ButlerResponse = RequestSucceeded | RequestFailed | ReleaseCompleted | ListSucceeded | ListFailed

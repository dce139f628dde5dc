"""The table of Butlers' groups. An allocation is STARTING, then RUNNING, then RELEASING, and may skip the first two.

A group is taken out of service before its release is requested, and is ordered to exit only after the first attempt:
a Butler counts a new group that exits unreleased as a failure of its pool.
"""

from collections.abc import Iterable, Iterator, Sequence
from heapq import heappop, heappush
from itertools import count
from math import inf

from scaler.lru import LruCache
from scaler.protocol.messages import RECONNECT_SECONDS, ShuttingDown
from scaler.protocol.webhooks import GroupState, ReleaseRequest, WorkerGroup
from scaler.scheduler.core.autoscaling.demand_statistics import DemandStatistics, IdleHistory
from scaler.scheduler.core.autoscaling.policy import MIN_IDLE_TIMEOUT_SECONDS
from scaler.scheduler.core.autoscaling.records import (
    MAX_REASON_LENGTH,
    AllocationState,
    Butler,
    DemandKey,
    GroupAllocation,
    ReleaseCall,
    RequestCall,
    create_backoff,
)
from scaler.scheduler.core.commands import Outbox
from scaler.scheduler.core.placement.workers import WorkerPool
from scaler.scheduler.core.state import Group, TaskRequirements
from scaler.tags import expand_tag_prefixes

# If a Butler gives no start-up deadline: ten times its slowest start-up so far, within these bounds.
CONNECT_TIMEOUT_FACTOR = 10
MIN_CONNECT_TIMEOUT_SECONDS = 60.0
MAX_CONNECT_TIMEOUT_SECONDS = 600.0
MAX_RELEASED_IDS = 10_000
MAX_DEMAND_KEYS = 1000  # with statistics
MAX_IDS_PER_RELEASE = 1000  # keeps a request body far below the size limit


class AllocationTable:
    def __init__(self, butlers: Sequence[Butler], workers: WorkerPool, outbox: Outbox) -> None:
        self.by_id: dict[str, GroupAllocation] = {}
        self.starting: dict[GroupAllocation, None] = {}  # oldest first
        self.overall_statistics = DemandStatistics()  # the fallback for demand keys that have had no group
        self._statistics: LruCache[DemandKey, DemandStatistics] = LruCache(MAX_DEMAND_KEYS)
        self._butlers = butlers
        self._workers = workers
        self._outbox = outbox
        self._releasing: dict[GroupAllocation, None] = {}
        self._idle_checks: list[tuple[float, int, GroupAllocation]] = []  # a heap, to avoid scanning all groups
        self._sequence = count()
        self._last_planned_at = 0.0
        self._released_ids: LruCache[str, bool] = LruCache(MAX_RELEASED_IDS)

    def ensure_statistics(self, key: DemandKey) -> DemandStatistics:
        if (statistics := self._statistics.get(key)) is None:
            statistics = self._statistics.put(key, DemandStatistics())
            self._statistics.evict()
        return statistics

    def _add_allocation(self, id: str, last_needed_at: float) -> GroupAllocation:
        allocation = self.by_id[id] = GroupAllocation(id, IdleHistory(last_needed_at))
        self.starting[allocation] = None
        return allocation

    def _set_state(self, allocation: GroupAllocation, state: AllocationState) -> None:
        running_ids = allocation.statistics.running_group_ids
        (running_ids.add if state is AllocationState.RUNNING else running_ids.discard)(allocation.id)
        allocation.state = state
        self.starting.pop(allocation, None)
        self._releasing.pop(allocation, None)
        if state is AllocationState.RELEASING:
            self._releasing[allocation] = None

    # Starting.

    def on_group_granted(
        self, grant: WorkerGroup, keys: tuple[DemandKey, ...], call: RequestCall, now: float
    ) -> GroupAllocation | None:
        """Record `grant`, a group for `keys` in the response to `call`. Return None if its id is a duplicate."""
        id, butler = grant.worker_group_id, call.butler
        if (allocation := self.by_id.get(id)) is None:
            if self._released_ids.get(id) and call is butler.unacknowledged_request:
                return None  # it has connected and been released since the first response was lost
            self._released_ids.pop(id)
            allocation = self._add_allocation(id, now)
        elif allocation.requested_at is not None or (
            allocation.joined_at is not None and allocation.joined_at < call.created_at
        ):
            return None
        allocation.butler, allocation.demand_keys, allocation.requested_at = butler, keys, call.created_at
        if keys:
            allocation.statistics = self.ensure_statistics(keys[0])
            allocation.idle_history = allocation.statistics.take_idle_history(now)
            if allocation.state is AllocationState.RUNNING:
                allocation.statistics.running_group_ids.add(id)
        if allocation.state is AllocationState.STARTING:
            allocation.worker_count = len(grant.worker_ids)
            timeout_seconds = grant.startup_deadline_seconds or _compute_connect_timeout(butler, keys)
            allocation.connect_deadline = now + timeout_seconds
        return allocation

    def on_groups_listed(self, butler: Butler, entries: Iterable[GroupState], listed_at: float, now: float) -> None:
        """Apply `entries`, the listing that was requested from `butler` at `listed_at`."""
        for entry in entries:
            id, has_ended = entry.worker_group_id, entry.state in ("failed", "ended")
            if (allocation := self.by_id.get(id)) is None:
                if has_ended or self._released_ids.get(id):
                    continue
                allocation = self._adopt_group(entry, now)
            allocation.butler = allocation.butler or butler
            if allocation.butler is not butler or (allocation.requested_at or listed_at) > listed_at:
                continue
            allocation.is_pinned, allocation.reason = entry.keep, entry.reason[-MAX_REASON_LENGTH:]
            if has_ended and allocation.state is AllocationState.STARTING:
                reason = f"saw group {id} end before it connected: {allocation.reason or entry.state}"
                self.fail_allocation(allocation, reason, now)

    def _adopt_group(self, entry: GroupState, now: float) -> GroupAllocation:
        """Add the group in `entry`, from before a restart or a lost response. It may reconnect with tasks."""
        is_running = entry.state == "running"
        allocation = self._add_allocation(entry.worker_group_id, now + RECONNECT_SECONDS * is_running)
        allocation.worker_count, allocation.tags = entry.workers or 1, expand_butler_tags(entry.tags)
        allocation.connect_deadline = now + (2 * RECONNECT_SECONDS if is_running else MAX_CONNECT_TIMEOUT_SECONDS)
        return allocation

    def fail_allocation(self, allocation: GroupAllocation, reason: str, now: float) -> None:
        """Release `allocation`, and record a failed start with `reason` for its Butler."""
        if allocation.butler and allocation.state is not AllocationState.RELEASING:
            for key in allocation.demand_keys:
                allocation.butler.ensure_backoffs(key).failed_starts.record_failure(now, reason[-MAX_REASON_LENGTH:])
        self.release_allocation(allocation)

    # Running.

    def on_group_joined(self, group: Group, now: float, *, is_request_in_flight: bool) -> None:
        """Link `group` to its allocation. If `is_request_in_flight`, a released id may have been reused."""
        if not group.from_butler:
            return
        allocation = self.by_id.get(group.id) or self._add_allocation(group.id, now)
        allocation.group, allocation.worker_count, allocation.is_idle = group, len(group.workers), True
        allocation.idle_history.last_needed_at = now
        if allocation.release_backoffs or (self._released_ids.get(group.id) and not is_request_in_flight):
            self.release_allocation(allocation)
            self._stop_group(allocation)
        else:
            self._set_state(allocation, AllocationState.RUNNING)
            self.schedule_idle_check(allocation, now + MIN_IDLE_TIMEOUT_SECONDS)
            if allocation.joined_at is None:
                allocation.joined_at = now
                self.record_startup(allocation, now)

    def record_startup(self, allocation: GroupAllocation, now: float) -> None:
        """Update statistics and back-offs from `allocation`, if it has both connected and been granted."""
        butler, group, seconds = allocation.butler, allocation.group, allocation.startup_seconds
        if butler is None or group is None or seconds is None:
            return
        butler.max_startup_seconds = max(butler.max_startup_seconds, seconds)
        satisfied_keys = [key for key in allocation.demand_keys if _satisfies_demand(group, key)]
        for statistics in (self.overall_statistics, *map(self.ensure_statistics, satisfied_keys)):
            statistics.record_startup(seconds, allocation.worker_count)
        for key in allocation.demand_keys:
            if key in satisfied_keys:
                butler.ensure_backoffs(key).failed_starts.reason = ""
            elif not any(key in other.demand_keys and _may_satisfy(other, key) for other in self.by_id.values()):
                butler.ensure_backoffs(key).failed_starts.record_failure(now, "started workers that cannot run them")

    def on_tasks_reported(self, group: Group, now: float) -> None:
        """Update the idle history of `group`, which has finished or returned tasks."""
        if (allocation := self.by_id.get(group.id)) is None:
            return
        history = allocation.idle_history
        if not allocation.has_reported_tasks:
            allocation.has_reported_tasks = True
            for key in allocation.demand_keys:
                if allocation.butler and _satisfies_demand(group, key):
                    allocation.butler.ensure_backoffs(key).failed_starts.reset()
        if allocation.is_idle and now - history.last_needed_at > MIN_IDLE_TIMEOUT_SECONDS:
            start_times = [worker.busy_since for worker in group.workers if worker.busy_since >= history.last_needed_at]
            history.end_idle_period(min(start_times, default=history.last_needed_at))
        history.last_needed_at, allocation.is_idle = now, _is_idle(group)
        if allocation.is_idle:
            self.schedule_idle_check(allocation, now + MIN_IDLE_TIMEOUT_SECONDS)

    def schedule_idle_check(self, allocation: GroupAllocation, check_at: float) -> None:
        if check_at < allocation.idle_check_at:
            allocation.idle_check_at = check_at
            heappush(self._idle_checks, (check_at, next(self._sequence), allocation))

    @property
    def next_idle_check_at(self) -> float:
        return self._idle_checks[0][0] if self._idle_checks else inf

    def pop_idle_allocations(self, now: float) -> Iterator[GroupAllocation]:
        """Yield the idle allocations whose check is due at `now`. The caller must release or reschedule each."""
        while now >= self.next_idle_check_at:
            check_at, _, allocation = heappop(self._idle_checks)
            if check_at == allocation.idle_check_at:
                allocation.idle_check_at = inf
                if allocation.state is AllocationState.RUNNING and allocation.group and _is_idle(allocation.group):
                    yield allocation

    def on_group_removed(self, group: Group) -> None:
        if (allocation := self.by_id.get(group.id)) and allocation.group is group:
            allocation.group = None
            if allocation.has_reported_tasks:
                self.release_allocation(allocation)
            else:
                reason = "started a group that ended before it finished a task"
                self.fail_allocation(allocation, reason, self._last_planned_at)

    # Releasing.

    def release_allocation(self, allocation: GroupAllocation) -> None:
        """Drain the group of `allocation`, and queue its release at its Butler, or at all if that is unknown."""
        if allocation.state is not AllocationState.RELEASING:
            self._set_state(allocation, AllocationState.RELEASING)
            allocation.pending_releases = [allocation.butler] if allocation.butler else list(self._butlers)
        if allocation.group:
            allocation.group.is_draining = True
            self._workers.refresh_group(allocation.group)

    def plan_release_calls(self, now: float, *, is_request_in_flight: bool) -> list[ReleaseCall]:
        """Return the release calls that are due at `now`, with at most one in flight per Butler.

        If `is_request_in_flight`, groups of an unknown Butler wait, because the response may identify it.
        """
        self._last_planned_at = now
        due_allocations: dict[Butler, list[GroupAllocation]] = {}
        for allocation in self._releasing:
            if allocation.butler is None and is_request_in_flight:
                continue
            for butler in allocation.pending_releases:
                if butler not in allocation.release_backoffs or now >= allocation.release_backoffs[butler].retry_at:
                    due_allocations.setdefault(butler, []).append(allocation)
                if not _has_release_failed(allocation, butler):
                    break  # the next Butler is called once this one has responded
        calls = []
        for butler, allocations in due_allocations.items():
            if not butler.is_release_in_flight:
                butler.is_release_in_flight = True
                batch = allocations[:MAX_IDS_PER_RELEASE]
                for allocation in batch:
                    allocation.release_backoffs.setdefault(butler, create_backoff())
                calls.append(ReleaseCall(butler, ReleaseRequest([allocation.id for allocation in batch])))
        return calls

    def on_release_ended(self, call: ReleaseCall, error: str, now: float) -> None:
        """Apply the response to `call`. An empty `error` means success."""
        call.butler.is_release_in_flight = False
        for allocation in filter(None, map(self.by_id.get, call.body.worker_group_ids)):
            if error:
                allocation.release_backoffs[call.butler].record_failure(now, error)
                allocation.reason = allocation.release_backoffs[call.butler].reason
            else:
                allocation.pending_releases.remove(call.butler)
            if all(_has_release_failed(allocation, butler) for butler in allocation.pending_releases):
                self._stop_group(allocation)
            if not allocation.pending_releases:
                self._remove_allocation(allocation)
        if not error:  # the Butler may have capacity again
            for backoffs in call.butler.demand_backoffs.values():
                if not backoffs.is_unsatisfiable:
                    backoffs.refusals.reset()

    def _stop_group(self, allocation: GroupAllocation) -> None:
        if allocation.group:
            self._outbox.send(allocation.group, ShuttingDown(stop_groups=True))

    def _remove_allocation(self, allocation: GroupAllocation) -> None:
        del self.by_id[allocation.id], self._releasing[allocation]
        allocation.statistics.released_histories.append(allocation.idle_history)
        self._released_ids.put(allocation.id, True)
        self._released_ids.evict()


def expand_butler_tags(tags: list[str] | None) -> frozenset[str]:
    """Return every tag that `tags` satisfy. A Butler's tags are only a hint, so an invalid one is not an error."""
    return expand_tag_prefixes(tag.strip().lower() for tag in tags or ())


def _is_idle(group: Group) -> bool:
    return not any(worker.tasks for worker in group.workers)


def _has_release_failed(allocation: GroupAllocation, butler: Butler) -> bool:
    return butler in allocation.release_backoffs and allocation.release_backoffs[butler].failure_count > 0


def _satisfies_demand(group: Group, key: DemandKey) -> bool:
    requirements = TaskRequirements(key.runtime, key.tags, key.preferred_tags, 0)
    return any(worker_class.satisfies(requirements) for worker_class in {each.base_class for each in group.workers})


def _may_satisfy(allocation: GroupAllocation, key: DemandKey) -> bool:
    return (
        _satisfies_demand(allocation.group, key) if allocation.group else allocation.state is AllocationState.STARTING
    )


def _compute_connect_timeout(butler: Butler, keys: tuple[DemandKey, ...]) -> float:
    """Return the seconds that a group of `butler` for `keys` has to connect.

    They double after each failed start, or a pool that is slower than the Butler's others could never succeed.
    """
    seconds = CONNECT_TIMEOUT_FACTOR * butler.max_startup_seconds or MAX_CONNECT_TIMEOUT_SECONDS
    failure_count = max((butler.ensure_backoffs(key).failed_starts.failure_count for key in keys), default=0)
    return min(max(seconds, MIN_CONNECT_TIMEOUT_SECONDS), MAX_CONNECT_TIMEOUT_SECONDS) * 2.0 ** min(failure_count, 8)

"""Selects the pools and groups that serve one `/request` call, and builds the response. No I/O and no clock."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from scaler.butler.group_sizing import (
    GroupShape,
    can_serve,
    get_max_workers,
    get_mismatch_reason,
    get_worker_tags,
    make_shape,
    match_preferred_tags,
)
from scaler.butler.pool_state import GroupRecord, PoolState
from scaler.butler.provisioner import make_worker_ids
from scaler.protocol.webhooks import Demand, Refusal, WorkerGroup, WorkerResponse
from scaler.tags import parse_tags


@dataclass(eq=False)
class _DemandProgress:
    """One demand of the request, and the number of workers assigned to it so far."""

    demand: Demand
    pool_states: list[PoolState]  # the pools that match the demand, in file order
    assigned_workers: int = 0

    @property
    def missing_workers(self) -> int:
        return (self.demand.count if self.demand.workers is None else self.demand.workers) - self.assigned_workers


@dataclass(eq=False)
class _PlannedGroup:
    """A group in the response, and the demand that it was started for."""

    progress: _DemandProgress
    pool_state: PoolState
    group: GroupRecord
    shape: GroupShape
    spare_workers: int = 0


class RequestPlanner:
    """Plans groups for `demands` across `pool_states`.

    Group ids derive from `idempotency_key`, so a retried request gets the same groups, even after a Butler restart.
    """

    def __init__(self, idempotency_key: str, demands: Sequence[Demand], pool_states: Sequence[PoolState]) -> None:
        self._idempotency_key = idempotency_key
        self._pool_states = pool_states
        self._demands = []
        for demand in demands:
            demand = replace(demand, tags=list(parse_tags(demand.tags)), prefer=list(parse_tags(demand.prefer)))
            matching = [state for state in pool_states if not get_mismatch_reason(state.provisioner, demand)]
            self._demands.append(_DemandProgress(demand, matching))
        # The most constrained demands go first, so that untagged tasks do not fill the only GPU pool.
        self._demands.sort(key=lambda progress: (len(progress.pool_states), -len(progress.demand.tags)))
        self._requested_tags = list(dict.fromkeys(tag for progress in self._demands for tag in progress.demand.tags))
        self._planned_groups: list[_PlannedGroup] = []
        self._next_index: Counter[PoolState] = Counter()

    @property
    def is_listing_pending(self) -> bool:
        return any(state.is_first_listing_pending for progress in self._demands for state in progress.pool_states)

    @property
    def has_pending_commands(self) -> bool:
        return any(planned.group.has_pending_command for planned in self._planned_groups)

    @property
    def has_failures(self) -> bool:
        return not all(planned.group.is_desired for planned in self._planned_groups)

    def allocate_groups(self, now: float) -> None:
        """Start groups at `now` for the missing workers. A repeated call replaces failed groups from the next pool."""
        self._planned_groups = [planned for planned in self._planned_groups if planned.group.is_desired]
        for progress in self._demands:
            progress.assigned_workers = 0
        for planned in self._planned_groups:
            planned.spare_workers = planned.shape.worker_count
            _assign_workers(planned.progress, planned)
        for progress in self._demands:
            for pool_state in _rank_pools(progress, now):
                self._allocate_from_pool(pool_state, progress, now)

    def build_response(self, now: float) -> WorkerResponse:
        """Return the planned groups, and a refusal with its reason at `now` for each demand that has no workers."""
        groups = [
            WorkerGroup(
                planned.group.id,
                make_worker_ids(planned.group.id, planned.shape.worker_count),
                get_worker_tags(planned.pool_state.provisioner, planned.shape),
                planned.pool_state.provisioner.backend.startup_deadline_seconds,
            )
            for planned in self._planned_groups
        ]
        unserved = [
            progress
            for progress in self._demands
            if not progress.assigned_workers and (progress.missing_workers or not progress.pool_states)
        ]
        return WorkerResponse(groups, [self._build_refusal(progress, now) for progress in unserved])

    def _allocate_from_pool(self, pool_state: PoolState, progress: _DemandProgress, now: float) -> None:
        """Assign the spare workers planned in `pool_state` to `progress`, then start groups for the remainder."""
        for planned in self._planned_groups:
            has_spare_workers = planned.pool_state is pool_state and planned.spare_workers > 0
            if has_spare_workers and can_serve(pool_state.provisioner, planned.shape, progress.demand):
                _assign_workers(progress, planned)
        if progress.missing_workers <= 0:
            return
        shape = self._choose_shape(pool_state, progress)
        while progress.missing_workers > 0 and (group := self._find_or_start_group(pool_state, shape, now)):
            self._planned_groups.append(_PlannedGroup(progress, pool_state, group, shape, shape.worker_count))
            _assign_workers(progress, self._planned_groups[-1])

    def _choose_shape(self, pool_state: PoolState, progress: _DemandProgress) -> GroupShape:
        """Return the group shape in `pool_state` for `progress`'s required tags and its satisfiable preferred tags."""
        provisioner, demand = pool_state.provisioner, progress.demand
        tags = list(demand.tags)
        for preferred_tag, is_satisfied in zip(demand.prefer, match_preferred_tags(provisioner, demand), strict=True):
            # A preferred tag may reduce the workers per group, but only if the pool can still supply all of them.
            worker_count = get_max_workers(provisioner, [*tags, preferred_tag])
            has_capacity = worker_count * pool_state.free_capacity >= progress.missing_workers
            if is_satisfied and (has_capacity or worker_count == get_max_workers(provisioner, tags)):
                tags.append(preferred_tag)
        return make_shape(provisioner, get_max_workers(provisioner, tags), [*tags, *self._requested_tags])

    def _find_or_start_group(self, pool_state: PoolState, shape: GroupShape, now: float) -> GroupRecord | None:
        """Return the group for the request's next id in `pool_state`, starting it with `shape` unless it exists.

        Return None if the pool cannot start a group at `now`.
        """
        while True:
            seed = f"{self._idempotency_key} {self._next_index[pool_state]}"
            group_id = pool_state.provisioner.scope.make_group_id(seed)
            existing = pool_state.groups.get(group_id)
            if existing is None and pool_state.get_unavailable_reason(now):
                return None
            self._next_index[pool_state] += 1
            if existing is None or existing.is_desired:
                return existing or pool_state.start_group(group_id, shape, now)

    def _build_refusal(self, progress: _DemandProgress, now: float) -> Refusal:
        """Return the refusal for `progress`, with each candidate pool's reason at `now`."""
        demand = progress.demand
        reasons = []
        for pool_state in progress.pool_states or self._pool_states:
            reason = get_mismatch_reason(pool_state.provisioner, demand) or pool_state.get_unavailable_reason(now)
            reasons.append(f"pool {pool_state.provisioner.pool.name} {reason or 'failed'}")
        return Refusal(demand.tags, "; ".join(reasons), never=not progress.pool_states, runtime=demand.runtime)


def _rank_pools(progress: _DemandProgress, now: float) -> list[PoolState]:
    """Sort the pools of `progress` by absence of recent failures at `now`, preferred tags matched, and file order."""
    return sorted(
        progress.pool_states,
        key=lambda state: (not state.is_deprioritized(now), match_preferred_tags(state.provisioner, progress.demand)),
        reverse=True,
    )


def _assign_workers(progress: _DemandProgress, planned: _PlannedGroup) -> None:
    """Assign spare workers of `planned` to `progress`, up to the number that it is missing."""
    worker_count = min(progress.missing_workers, planned.spare_workers)
    progress.assigned_workers += worker_count
    planned.spare_workers -= worker_count

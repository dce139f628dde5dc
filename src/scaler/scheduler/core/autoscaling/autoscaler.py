"""Compares queued demand with the running and starting groups, and plans the calls to Butlers."""

from collections import Counter, deque
from collections.abc import Sequence
from itertools import count
from math import inf

from scaler.protocol.status import ButlerCallStatus
from scaler.protocol.values import FailureKind, create_failure
from scaler.protocol.webhooks import Demand, WorkerGroup, WorkerRequest, WorkerResponse
from scaler.scheduler.core.autoscaling.allocations import AllocationTable, expand_butler_tags
from scaler.scheduler.core.autoscaling.durations import DurationEstimator
from scaler.scheduler.core.autoscaling.policy import IdleGroup, Load, Policy
from scaler.scheduler.core.autoscaling.records import (
    MAX_REASON_LENGTH,
    Butler,
    ButlerCall,
    ButlerResponse,
    DemandKey,
    GroupAllocation,
    ListCall,
    ListFailed,
    ListSucceeded,
    ReleaseCompleted,
    RequestCall,
    RequestFailed,
    RequestSucceeded,
)
from scaler.scheduler.core.commands import Outbox
from scaler.scheduler.core.placement.explain import explain_no_worker
from scaler.scheduler.core.placement.workers import WorkerPool
from scaler.scheduler.core.state import QUEUED, ClusterState, Group, TaskRequirements
from scaler.scheduler.core.transitions import Transitions

AUTOSCALER_INTERVAL_SECONDS = 0.1  # small compared with any start-up time
SAMPLE_INTERVAL_SECONDS = 0.5  # sampling the running tasks visits every worker
DEFAULT_STARTUP_SECONDS = 10.0  # until a start-up has been measured: between that of a process and that of a VM
MIN_STARTUP_SECONDS = 0.1
ADOPTED_IDLE_TIMEOUT_SECONDS = 10.0  # for a group from before a restart, whose clients may reconnect later
STARTING_LIST_INTERVAL_SECONDS = 1.0  # while one of the Butler's groups is starting
LIST_INTERVAL_SECONDS = 5.0
UNSUPPORTED_LIST_INTERVAL_SECONDS = 300.0  # for a Butler that seems to have no such endpoint
PERMANENT_REFUSAL_SECONDS = 10.0  # then the Butler is asked again, because its pools may have changed
MAX_LOGGED_CALLS = 50


class Autoscaler:
    def __init__(
        self,
        butler_urls: Sequence[str],
        responsiveness: float,
        state: ClusterState,
        outbox: Outbox,
        workers: WorkerPool,
        transitions: Transitions,
    ) -> None:
        self.butlers = [Butler(url) for url in butler_urls]
        self.policy = Policy(responsiveness)
        self.allocations = AllocationTable(self.butlers, workers, outbox)
        self.recent_calls: deque[ButlerCallStatus] = deque(maxlen=MAX_LOGGED_CALLS)
        self.is_shutting_down = False
        self._state = state
        self._index = workers.index
        self._transitions = transitions
        self._pending_request: RequestCall | None = None  # at most one is in flight
        self._durations = DurationEstimator()
        self._sample_at = -inf
        self._request_numbers = count(1)
        self._queued_keys: set[DemandKey] = set()

    def on_group_joined(self, group: Group, now: float) -> None:
        if self.butlers:
            self.allocations.on_group_joined(group, now, is_request_in_flight=self._pending_request is not None)

    def plan_calls(self, now: float, *, is_paused: bool) -> list[ButlerCall]:
        """Return the calls that are due at `now`. While dispatching `is_paused`, demand is not evaluated."""
        calls: list[ButlerCall] = []
        if self.is_shutting_down:
            for allocation in list(self.allocations.by_id.values()):
                self.allocations.release_allocation(allocation)
        else:
            if not is_paused:
                calls += self._reconcile_demand(now)
            calls += self._plan_list_calls(now)
        is_request_in_flight = self._pending_request is not None
        return [*calls, *self.allocations.plan_release_calls(now, is_request_in_flight=is_request_in_flight)]

    def on_response(self, response: ButlerResponse, now: float) -> None:
        butler = response.call.butler
        match response:
            case RequestSucceeded(request, worker_response):
                self._pending_request = None
                self._on_request_succeeded(request, worker_response, now)
            case RequestFailed(request, error, is_response_lost):
                self._pending_request = None
                butler.unacknowledged_request = request if is_response_lost else None
                butler.request_backoff.record_failure(now, error)
            case ReleaseCompleted(release, error):
                self.allocations.on_release_ended(release, error, now)
            case ListSucceeded(call, listing):
                butler.supports_listing = True
                self.allocations.on_groups_listed(butler, listing.worker_groups, call.created_at, now)
                is_starting = any(allocation.butler is butler for allocation in self.allocations.starting)
                butler.list_at = now + (STARTING_LIST_INTERVAL_SECONDS if is_starting else LIST_INTERVAL_SECONDS)
            case ListFailed(_, is_supported):
                is_supported = is_supported or butler.supports_listing
                butler.list_at = now + (LIST_INTERVAL_SECONDS if is_supported else UNSUPPORTED_LIST_INTERVAL_SECONDS)

    def _plan_list_calls(self, now: float) -> list[ListCall]:
        due_butlers = [butler for butler in self.butlers if butler.list_at is not None and now >= butler.list_at]
        for butler in due_butlers:
            butler.list_at = None
        return [ListCall(butler, now) for butler in due_butlers]

    # Scaling up.

    def _reconcile_demand(self, now: float) -> list[RequestCall]:
        """Release surplus groups and fail unsatisfiable tasks. Return a request for the missing workers, if any."""
        requirements_by_key: dict[DemandKey, list[TaskRequirements]] = {}
        for requirements in self._index.requirements.values():
            if requirements.demand:
                requirements_by_key.setdefault(DemandKey.from_requirements(requirements), []).append(requirements)
        if requirements_by_key and now >= self._sample_at:
            self._sample_at = now + SAMPLE_INTERVAL_SECONDS
            self._durations.sample_running_tasks(self._state.list_workers(), now)
        starting = list(self.allocations.starting)
        for allocation in starting:
            if allocation.requested_at is None:
                allocation.demand_keys = tuple(key for key in requirements_by_key if allocation.tags >= set(key.tags))
        loads = {
            key: self._measure_load(key, requirements, starting, now)
            for key, requirements in requirements_by_key.items()
        }
        self._queued_keys = set(loads)
        targets = {key: self.policy.compute_additional_workers(load) for key, load in loads.items()}
        incoming = _distribute_workers(starting, targets, {key: load.queued_count for key, load in loads.items()}, now)
        self._release_surplus(now)
        for key, all_requirements in requirements_by_key.items():
            if not incoming[key] and all(butler.has_refused_permanently(key, now) for butler in self.butlers):
                self._fail_unsatisfiable_tasks(all_requirements)
        deficits = {
            key: Demand(
                list(key.tags), load.queued_count - incoming[key], deficit, list(key.preferred_tags), key.runtime
            )
            for key, load in loads.items()
            if (deficit := targets[key] - incoming[key]) > 0
        }
        if self._pending_request is None and (request := self._create_request(deficits, now)):
            self._pending_request = request
            return [request]
        return []

    def _measure_load(
        self, key: DemandKey, all_requirements: list[TaskRequirements], starting: list[GroupAllocation], now: float
    ) -> Load:
        """Return and record the load for `key`, from the queues of `all_requirements`.

        The ages of `starting` groups bound an unmeasured start-up time.
        """
        statistics = self.allocations.ensure_statistics(key)
        if (startup_seconds := statistics.startup_seconds) is None:
            ages = [now - at for each in starting if (at := each.requested_at) is not None and key in each.demand_keys]
            overall_seconds = self.allocations.overall_statistics.startup_seconds
            startup_seconds = max([overall_seconds or DEFAULT_STARTUP_SECONDS, *ages])
        startup_seconds = max(startup_seconds, MIN_STARTUP_SECONDS)
        queues = [queue for requirements in all_requirements for queue in requirements.queues.values()]
        default_seconds = self.policy.get_default_task_seconds(startup_seconds)
        load = Load(
            queued_count=sum(requirements.demand for requirements in all_requirements),
            worker_count=all_requirements[0].worker_count,
            task_seconds=self._durations.estimate_mean_seconds(queues, default_seconds),
            startup_seconds=startup_seconds,
            group_size=statistics.group_size,
        )
        statistics.record_load(load, is_new_burst=key not in self._queued_keys)
        return load

    def _create_request(self, deficits: dict[DemandKey, Demand], now: float) -> RequestCall | None:
        """Return a request to the first Butler that is not backing off for all of `deficits`."""
        for butler in self.butlers:
            if butler.unacknowledged_request and deficits.keys().isdisjoint(
                butler.unacknowledged_request.worker_counts
            ):
                butler.unacknowledged_request = None
        for butler in self.butlers:
            demands = {key: demand for key, demand in deficits.items() if butler.is_available(key, now)}
            if demands and now >= butler.request_backoff.retry_at:
                counts = {key: demand.workers or 0 for key, demand in demands.items()}
                body = WorkerRequest(list(demands.values()))
                return butler.unacknowledged_request or RequestCall(
                    butler, next(self._request_numbers), counts, body, now
                )
        return None

    def _on_request_succeeded(self, call: RequestCall, response: WorkerResponse, now: float) -> None:
        butler, requested_counts = call.butler, call.worker_counts
        refusals = {
            key: refusal
            for refusal in response.refusals
            for key in requested_counts
            if set(refusal.tags) == set(key.tags) and refusal.runtime in (None, key.runtime)
        }
        # A group without tags may be for any entry. The entry with the most tags is the likeliest cause of its start.
        keys = sorted((key for key in requested_counts if key not in refusals), key=lambda key: -len(key.tags))
        allocations = [
            allocation
            for grant in response.worker_groups
            if (allocation := self.allocations.on_group_granted(grant, _match_keys(grant, keys), call, now))
        ]
        granted_counts = _distribute_workers(allocations, requested_counts, requested_counts, now)
        butler.unacknowledged_request = None
        butler.request_backoff.reset()
        for key, requested_count in requested_counts.items():
            backoffs, refusal = butler.ensure_backoffs(key), refusals.get(key)
            backoffs.is_unsatisfiable = refusal is not None and refusal.never
            if granted_counts[key] >= requested_count:
                backoffs.refusals.reset()
            elif refusal:
                backoffs.refusals.record_failure(now, f"says: {refusal.reason}"[-MAX_REASON_LENGTH:])
            else:
                backoffs.refusals.record_failure(now, "" if granted_counts[key] else "started no group for them")
            if backoffs.is_unsatisfiable:
                backoffs.refusals.retry_at = now + PERMANENT_REFUSAL_SECONDS
        for allocation in allocations:
            if allocation.worker_count:
                self.allocations.record_startup(allocation, now)
            else:
                self.allocations.fail_allocation(allocation, "started a group with no workers", now)
        if allocations and butler.list_at is not None and butler.supports_listing:
            butler.list_at = min(butler.list_at, now + STARTING_LIST_INTERVAL_SECONDS)

    def _fail_unsatisfiable_tasks(self, all_requirements: list[TaskRequirements]) -> None:
        for requirements in all_requirements:
            # A disconnected group may reconnect, and a draining one still runs its tasks' children.
            if any(worker.base_class.satisfies(requirements) for worker in self._state.list_workers()):
                return
            reasons = [explain_no_worker(requirements, self._index.worker_classes.values())]
            reasons += self.explain_requests(requirements)
            failure = create_failure(FailureKind.NO_WORKER, f"the task can never start: {'; '.join(reasons)}")
            for task in [
                task for queue in requirements.queues.values() for task in queue.tasks if task.state is QUEUED
            ]:
                self._transitions.resolve_object(task.result, failure)

    # Scaling down.

    def _release_surplus(self, now: float) -> None:
        table = self.allocations
        for allocation in list(table.starting):
            if allocation.is_pinned:
                if now >= allocation.connect_deadline:
                    allocation.worker_count = 0  # it is kept, but no longer counts toward demand
            elif now >= allocation.connect_deadline:
                table.fail_allocation(allocation, "started a group that did not connect in time", now)
            elif (
                now > allocation.idle_history.last_needed_at
                and now >= self._compute_release_time(allocation)
                and not self._may_be_in_pending_response(allocation)
            ):
                table.release_allocation(allocation)
        for allocation in table.pop_idle_allocations(now):
            if now < (release_at := self._compute_release_time(allocation)):
                table.schedule_idle_check(allocation, release_at)
            elif allocation.is_pinned or self._may_be_in_pending_response(allocation):
                table.schedule_idle_check(allocation, now + STARTING_LIST_INTERVAL_SECONDS)
            elif not allocation.has_reported_tasks and self._queued_keys.issuperset(allocation.demand_keys):
                table.fail_allocation(allocation, "started workers that cannot run them", now)
            else:
                table.release_allocation(allocation)

    def _may_be_in_pending_response(self, allocation: GroupAllocation) -> bool:
        return allocation.requested_at is None and self._pending_request is not None

    def _compute_release_time(self, allocation: GroupAllocation) -> float:
        statistics, history = allocation.statistics, allocation.idle_history
        if allocation.requested_at is None:
            return history.last_needed_at + ADOPTED_IDLE_TIMEOUT_SECONDS
        overall_seconds = self.allocations.overall_statistics.startup_seconds
        startup_seconds = allocation.startup_seconds or statistics.startup_seconds or overall_seconds or 0
        worker_count, running_ids = max(1, allocation.worker_count), statistics.running_group_ids
        group = IdleGroup(
            worker_count=worker_count,
            other_worker_count=worker_count * (len(running_ids) - (allocation.id in running_ids)),
            startup_seconds=max(startup_seconds, MIN_STARTUP_SECONDS),
            idle_periods_seconds=history.periods_seconds,
            burst_size=statistics.burst_size,
            task_seconds=statistics.task_seconds,
        )
        return history.last_needed_at + self.policy.compute_idle_timeout(group)

    # Reporting and pruning.

    def explain_requests(self, requirements: TaskRequirements) -> list[str]:
        """Describe the state of the requests for `requirements`. Times are omitted: each change is a new warning."""
        key, pending_request = DemandKey.from_requirements(requirements), self._pending_request
        parts = []
        if starting := [allocation for allocation in self.allocations.starting if key in allocation.demand_keys]:
            subject = "a group is" if len(starting) == 1 else f"{len(starting)} groups are"
            reason = next((f" ({allocation.reason})" for allocation in starting if allocation.reason), "")
            parts.append(f"{subject} still starting{reason}")
        for butler in self.butlers:
            parts += [f"the Butler at {butler.url} {error}" for error in butler.list_errors(key)]
        if not parts and pending_request and key in pending_request.worker_counts:
            parts.append(f"the Butler at {pending_request.butler.url} has yet to answer")
        return parts

    def prune_unused(self) -> None:
        """Remove the back-offs of demand keys that no longer have tasks."""
        used_keys = {DemandKey.from_requirements(requirements) for requirements in self._index.requirements.values()}
        for butler in self.butlers:
            butler.demand_backoffs = {key: each for key, each in butler.demand_backoffs.items() if key in used_keys}


def _match_keys(grant: WorkerGroup, keys: list[DemandKey]) -> tuple[DemandKey, ...]:
    """Return those of `keys` that the tags of `grant` satisfy, or all if none, since workers may detect more tags."""
    tags = expand_butler_tags(grant.tags)
    return tuple([key for key in keys if grant.tags is None or tags.issuperset(key.tags)] or keys)


def _distribute_workers(
    allocations: list[GroupAllocation], targets: dict[DemandKey, int], queued_counts: dict[DemandKey, int], now: float
) -> Counter[DemandKey]:
    """Return how many workers of `allocations` each key gets: first up to `targets`, then up to `queued_counts`.

    Each allocation that contributes a worker is marked as needed at `now`.
    """
    worker_counts: Counter[DemandKey] = Counter()
    # A group that matches several keys may turn out to be reserved for one, so it is used last.
    allocations = sorted(allocations, key=lambda allocation: len(allocation.demand_keys))
    spare_counts = [allocation.worker_count for allocation in allocations]
    for limits in (targets, queued_counts):
        for index, allocation in enumerate(allocations):
            for key in allocation.demand_keys:
                if (worker_count := min(spare_counts[index], limits.get(key, 0) - worker_counts[key])) > 0:
                    worker_counts[key] += worker_count
                    spare_counts[index] -= worker_count
                    allocation.idle_history.last_needed_at = max(allocation.idle_history.last_needed_at, now)
    return worker_counts

"""Builds the cluster's status, and warns clients whose tasks no worker can run."""

from collections import Counter
from heapq import nsmallest

from scaler.protocol.messages import Unschedulable
from scaler.protocol.status import (
    ButlerStatus,
    FunctionStatus,
    GroupStatus,
    QueueStatus,
    Sample,
    Status,
    TaskCounts,
    WorkerStatus,
)
from scaler.scheduler.core.autoscaling.autoscaler import Autoscaler
from scaler.scheduler.core.autoscaling.records import AllocationState, GroupAllocation
from scaler.scheduler.core.commands import Outbox
from scaler.scheduler.core.failure_log import FailureLog
from scaler.scheduler.core.object_directory import ObjectDirectory
from scaler.scheduler.core.placement.explain import explain_no_worker
from scaler.scheduler.core.placement.workers import WorkerPool
from scaler.scheduler.core.state import ClusterState, FunctionStatistics, Group, TaskRequirements

WARNING_DELAY_SECONDS = 2.0
# An explanation searches every worker's tags, so these bound how many are computed at a time.
MAX_WARNINGS_PER_TICK = 5
MAX_EXPLAINED_QUEUES = 20


class StatusReporter:
    def __init__(
        self,
        state: ClusterState,
        outbox: Outbox,
        objects: ObjectDirectory,
        workers: WorkerPool,
        failure_log: FailureLog,
        autoscaler: Autoscaler,
    ) -> None:
        self._state = state
        self._outbox = outbox
        self._objects = objects
        self._workers = workers
        self._index = workers.index
        self._failure_log = failure_log
        self._autoscaler = autoscaler

    def get_status(self) -> Status:
        state, autoscaler = self._state, self._autoscaler
        totals, queues, allocations = self._sum_functions(), self._list_queues(), autoscaler.allocations.by_id
        running_counts = Counter(
            task.submission.function.name
            for worker in state.list_workers()
            for task in worker.tasks.values()
            if task.submission
        )
        return Status(
            clients=sum(not session.is_nested for session in state.sessions.values()),
            workers=state.worker_count,
            tasks=TaskCounts(
                blocked=totals.unfinished_count - self._index.queued_count - running_counts.total(),
                queued=sum(queue.queued for queue in queues),
                running=running_counts.total(),
                done=totals.succeeded_count,
                failed=totals.failed_count,
                cancelled=totals.cancelled_count,
            ),
            objects=len(self._objects.records) - totals.unfinished_count,
            stored_bytes=self._objects.stored_bytes,
            queues=queues,
            groups=[
                *(_describe_group(group, allocations.get(group.id)) for group in state.groups.values()),
                *(_describe_allocation(allocation) for allocation in allocations.values() if not allocation.group),
            ],
            butlers=[ButlerStatus(butler.url, butler.request_backoff.reason) for butler in autoscaler.butlers],
            responsiveness=autoscaler.policy.responsiveness,
            butler_calls=list(autoscaler.recent_calls),
            functions=self._list_functions(running_counts),
            failures=self._failure_log.list_failures(state.now),
            scheduler_memory_bytes=state.memory_bytes,
        )

    def get_sample(self) -> Sample:
        """Return the current values of the dashboard's time series."""
        state, totals = self._state, self._sum_functions()
        return Sample(
            at=state.now,
            queued=sum(requirements.demand for requirements in self._index.requirements.values()),
            workers=state.worker_count,
            busy_workers=sum(1 for worker in state.list_workers() if worker.tasks),
            starting_workers=sum(allocation.worker_count for allocation in self._autoscaler.allocations.starting),
            done=totals.succeeded_count,
            failed=totals.failed_count,
            stored_bytes=self._objects.stored_bytes,
            memory_bytes=state.memory_bytes,
        )

    def get_group_states(self) -> dict[str, str]:
        """Return each group's state by its id, including Butlers' groups that are not connected."""
        allocations = self._autoscaler.allocations.by_id
        states = {id: allocation.state.value for id, allocation in allocations.items() if not allocation.group}
        groups = self._state.groups.values()
        return states | {group.id: _get_group_state(group, allocations.get(group.id)) for group in groups}

    def warn_of_unschedulable_tasks(self) -> None:
        """Send the owner of each queue with no eligible worker the reason, whenever it changes."""
        now, due_queues = self._state.now, []
        for queue in self._index.iterate_queues():
            if not queue.queued_count or queue.requirements.worker_count:
                queue.warn_at, queue.last_warning = None, ""
            elif queue.warn_at is None:
                queue.warn_at = now + WARNING_DELAY_SECONDS
            elif now >= queue.warn_at:
                due_queues.append(queue)
        # Queues without a warning go first, and then the least recently checked.
        for queue in nsmallest(MAX_WARNINGS_PER_TICK, due_queues, lambda each: (bool(each.last_warning), each.warn_at)):
            queue.warn_at = now
            if (reason := self._explain_waiting(queue.requirements)) != queue.last_warning:
                queue.last_warning = reason
                self._outbox.send(queue.owner, Unschedulable(f"tasks cannot start: {reason}"))

    def _explain_waiting(self, requirements: TaskRequirements) -> str:
        if requirements.worker_count:
            reason = f"the {requirements.worker_count} workers that can run them are busy"
        elif any(requirements in worker.base_class.requirements for worker in self._workers.expiring_workers):
            reason = "the workers that could run them will reach their time limit before one could finish"
        else:
            reason = explain_no_worker(requirements, self._index.worker_classes.values())
        return "; ".join([reason, *self._autoscaler.explain_requests(requirements)])

    def _sum_functions(self) -> FunctionStatistics:
        totals = FunctionStatistics("all")
        for function in (self._state.evicted_functions, *self._state.functions.values()):
            totals.add_counts(function)
        return totals

    def _list_queues(self) -> list[QueueStatus]:
        """Return the queues with demand: first those with no eligible worker, and the longest first."""
        all_requirements = [each for each in self._index.requirements.values() if each.demand]
        all_requirements.sort(key=lambda each: (bool(each.worker_count), -each.demand))
        queues = []
        for index, requirements in enumerate(all_requirements):
            tags, worker_count = requirements.tags, requirements.worker_count
            is_explained = worker_count or index < MAX_EXPLAINED_QUEUES
            reason = self._explain_waiting(requirements) if is_explained else "no worker can run them"
            queues.append(QueueStatus(tags, requirements.runtime, requirements.demand, worker_count, reason))
        return queues

    def _list_functions(self, running_counts: Counter[str]) -> list[FunctionStatus]:
        """Return one row per function name. `running_counts` has the assigned tasks by name."""
        totals_by_name: dict[str, FunctionStatistics] = {}
        for function in self._state.functions.values():
            totals_by_name.setdefault(function.name, FunctionStatistics(function.name)).add_counts(function)
        return [
            FunctionStatus(
                name=name,
                waiting=totals.unfinished_count - running_counts[name],
                running=running_counts[name],
                done=totals.succeeded_count,
                failed=totals.failed_count,
                cancelled=totals.cancelled_count,
                mean_seconds=totals.measured_seconds / count if (count := totals.measured_call_count) else None,
            )
            for name, totals in totals_by_name.items()
        ]


def _describe_allocation(allocation: GroupAllocation) -> GroupStatus:
    expected_workers = allocation.worker_count if allocation.state is AllocationState.STARTING else 0
    butler_url = allocation.butler.url if allocation.butler else ""
    return GroupStatus(allocation.id, "", allocation.state.value, [], butler_url, expected_workers, allocation.reason)


def _describe_group(group: Group, allocation: GroupAllocation | None) -> GroupStatus:
    workers = [
        WorkerStatus(worker.spec.id, worker.spec.tags, worker.spec.reserved_for, len(worker.tasks))
        for worker in group.workers
    ]
    return GroupStatus(
        group.id,
        group.origin.host,
        _get_group_state(group, allocation),
        workers,
        butler=allocation.butler.url if allocation and allocation.butler else "",
        memory_bytes=group.memory_bytes,
        memory_limit_bytes=group.memory_limit_bytes,
    )


def _get_group_state(group: Group, allocation: GroupAllocation | None) -> str:
    if allocation and allocation.state is AllocationState.RELEASING:
        return allocation.state.value
    return "disconnected" if group.connection is None else "draining" if group.is_draining else "running"

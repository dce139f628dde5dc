"""Handles worker groups' messages, their reconnection and their loss, and decides which tasks are retried."""

from scaler.errors import ProtocolError
from scaler.protocol import messages
from scaler.protocol.messages import Message
from scaler.protocol.values import FailureKind, Id, Stored, Value, create_failure
from scaler.scheduler.core.autoscaling.autoscaler import Autoscaler
from scaler.scheduler.core.commands import Outbox
from scaler.scheduler.core.monitoring.timeline import Timeline
from scaler.scheduler.core.object_directory import ObjectDirectory
from scaler.scheduler.core.placement.time_limits import FULL_LIFETIME_FRACTION
from scaler.scheduler.core.placement.workers import WorkerPool
from scaler.scheduler.core.recovery import Recovery
from scaler.scheduler.core.state import ClusterState, Group, Task, Worker
from scaler.scheduler.core.task_output import OutputForwarder
from scaler.scheduler.core.transitions import Transitions
from scaler.transport.backoff import compute_backoff_seconds

MAX_CRASHES = 3  # of one task: attempts that lost their process, their group or their result
# Drains and reconnections are not a task's fault, but a task that causes them must not rerun forever.
MAX_INTERRUPTIONS = 100
# How long retries wait for a worker other than the one that failed. It doubles with each consecutive failure there.
MIN_AVOID_SECONDS = 1.0
MAX_AVOID_SECONDS = 300.0
INITIAL_PING_COUNT = 3  # sent back to back, to measure a new connection's round trip
MAX_ROUND_TRIP_SAMPLES = 8


class GroupEvents:
    def __init__(
        self,
        state: ClusterState,
        outbox: Outbox,
        objects: ObjectDirectory,
        workers: WorkerPool,
        transitions: Transitions,
        recovery: Recovery,
        output: OutputForwarder,
        autoscaler: Autoscaler,
        timeline: Timeline | None,
    ) -> None:
        self.groups_by_id: dict[str, Group] = {}
        self._state = state
        self._outbox = outbox
        self._objects = objects
        self._workers = workers
        self._transitions = transitions
        self._recovery = recovery
        self._output = output
        self._autoscaler = autoscaler
        self._timeline = timeline

    # Joining and leaving.

    def add_group(self, number: int, hello: messages.GroupHello) -> Group:
        """Create the group that `hello` describes, with the session `number`. It replaces a disconnected namesake."""
        state = self._state
        if previous_group := self.groups_by_id.get(hello.id):
            if previous_group.connection is not None:
                raise ProtocolError(f"a group with the id {hello.id!r} is already connected")
            self.remove_group(previous_group, is_graceful=False)
        group = Group(number, hello.origin, id=hello.id, from_butler=hello.from_butler)
        state.groups[number] = self.groups_by_id[group.id] = group
        if hello.lifetime_seconds > 0:
            group.lifetime_seconds, group.ends_at = hello.lifetime_seconds, state.now + hello.lifetime_seconds
        self._workers.add_workers(group, hello.workers, state.now)
        state.worker_count += len(group.workers)
        if hello.session:
            self._recovery.on_group_reconnected()
        return group

    def on_hello(self, group: Group, hello: messages.GroupHello) -> None:
        """Reconcile the tasks of `group`, which is new or has reconnected, with those that `hello` reports."""
        group.missed_ping_count = 0
        for id, value in hello.reported.items():
            if not value.references:
                self._recover_result(group, id, value)
        for worker in group.workers:
            assigned_ids = dict.fromkeys(hello.assigned.get(worker.index, ()))
            for id in reversed([id for id in worker.tasks if id not in assigned_ids]):
                if task := _take_task(worker, id):
                    self._on_interrupted(task, group, "its assignment or result was lost with a connection")
            for id in assigned_ids:
                self._recover_attempt(worker, id)
            worker.is_prefetch_paused = True
        for owner in hello.owners:
            self._state.groups_by_owner[owner].add(group.number)
        self._autoscaler.on_group_joined(group, self._state.now)
        self._workers.refresh_group(group)
        self._outbox.send(group, messages.Ping(self._state.now))

    def _recover_result(self, group: Group, id: Id, value: Value) -> None:
        """Accept `value`, which `group` sent before it reconnected, unless the task `id` now runs elsewhere."""
        record = self._objects.records.get(id)
        if record is None and self._recovery.is_window_open:
            record = self._recovery.retain_object(id)
        if record is None or record.value:
            return
        if worker := record.producer and record.producer.worker:
            if worker.group is not group:
                return
            _take_task(worker, id)
        self._transitions.resolve_object(record, value)

    def _recover_attempt(self, worker: Worker, id: Id) -> None:
        """Adopt the attempt of the task `id` that the reconnected `worker` still has, or cancel it if it is stale."""
        record = self._objects.records.get(id)
        if record is None and self._recovery.is_window_open:
            record = self._recovery.retain_object(id)
        task = self._transitions.ensure_producer(record) if record and not record.value else None
        if task and task.worker is worker:
            return
        if task is None or task.worker or (task.retry_state and task.retry_state.has_lost_children):
            self._transitions.cancel_attempt(id, worker)
        else:
            self._transitions.adopt_attempt(task, worker)

    def remove_group(self, group: Group, *, is_graceful: bool) -> None:
        """Remove the disconnected `group`, and requeue its tasks.

        Unless `is_graceful` or it was draining, one of them may have killed it. They then run isolated, so that the
        next loss has a single suspect, and only then does it count as a crash.
        """
        is_graceful = is_graceful or group.is_draining
        for worker in group.workers:
            for index, id in reversed(list(enumerate(worker.tasks))):
                if not (task := _take_task(worker, id)):
                    continue
                if is_graceful and index == 0:  # the others had not started
                    self._on_interrupted(task, group, "its worker group left")
                elif is_graceful:
                    self._transitions.requeue_task(task)
                elif task.ensure_retry_state().run_isolated:
                    self._on_crash(task, group, FailureKind.WORKER_DIED, "its worker group was lost")
                else:
                    task.ensure_retry_state().run_isolated = True
                    self._transitions.requeue_task(task)
        self._workers.refresh_group(group)
        self._state.worker_count -= len(group.workers)
        group.workers = []
        del self._state.groups[group.number], self.groups_by_id[group.id]
        self._autoscaler.allocations.on_group_removed(group)

    def on_close_session(self, group: Group) -> None:
        """Remove `group`. Outlasting its whole lifetime is a crash, or groups would be started for a task forever."""
        cause = f"it was still running at its group's time limit of {group.lifetime_seconds:.0f} seconds"
        for worker in group.workers:
            had_full_lifetime = self._state.now - worker.busy_since >= FULL_LIFETIME_FRACTION * group.lifetime_seconds
            if worker.tasks and had_full_lifetime and (task := _take_task(worker, next(iter(worker.tasks)))):
                self._on_crash(task, group, FailureKind.WORKER_DIED, cause)
        self.remove_group(group, is_graceful=True)

    # Messages.

    def on_message(self, group: Group, message: Message) -> None:
        group.missed_ping_count = 0
        match message:
            case messages.TasksFinished():
                self._on_tasks_finished(_get_worker(group, message.worker), message)
            case messages.TasksReturned():
                self._on_tasks_returned(_get_worker(group, message.worker), message.ids)
            case messages.Output():
                self._output.forward_output(message)
            case messages.Ping(sent_at):
                samples = [*group.round_trips_seconds, max(0, self._state.now - sent_at)]
                group.round_trips_seconds = samples[-MAX_ROUND_TRIP_SAMPLES:]
                self._workers.update_prefetch_horizon(group)
                if len(samples) < INITIAL_PING_COUNT:
                    self._outbox.send(group, messages.Ping(self._state.now))
            case messages.StoreLatency(seconds):
                group.store_latency_seconds = seconds
                self._workers.refresh_group(group)
            case messages.MemoryUse():
                group.memory_bytes, group.memory_limit_bytes = message.used_bytes, message.limit_bytes
            case messages.Draining():
                group.is_draining = True
                self._workers.refresh_group(group)
            case _:
                raise ProtocolError(f"a group may not send {type(message).__name__}")
        if group.from_butler and type(message) in (messages.TasksFinished, messages.TasksReturned):
            self._autoscaler.allocations.on_tasks_reported(group, self._state.now)

    def _on_tasks_finished(self, worker: Worker, report: messages.TasksFinished) -> None:
        tasks, inline_results = worker.tasks, []
        initial_count = len(tasks)
        first_task = tasks.get(next(iter(report.values), 0))
        if first_task and first_task.submission:
            if report.seconds > 0:
                first_task.submission.function.record_duration(len(report.values), report.seconds)
            if self._timeline:
                self._timeline.record_batch(worker, first_task.submission.function, report)
        for id, value in report.values.items():
            task = tasks.pop(id, None)  # `_take_task`, inlined
            if task is None or task.worker is not worker:
                self._objects.discard_result(value, worker.group)
                continue
            if worker.waiting_parents:
                worker.waiting_parents.pop(id, None)
            if value.failure is None and type(value.data) is bytes and not value.references:
                inline_results.append((task.result, value))
                continue
            if type(value.data) is Stored:
                task.result.replicas = {worker.group: None}
            if value.failure:
                self._on_failure(task, worker, value)
            elif value.references and not {record.id for record in task.result.pinned_objects}.issuperset(
                value.references
            ):
                self._objects.discard_result(value, worker.group)
                cause = "it returned a future or a reference whose object was cleared, or lost with a connection"
                self._on_crash(task, worker.group, FailureKind.MISSING, cause)
            else:
                worker.consecutive_failure_count = 0
                self._transitions.resolve_object(task.result, value)
        if inline_results:
            worker.consecutive_failure_count = 0
            inline_results.reverse()
            self._transitions.resolve_objects(inline_results)
        if tasks:
            worker.backlog_seconds *= len(tasks) / initial_count
        self._workers.refresh_worker(worker)

    def _on_tasks_returned(self, worker: Worker, ids: list[Id]) -> None:
        """Requeue the unstarted tasks `ids`. `worker` is behind schedule, so their duration estimates are reset."""
        worker.is_prefetch_paused = True
        for id in reversed(ids):
            if task := _take_task(worker, id):
                if task.submission:
                    task.submission.function.estimated_seconds = None
                self._transitions.requeue_task(task)
        self._workers.refresh_worker(worker)

    # Retries.

    def _on_failure(self, task: Task, worker: Worker, value: Value) -> None:
        """Retry or fail `task`, whose attempt on `worker` has ended with the failure `value`."""
        assert value.failure
        group, kind, message = worker.group, value.failure.kind, value.failure.message
        error_count = task.retry_state.error_count if task.retry_state else 0
        # A placeholder's limit is unknown until its client resubmits it.
        has_retries = task.submission is None or error_count < task.submission.max_retries
        if kind is FailureKind.CANCELLED:  # the cancellation was meant for an earlier attempt
            self._objects.discard_result(value, group)
            self._on_interrupted(task, group, "its worker group stopped it")
        elif kind is FailureKind.PROCESS_DIED:
            self._avoid_worker(task, worker)
            self._on_crash(task, group, kind, message)
        elif has_retries and kind is not FailureKind.MISSING:
            task.ensure_retry_state().error_count += 1
            self._avoid_worker(task, worker)
            self._objects.discard_result(value, group)
            self._transitions.requeue_task(task)
        elif kind is FailureKind.TIMEOUT:
            failure = create_failure(kind, f"{_get_function_name(task)} on {group.origin.host} {message}")
            self._transitions.resolve_object(task.result, failure)
        else:
            self._transitions.resolve_object(task.result, value)

    def _avoid_worker(self, task: Task, worker: Worker) -> None:
        """Make the retries of `task` prefer workers other than `worker`."""
        retry_state = task.ensure_retry_state()
        if worker not in retry_state.failed_workers:
            retry_state.failed_workers += (worker,)
        worker.consecutive_failure_count += 1
        worker.avoid_seconds = compute_backoff_seconds(
            worker.consecutive_failure_count, MIN_AVOID_SECONDS, MAX_AVOID_SECONDS
        )
        worker.extend_avoidance(self._state.now)

    def _on_crash(self, task: Task, group: Group, kind: FailureKind, cause: str) -> None:
        retry_state = task.ensure_retry_state()
        retry_state.crash_count += 1
        self._requeue_or_fail(task, retry_state.crash_count, MAX_CRASHES, group, kind, cause)

    def _on_interrupted(self, task: Task, group: Group, cause: str) -> None:
        retry_state = task.ensure_retry_state()
        retry_state.interruption_count += 1
        kind = FailureKind.WORKER_DIED
        self._requeue_or_fail(task, retry_state.interruption_count, MAX_INTERRUPTIONS, group, kind, cause)

    def _requeue_or_fail(
        self, task: Task, attempt_count: int, limit: int, group: Group, kind: FailureKind, cause: str
    ) -> None:
        """Requeue `task` if `attempt_count` is below `limit`. Otherwise fail it with `kind`, `group` and `cause`."""
        if attempt_count < limit:
            self._transitions.requeue_task(task)
            return
        summary = f"{_get_function_name(task)} failed after {attempt_count} attempts, the last on {group.origin.host}"
        self._transitions.resolve_object(task.result, create_failure(kind, f"{summary}: {cause}"))


def _take_task(worker: Worker, id: Id) -> Task | None:
    """Remove the task `id` from `worker`. Return it if that was its current attempt; it then needs a transition."""
    task = worker.tasks.pop(id, None)
    worker.waiting_parents.pop(id, None)
    return task if task and task.worker is worker else None


def _get_worker(group: Group, index: int) -> Worker:
    if not 0 <= index < len(group.workers):
        raise ProtocolError(f"the group {group.id!r} has no worker {index}")
    return group.workers[index]


def _get_function_name(task: Task) -> str:
    return task.submission.function.name if task.submission else "the task"

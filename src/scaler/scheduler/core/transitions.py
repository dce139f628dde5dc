"""The task state machine. No other module writes a task's `state`, `attempt` or `worker`.

    PLACEHOLDER -> WAITING -> QUEUED -> ASSIGNED -> SUCCEEDED, FAILED or CANCELLED

A submitted task starts at WAITING or QUEUED. An attempt that is lost or retried moves it back from ASSIGNED. After a
reconnection, a group may reveal that it runs or has finished a task in any unfinished state. A task ends when its
result object gets a value. Failures cascade through dependency chains of any length, so nothing here recurses.
"""

from collections import deque

from scaler.protocol.values import CANCELLED, Call, FailureKind, Id, Value
from scaler.scheduler.core.commands import Outbox
from scaler.scheduler.core.failure_log import FailureLog
from scaler.scheduler.core.object_directory import MISSING, ObjectDirectory
from scaler.scheduler.core.ownership import Ownership, get_input_ids
from scaler.scheduler.core.placement.workers import WorkerPool
from scaler.scheduler.core.state import (
    ASSIGNED,
    QUEUED,
    SUCCEEDED,
    ClusterState,
    ObjectRecord,
    ReadyQueue,
    Session,
    Submission,
    Task,
    TaskState,
    Worker,
)

MAX_LOGGED_TRANSITIONS = 4096

PLACEHOLDER, WAITING = TaskState.PLACEHOLDER, TaskState.WAITING
_FINAL_STATES = {SUCCEEDED, TaskState.FAILED, TaskState.CANCELLED}
# `check_invariants` compares the log with this table, which keeps the check off the hot path.
ALLOWED_TRANSITIONS = {
    PLACEHOLDER: {WAITING, QUEUED, ASSIGNED, *_FINAL_STATES},
    WAITING: {QUEUED, ASSIGNED, *_FINAL_STATES},
    QUEUED: {ASSIGNED, *_FINAL_STATES},
    ASSIGNED: {PLACEHOLDER, WAITING, QUEUED, *_FINAL_STATES},
}

type _Cascade = list[tuple[ObjectRecord, Value]]  # objects that are about to get these values


class Transitions:
    def __init__(
        self, state: ClusterState, outbox: Outbox, objects: ObjectDirectory, ownership: Ownership, workers: WorkerPool
    ) -> None:
        # Each entry is a task's id, its old state, its new state and its attempt number.
        self.log: deque[tuple[Id, TaskState, TaskState, int]] = deque(maxlen=MAX_LOGGED_TRANSITIONS)
        self.failure_log = FailureLog()
        self._state = state
        self._outbox = outbox
        self._objects = objects
        self._ownership = ownership
        self._workers = workers
        self._index = workers.index

    def _set_state(self, task: Task, state: TaskState) -> None:
        if state is not task.state:
            self.log.append((task.id, task.state, state, task.attempt))
            task.state = state

    # Submission.

    def ensure_producer(self, record: ObjectRecord) -> Task:
        """Return the task that produces `record`, which has no value. An unknown task is created as a PLACEHOLDER."""
        record.producer = record.producer or Task(record.id, record, PLACEHOLDER)
        return record.producer

    def add_values(self, values: dict[Id, Value]) -> list[ObjectRecord]:
        """Add the objects in `values` that are unknown or only promised.

        Return the records of all of them. The caller must hold these, or pass them to `remove_unreferenced`.
        """
        records = []
        for id, value in values.items():
            if (record := self._objects.records.get(id)) is None:
                record = self._objects.records[id] = ObjectRecord(id)
                self._objects.set_value(record, value)
            elif record.value is None and not (record.producer and record.producer.call):
                record.reference_count += 1
                self.resolve_object(record, value)
                record.reference_count -= 1
            records.append(record)
        return records

    def submit_tasks(
        self, session: Session, submission: Submission, calls: list[Call], parent: Task | None, inputs: dict[Id, Value]
    ) -> None:
        """Create a task for each of the `calls` of `submission`, as a child of `parent`.

        A task that was submitted before is kept.

        `session` holds the results. A failure among the message's `inputs` overrides the known value, because the
        client may have cancelled a task just as it succeeded here.
        """
        objects, held_objects, holders = self._objects, session.held_objects, (session,)
        records, queue = objects.records, submission.queue
        depth = queue.requirements.depth
        ready_tasks = []
        shared_inputs: tuple[ObjectRecord, ...] = ()
        shared_function = shared_context = task_count = inline_bytes = 0
        for call in calls:
            id = call.id
            if (result := records.get(id)) is None:
                result = records[id] = held_objects[id] = ObjectRecord(id, holders)
                task = result.producer = Task(id, result, PLACEHOLDER, call, submission)
            else:  # resubmitted after a reconnection
                self._ownership.retain_object(session, result, send_outcome=True)
                if result.value:
                    continue
                if (task := self.ensure_producer(result)).submission:
                    if task.submission.queue.requirements.depth > depth:  # its parent has returned it to `session`
                        self._unlink_parent(task, task.submission)
                        self._link_parent(task, parent)
                    continue
                task.call, task.submission = call, submission
            task_count += 1
            if type(arguments := call.arguments) is bytes:
                inline_bytes += len(arguments)
            if depth:
                self._link_parent(task, parent)
            if (
                not call.dependencies
                and shared_inputs
                and call.function == shared_function
                and call.context == shared_context
            ):
                for record in shared_inputs:
                    record.reference_count += 1
                task.inputs = shared_inputs
            else:
                task.inputs = []
                if failure := self._link_inputs(task, get_input_ids(call), inputs):
                    self.resolve_object(result, _strip_profile(failure))
                    continue
                if task.pending_input_count:
                    self._set_state(task, ASSIGNED if task.worker else WAITING)
                    continue
                if not call.dependencies:
                    task.inputs = shared_inputs = tuple(task.inputs)
                    shared_function, shared_context = call.function, call.context
            if task.worker is None:
                ready_tasks.append(task)
        queue.unfinished_count += task_count
        submission.function.submitted_count += task_count
        objects.inline_bytes += inline_bytes
        if ready_tasks:
            self._enqueue_tasks(queue, ready_tasks, at_front=False)

    def _link_inputs(self, task: Task, ids: list[Id], overrides: dict[Id, Value]) -> Value | None:
        """Add `ids`, and all that their values refer to, to the inputs of `task`. Return the first failure, if any."""
        assert isinstance(task.inputs, list)
        visited_ids = set()
        for id in ids:  # the list grows
            if id in visited_ids:
                continue
            visited_ids.add(id)
            if id in overrides and overrides[id].failure:
                return overrides[id]
            if (record := self._objects.records.get(id)) is None or record is task.result:
                return MISSING
            if (value := record.value) is None:
                task.pending_input_count += 1
                if record.dependents is None:
                    record.dependents = []
                record.dependents.append(task)
            elif value.failure:
                return value
            else:
                ids += value.references
            record.reference_count += 1
            task.inputs.append(record)
        return None

    def _enqueue_tasks(self, queue: ReadyQueue, tasks: list[Task], *, at_front: bool) -> None:
        append_to_log = self.log.append
        for task in tasks:  # `_set_state`, inlined
            append_to_log((task.id, task.state, QUEUED, task.attempt))
            task.state = QUEUED
        self._index.push_tasks(queue, tasks, at_front)

    # Attempts.

    def assign_tasks(self, tasks: dict[Id, Task], worker: Worker) -> None:
        """Start a new attempt of each of `tasks` on `worker`. The caller has removed them from their ready queue."""
        append_to_log = self.log.append
        for id, task in tasks.items():  # `_set_state`, inlined
            task.worker = worker
            task.attempt = attempt = task.attempt + 1
            append_to_log((id, task.state, ASSIGNED, attempt))
            task.state = ASSIGNED
        worker.tasks |= tasks

    def adopt_attempt(self, task: Task, worker: Worker) -> None:
        """Record that the reconnected `worker` is running `task`, which is assigned to no other worker."""
        if task.state is QUEUED:
            self._index.remove_task(task)
        self.assign_tasks({task.id: task}, worker)
        if task.children:
            self._workers.release_slot(task)

    def cancel_attempt(self, id: Id, worker: Worker) -> None:
        """Command `worker` to stop the task `id`. A cancelled stub occupies the worker until its group reports it."""
        worker.tasks[id] = Task(id, ObjectRecord(id), TaskState.CANCELLED)
        self._outbox.cancellations.setdefault(worker.group, []).append(id)
        if worker.waiting_parents.pop(id, None) is not None:
            self._workers.refresh_worker(worker)
        worker.is_prefetch_paused = True

    def requeue_task(self, task: Task) -> None:
        """Abandon the current attempt of the ASSIGNED `task`, and cancel the children of that attempt."""
        worker, task.worker = task.worker, None
        if worker and task.id in worker.tasks:
            self.cancel_attempt(task.id, worker)
        if task.submission and not task.pending_input_count:
            self._enqueue_tasks(task.submission.queue, [task], at_front=True)
        else:
            self._set_state(task, WAITING if task.submission else PLACEHOLDER)
        for child in list(task.children.values()) if task.children else ():
            task.ensure_retry_state().has_lost_children = True
            self.resolve_object(child.result, CANCELLED)
        self._objects.remove_unreferenced([task.result])

    # Completion.

    def resolve_object(self, record: ObjectRecord, value: Value) -> None:
        self.resolve_objects([(record, value)])

    def resolve_objects(self, cascade: _Cascade) -> None:
        """Give each object in the stack `cascade` its value unless it has one, end its producer, and update dependents.

        A failure propagates to dependents. Unless the producer's function returned or raised, its children are
        cancelled. If the producer is still in its worker's `tasks`, its worker is commanded to stop it.
        """
        objects = self._objects
        unreferenced: list[ObjectRecord] = []
        while cascade:
            record, value = cascade.pop()
            if record.value is None:
                objects.set_value(record, value)
                if (task := record.producer) is not None:
                    record.producer = None
                    self._end_task(task, value, cascade, unreferenced)
                if record.dependents is not None:
                    self._update_dependents(record.dependents, value, cascade)
                    record.dependents = None
                if record.pinned_objects and not value.references:
                    unreferenced += objects.unpin_objects(record)
                if not record.holders:
                    unreferenced.append(record)
        if unreferenced:
            objects.remove_unreferenced(unreferenced)

    def _end_task(self, task: Task, value: Value, cascade: _Cascade, unreferenced: list[ObjectRecord]) -> None:
        """Move `task` to the final state for `value`, and add its unreferenced inputs to `unreferenced`."""
        if (worker := task.worker) is not None:
            task.worker = None
            if task.id in worker.tasks:
                self.cancel_attempt(task.id, worker)
        elif task.state is QUEUED:
            self._index.remove_task(task)
        submission, failure = task.submission, value.failure
        state = SUCCEEDED
        if failure is not None:
            state = TaskState.CANCELLED if failure.kind is FailureKind.CANCELLED else TaskState.FAILED
        self.log.append((task.id, task.state, state, task.attempt))  # `_set_state`, inlined
        task.state = state
        if task.children is not None:
            self._detach_children(task, value, cascade)
        if submission is None:
            return
        queue = submission.queue
        queue.unfinished_count -= 1
        if failure is None:
            submission.function.succeeded_count += 1
        elif state is TaskState.CANCELLED:
            submission.function.cancelled_count += 1
        else:
            submission.function.failed_count += 1
            self.failure_log.add_failure(submission.function.name, failure, self._state.now)
        if type(arguments := task.call.arguments) is bytes:  # type: ignore[union-attr]  # set with `submission`
            self._objects.inline_bytes -= len(arguments)
        for record in task.inputs:
            record.reference_count = reference_count = record.reference_count - 1
            if not reference_count:
                unreferenced.append(record)
        if queue.requirements.depth:
            self._unlink_parent(task, submission)
        task.call = task.submission = None
        task.inputs = ()

    def _update_dependents(self, dependents: list[Task], value: Value, cascade: _Cascade) -> None:
        """Queue those of `dependents` whose last pending input was `value`, or add them to `cascade` if it failed."""
        ready_tasks: dict[Submission, list[Task]] = {}
        for task in dependents:
            if not task.submission:
                continue
            failure = value if value.failure else None
            if value.references and not failure:
                failure = self._link_inputs(task, list(value.references), {})
            if failure:
                cascade.append((task.result, _strip_profile(failure)))
                continue
            task.pending_input_count -= 1
            if not task.pending_input_count and not task.worker:
                ready_tasks.setdefault(task.submission, []).append(task)
        # Depth-first order frees intermediate results early.
        for submission, tasks in reversed(ready_tasks.items()):
            self._enqueue_tasks(submission.queue, tasks, at_front=True)

    # Nested tasks.

    def _link_parent(self, task: Task, parent: Task | None) -> None:
        assert task.submission
        task.parent = parent
        if parent is None or parent.call is None:  # a placeholder may never be resubmitted
            task.submission.queue.owner.detached_tasks[task.id] = task
        if parent is None:
            return
        parent.children = parent.children or {}
        parent.children[task.id] = task
        if parent.worker and parent.id not in parent.worker.waiting_parents:
            self._workers.release_slot(parent)

    def _unlink_parent(self, task: Task, submission: Submission) -> None:
        parent, task.parent = task.parent, None
        submission.queue.owner.detached_tasks.pop(task.id, None)
        if parent and parent.children:
            del parent.children[task.id]
            if not parent.children:
                self._workers.reacquire_slot(parent)
                self._objects.remove_unreferenced([parent.result])

    def _detach_children(self, task: Task, value: Value, cascade: _Cascade) -> None:
        """Pass the children of `task`, which has ended with `value`, to its parent, or add them to `cascade`."""
        children, task.children = task.children or {}, None
        children_survive = is_normal_completion(value)
        for child in children.values():
            self._link_parent(child, task.parent if children_survive else None)
            if not children_survive:
                cascade.append((child.result, CANCELLED))


def is_normal_completion(value: Value) -> bool:
    """Return whether the task with the result `value` returned or raised. If MISSING, it did before a restart."""
    return value.failure is None or value.failure.kind in (FailureKind.EXCEPTION, FailureKind.MISSING)


def _strip_profile(value: Value) -> Value:
    return Value(value.data, value.failure) if value.profile else value

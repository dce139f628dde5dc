"""The conditions that must hold after each `Scheduler.handle`. Only tests and simulations check them."""

from collections import Counter

from scaler.protocol.values import Stored
from scaler.scheduler.core.dispatcher import is_avoiding
from scaler.scheduler.core.scheduler import Scheduler
from scaler.scheduler.core.state import ASSIGNED, QUEUED, ObjectRecord, Task, TaskState
from scaler.scheduler.core.transitions import ALLOWED_TRANSITIONS


def check_invariants(scheduler: Scheduler) -> None:
    records = list(scheduler.objects.records.values())
    tasks = [record.producer for record in records if record.producer]
    _check_references(scheduler, records, tasks)
    _check_sizes(scheduler, records, tasks)
    for task in tasks:
        _check_task(scheduler, task)
    for id, old_state, new_state, _ in scheduler.transitions.log:
        assert new_state in ALLOWED_TRANSITIONS.get(old_state, ()), f"task {id} went from {old_state} to {new_state}"
    _check_queues(scheduler, tasks)
    _check_workers(scheduler)


def _check_references(scheduler: Scheduler, records: list[ObjectRecord], tasks: list[Task]) -> None:
    counts = Counter(record for task in tasks for record in task.inputs)
    counts.update(pinned for record in records for pinned in record.pinned_objects)
    assert all(scheduler.objects.records.get(record.id) is record for record in counts), "a reference is dangling"
    sessions = [*scheduler.state.sessions.values(), scheduler.recovery.holder]
    holder_pairs = {(session, record) for session in sessions for record in session.held_objects.values()}
    assert holder_pairs == {(holder, record) for record in records for holder in record.holders}, (
        "holders are inconsistent"
    )
    for record in records:
        assert record.reference_count == counts[record], f"object {record.id} has a wrong reference_count"
        assert not record.value or not (record.producer or record.dependents), f"object {record.id} is still awaited"
        task = record.producer
        is_produced = task and (task.state is not TaskState.PLACEHOLDER or task.children)
        assert record.holders or record.reference_count or is_produced, f"object {record.id} has leaked"


def _check_sizes(scheduler: Scheduler, records: list[ObjectRecord], tasks: list[Task]) -> None:
    objects = scheduler.objects
    payloads = [record.value.data for record in records if record.value]
    stored_payloads = [payload for payload in payloads if isinstance(payload, Stored)]
    assert objects.key_counts == Counter(stored.key for stored in stored_payloads), "key_counts is wrong"
    assert objects.stored_bytes == sum({stored.key: stored.size for stored in stored_payloads}.values())
    inline_candidates = [*payloads, *(task.call.arguments for task in tasks if task.call)]
    assert objects.inline_bytes == sum(len(payload) for payload in inline_candidates if isinstance(payload, bytes))
    for session in (*scheduler.state.sessions.values(), scheduler.recovery.holder):
        payloads = [record.value.data for record in session.held_objects.values() if record.value]
        assert session.inline_bytes == sum(len(payload) for payload in payloads if isinstance(payload, bytes))


def _check_task(scheduler: Scheduler, task: Task) -> None:
    worker, submission = task.worker, task.submission
    if worker:
        expected_state = ASSIGNED
        assert task.attempt, f"task {task.id} is assigned without an attempt"
        assert worker.tasks.get(task.id) is task, f"task {task.id} is missing from its worker"
        assert worker.group.number in scheduler.state.groups, f"task {task.id} is on a removed group"
        assert task.children or task.id not in worker.waiting_parents, f"task {task.id} waits without children"
    else:
        expected_state = (
            TaskState.PLACEHOLDER if not submission else TaskState.WAITING if task.pending_input_count else QUEUED
        )
    assert task.state is expected_state, f"task {task.id} is {task.state}, expected {expected_state}"
    assert all(child.parent is task and child.submission for child in (task.children or {}).values())
    if submission:
        owner, requirements = submission.queue.owner, submission.queue.requirements
        assert scheduler.state.sessions.get(owner.number) is owner, f"task {task.id} has outlived its owner"
        assert task.pending_input_count == sum(record.value is None for record in task.inputs)
        assert not worker or worker.base_class.tags.issuperset(requirements.tags), "a worker lacks a required tag"
        assert not requirements.depth or task.parent or task.id in owner.detached_tasks, "a nested task has no owner"


def _check_queues(scheduler: Scheduler, tasks: list[Task]) -> None:
    unfinished_counts = Counter(task.submission.queue for task in tasks if task.submission)
    queued_counts = Counter(task.submission.queue for task in tasks if task.submission and task.state is QUEUED)
    queues = list(scheduler.workers.index.iterate_queues())
    assert set(unfinished_counts) <= set(queues), "a task's queue was pruned"
    for queue in queues:
        assert queue.unfinished_count == unfinished_counts[queue]
        assert queue.queued_count == queued_counts[queue] == len({task for task in queue.tasks if task.state is QUEUED})
    assert scheduler.workers.index.queued_count == queued_counts.total()
    assert sum(each.unfinished_count for each in scheduler.state.functions.values()) == unfinished_counts.total()


def _check_workers(scheduler: Scheduler) -> None:
    state, index, workers = scheduler.state, scheduler.workers.index, scheduler.state.list_workers()
    assert state.worker_count == len(workers)
    for requirements in index.requirements.values():
        eligible_workers = [each for each in workers if each.is_in_service and each.base_class.satisfies(requirements)]
        assert requirements.worker_count == len(eligible_workers)
    free_workers = {worker for worker_class in index.worker_classes.values() for worker in worker_class.free_workers}
    assert free_workers == {worker for worker in workers if worker.is_free}
    queues = (
        [] if scheduler.recovery.is_dispatch_paused else [each for each in index.iterate_queues() if each.queued_count]
    )
    for worker in workers:
        assert worker.waiting_parents.keys() <= worker.tasks.keys()
        has_free_slot = worker.tasks.keys() == worker.waiting_parents.keys()
        assert worker.is_free <= has_free_slot, "a busy worker is marked free"
        assert worker.is_free >= (has_free_slot and worker.is_in_service), "an idle worker is not marked free"
        for queue in queues if worker.is_free else ():
            is_eligible = worker.current_class.satisfies(queue.requirements)
            is_avoided = any(task.state is QUEUED and is_avoiding(task, worker, state.now) for task in queue.tasks)
            assert not is_eligible or is_avoided, "a task is queued while an eligible worker is free"

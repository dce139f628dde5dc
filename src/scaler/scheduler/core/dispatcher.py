"""Assigns queued tasks to workers, in batches that are sized by their estimated duration."""

from collections.abc import Iterable
from heapq import heappop, heappush
from itertools import islice
from math import inf

from scaler.protocol.messages import AssignTasks
from scaler.protocol.values import TINY_LIMIT_BYTES, Call, Id, Stored, Value
from scaler.scheduler.core.commands import Outbox
from scaler.scheduler.core.placement.time_limits import fits_time_limit
from scaler.scheduler.core.placement.workers import WorkerPool
from scaler.scheduler.core.state import (
    QUEUED,
    ClusterState,
    Group,
    ObjectRecord,
    QueueSortKey,
    ReadyQueue,
    Task,
    Worker,
)
from scaler.scheduler.core.transitions import Transitions

MAX_BATCH_TASKS = 1024
CALL_OVERHEAD_SECONDS = 1e-7  # added to each estimate, so that none is zero
# Splitting less work than this between workers costs more in messages than it gains.
MIN_BATCH_SECONDS = 0.0002
# A loaded machine can stall a process for milliseconds, so a batch counts as slow only after this margin.
RETURN_TIMEOUT_SECONDS = 0.02
# Inputs that must be fetched count as work at this bandwidth, so that one worker does not prefetch them all.
FETCH_BYTES_PER_SECOND = 500e6
LOOKAHEAD_TASKS = 64  # per queue, when a worker cannot take the first task
# Beyond this, a client's results go through the store, so that one that stops reading cannot use the whole budget.
SESSION_INLINE_BUDGET_BYTES = 16 * 2**20


class Dispatcher:
    def __init__(
        self,
        state: ClusterState,
        outbox: Outbox,
        workers: WorkerPool,
        transitions: Transitions,
        *,
        is_prefetch_enabled: bool,
    ) -> None:
        """Unless `is_prefetch_enabled`, each worker gets one task at a time."""
        self._state = state
        self._outbox = outbox
        self._workers = workers
        self._index = workers.index
        self._locality = workers.locality
        self._transitions = transitions
        self._is_prefetch_enabled = is_prefetch_enabled
        self._skipped_workers: list[Worker] = []  # in this pass: the queued retries are avoiding them

    def dispatch_tasks(self) -> None:
        """Assign tasks until no free worker accepts any queued task, and then prefetch to the busy ones."""
        index, workers = self._index, self._workers
        if index.queued_count:
            self._fill_free_workers()
        elif not (workers.changed_workers or index.activated_queues):
            return
        for worker in workers.changed_workers if index.queued_count else ():
            if worker.is_free or not worker.is_in_service:
                continue
            if self._is_prefetch_enabled and not worker.is_prefetch_paused:
                self._prefetch_tasks(worker)
            # No task is prefetched behind a slow one, but the next task's inputs can be.
            has_one_task = worker.group.store_latency_seconds and len(worker.tasks) == 1 and not worker.waiting_parents
            if has_one_task and (queue := index.find_best_queue(worker.current_class)):
                self._locality.prefetch_inputs(worker, queue)
        index.activated_queues.clear()
        workers.changed_workers.clear()
        workers.freed_classes.clear()
        while self._skipped_workers:  # the next pass considers them again
            workers.refresh_worker(self._skipped_workers.pop())

    def _fill_free_workers(self) -> None:
        index = self._index
        candidates: list[QueueSortKey] = []  # a heap
        for queue in index.activated_queues:
            heappush(candidates, queue.get_sort_key())
        # No search for a better queue is needed if one queue has all the tasks, which is the common case.
        if self._workers.freed_classes and not (candidates and candidates[0][-1].queued_count == index.queued_count):
            self._add_waiting_queues(candidates)
        while index.queued_count and (candidates or self._add_waiting_queues(candidates)):
            queue = selected_queue = heappop(candidates)[-1]
            if not queue.queued_count:
                continue
            if not (class_mask := index.find_free_classes(queue.requirements)):
                index.register_queue(queue)
                continue
            task = queue.peek_task()
            worker = self._locality.find_closest_worker(task, class_mask, index.get_free_worker(class_mask))
            best_queue = (
                index.find_best_queue(worker.current_class) if queue.queued_count < index.queued_count else None
            )
            if best_queue and best_queue is not queue and best_queue.get_sort_key() < queue.get_sort_key():
                selected_queue = best_queue
                task, class_mask = best_queue.peek_task(), index.find_free_classes(best_queue.requirements)
                worker = self._locality.find_closest_worker(task, class_mask, index.get_free_worker(class_mask))
            index.mark_busy(worker)
            self._workers.changed_workers[worker] = None
            if worker.group.store_latency_seconds:
                self._locality.promote_prefetched_task(worker, selected_queue)
                task = selected_queue.peek_task()
            if (worker.group.ends_at == inf and not task.retry_state) or self._accepts_task(worker, task):
                self._assign_batch(worker, selected_queue, task)
            else:
                self._assign_alternative(worker, task)
            if queue.queued_count:
                heappush(candidates, queue.get_sort_key())

    def _add_waiting_queues(self, candidates: list[QueueSortKey]) -> bool:
        """Push the best queue of each class with a newly free worker onto `candidates`. Return whether it has any."""
        for worker_class in self._workers.freed_classes:
            if worker_class.free_workers and (queue := self._index.find_best_queue(worker_class)):
                heappush(candidates, queue.get_sort_key())
        return bool(candidates)

    def _accepts_task(self, worker: Worker, task: Task) -> bool:
        now = self._state.now
        return not is_avoiding(task, worker, now) and fits_time_limit(task, worker, self._state.groups.values(), now)

    def _assign_alternative(self, worker: Worker, refused_task: Task) -> None:
        """Give `worker` the best task that it accepts in place of `refused_task`, or exclude it from this pass."""
        all_queues = [queue for each in worker.current_class.requirements for queue in each.queues.values()]
        for queue in sorted((queue for queue in all_queues if queue.queued_count), key=ReadyQueue.get_sort_key):
            for task in islice((task for task in queue.tasks if task.state is QUEUED), LOOKAHEAD_TASKS):
                if self._accepts_task(worker, task):
                    queue.tasks.remove(task)
                    queue.tasks.appendleft(task)
                    self._assign_batch(worker, queue, task)
                    return
        if is_avoiding(refused_task, worker, self._state.now):
            worker.is_prefetch_paused = True
            self._skipped_workers.append(worker)
        else:
            self._index.set_in_service(worker, False)
            self._workers.expiring_workers[worker] = None

    def _prefetch_tasks(self, worker: Worker) -> None:
        horizon_seconds = worker.group.prefetch_seconds
        while not worker.is_prefetch_paused and len(worker.tasks) < MAX_BATCH_TASKS * 2:
            if worker.backlog_seconds > horizon_seconds * 0.75:
                return
            if not (queue := self._index.find_best_queue(worker.current_class)):
                return
            task = queue.peek_task()
            if self._estimate_seconds(task) > horizon_seconds or is_avoiding(task, worker, self._state.now):
                return
            self._assign_batch(worker, queue, task)

    def _estimate_seconds(self, task: Task) -> float:
        """Return the estimated duration of `task`, or infinity if no task may be batched with it."""
        assert task.submission
        function = task.submission.function
        if function.estimated_seconds is None or function.submits_children or not self._is_prefetch_enabled:
            return inf
        if task.retry_state and task.retry_state.run_isolated:
            return inf
        return function.estimated_seconds + CALL_OVERHEAD_SECONDS

    def _is_batchable(self, task: Task, worker: Worker) -> bool:
        return not ((task.retry_state and task.retry_state.run_isolated) or is_avoiding(task, worker, self._state.now))

    def _assign_batch(self, worker: Worker, queue: ReadyQueue, first_task: Task) -> None:
        """Send `worker` a batch of one function's tasks from the front of `queue`, where `first_task` is."""
        assert first_task.submission
        state, group, function = self._state, worker.group, first_task.submission.function
        if not worker.waiting_parents:
            worker.busy_since = state.now
        if (retry_state := first_task.retry_state) and worker not in retry_state.failed_workers:
            for failed_worker in retry_state.failed_workers:  # other workers are taking its retries, so it can wait
                failed_worker.extend_avoidance(state.now)
        task_seconds, batch_seconds = self._estimate_seconds(first_task), group.prefetch_seconds / 2
        remaining_count = 1
        if task_seconds <= batch_seconds and queue.queued_count > 1:
            remaining_count = _compute_batch_size(queue, task_seconds, batch_seconds)
        queued_tasks = queue.tasks
        batch: dict[Id, Task] = {}
        calls: list[Call] = []
        inputs: dict[Id, Value] = {}
        previous_inputs = None
        fetch_seconds = 0.0
        while remaining_count and queued_tasks:
            task = queued_tasks.popleft()
            if task.state is not QUEUED or (id := task.id) in batch:
                continue
            if calls and (
                task.submission.function is not function  # type: ignore[union-attr]  # a queued task is submitted
                or (task.attempt and not self._is_batchable(task, worker))
            ):
                queued_tasks.appendleft(task)
                break
            remaining_count -= 1
            batch[id] = task
            calls.append(task.call)  # type: ignore[arg-type]
            if task.inputs is not previous_inputs:
                previous_inputs = task.inputs
                if (new_bytes := _collect_inputs(previous_inputs, inputs, group)) and group.store_latency_seconds:
                    fetch_seconds += new_bytes / FETCH_BYTES_PER_SECOND
                    if fetch_seconds + task_seconds * len(calls) > batch_seconds:
                        break
        self._index.record_dispatch(queue, len(calls))
        self._transitions.assign_tasks(batch, worker)
        if task_seconds > group.prefetch_seconds:
            worker.is_prefetch_paused = True
        else:
            worker.backlog_seconds += task_seconds * len(calls) + fetch_seconds
        owner, level, depth = queue.owner, worker.current_class.level, queue.requirements.depth
        limit_bytes = TINY_LIMIT_BYTES if owner.inline_bytes > SESSION_INLINE_BUDGET_BYTES else state.inline_limit_bytes
        timeout_seconds = RETURN_TIMEOUT_SECONDS + group.prefetch_seconds
        state.groups_by_owner[owner.number].add(group.number)
        assignment = AssignTasks(worker.index, level, calls, inputs, owner.number, depth, limit_bytes, timeout_seconds)
        self._outbox.send(group, assignment)


def is_avoiding(task: Task, worker: Worker, now: float) -> bool:
    """Return whether `task` has failed on `worker`, and at `now` still waits for a worker on which it has not."""
    retry_state = task.retry_state
    if not (retry_state and now < worker.avoided_until and worker in retry_state.failed_workers):
        return False
    assert task.submission
    failed_count = sum(other.is_in_service for other in retry_state.failed_workers)
    return task.submission.queue.requirements.worker_count > failed_count


def _compute_batch_size(queue: ReadyQueue, task_seconds: float, batch_seconds: float) -> int:
    """Return how many tasks of `task_seconds` fit in `batch_seconds`, up to one worker's share of `queue`."""
    share = max(queue.queued_count / (queue.requirements.worker_count or 1) + 0.5, MIN_BATCH_SECONDS / task_seconds, 1)
    return int(min(batch_seconds / task_seconds, share, queue.queued_count, MAX_BATCH_TASKS))


def _collect_inputs(records: Iterable[ObjectRecord], inputs: dict[Id, Value], group: Group) -> int:
    """Add the values of `records` to `inputs`. Return how many stored bytes `group` has yet to fetch."""
    new_bytes = 0
    for record in records:
        assert record.value
        inputs[record.id] = record.value
        if type(record.value.data) is Stored and record.add_replica(group):
            new_bytes += record.value.data.size
    return new_bytes

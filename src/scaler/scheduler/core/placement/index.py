"""Finds a worker for a queue and a queue for a worker, at a cost that does not grow with the number of either.

Each `WorkerClass` has one bit, and each `TaskRequirements` has the mask of the classes that satisfy it, so finding a
free worker takes a few integer operations. In the other direction, each class has a heap of the queues that it serves.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count
from operator import attrgetter

from scaler.protocol.values import TaskOptions, WorkerSpec
from scaler.scheduler.core.state import ReadyQueue, Session, Task, TaskRequirements, Worker, WorkerClass

_get_rank = attrgetter("rank")


class PlacementIndex:
    def __init__(self) -> None:
        self.worker_classes: dict[tuple[object, ...], WorkerClass] = {}
        self.requirements: dict[tuple[object, ...], TaskRequirements] = {}
        self.queued_count = 0  # in all queues
        self.activated_queues: dict[ReadyQueue, None] = {}  # those that were empty at the last dispatch pass
        self._classes_by_bit: dict[int, WorkerClass] = {}
        self._free_mask = 0  # the classes that have a free worker
        self._tier_masks: list[int] = []  # the classes by ascending scarcity rank; empty when stale
        self._version = 0  # incremented when the order of queues may have changed
        self._sequence = count(1)

    # Queues.

    def ensure_queue(self, task_options: TaskOptions, depth: int, owner: Session) -> ReadyQueue:
        """Return the queue of `owner` for `task_options` and the nesting `depth`, creating it if necessary."""
        key = task_options.runtime, task_options.tags, task_options.preferred_tags, depth
        if (requirements := self.requirements.get(key)) is None:
            requirements = self.requirements[key] = TaskRequirements(*key)
            for worker_class in self.worker_classes.values():
                _link_if_satisfied(worker_class, requirements)
        if (queue := requirements.queues.get((task_options.priority, owner))) is None:
            queue = ReadyQueue(requirements, task_options.priority, owner, next(self._sequence))
            requirements.queues[task_options.priority, owner] = queue
        return queue

    def iterate_queues(self) -> Iterator[ReadyQueue]:
        return (queue for requirements in self.requirements.values() for queue in requirements.queues.values())

    def push_tasks(self, queue: ReadyQueue, tasks: list[Task], at_front: bool) -> None:
        if not queue.queued_count:
            queue.tasks.clear()
            self.activated_queues[queue] = None
        queue.queued_count += len(tasks)
        self.queued_count += len(tasks)
        if at_front:
            queue.tasks.extendleft(reversed(tasks))
        else:
            queue.tasks.extend(tasks)

    def remove_task(self, task: Task) -> None:
        """Stop counting `task`, which is about to leave the state QUEUED. Its queue entry is removed lazily."""
        assert task.submission
        queue = task.submission.queue
        queue.queued_count -= 1
        self.queued_count -= 1
        if not queue.queued_count:
            queue.tasks.clear()

    def record_dispatch(self, queue: ReadyQueue, task_count: int) -> None:
        """Account for `task_count` tasks that were popped from `queue`, which moves behind its equals."""
        queue.queued_count -= task_count
        self.queued_count -= task_count
        queue.dispatch_sequence = next(self._sequence)

    def register_queue(self, queue: ReadyQueue) -> None:
        """Add `queue` to the heap of each class that satisfies it, so that the next free worker finds it."""
        missing_mask = queue.requirements.class_mask & ~queue.heap_mask
        queue.heap_mask |= missing_mask
        while missing_mask:
            bit = missing_mask & -missing_mask
            missing_mask ^= bit
            heappush(self._classes_by_bit[bit].queue_heap, queue.get_sort_key())

    def find_best_queue(self, worker_class: WorkerClass) -> ReadyQueue | None:
        """Return the non-empty registered queue that `worker_class` should serve next."""
        if worker_class.queue_heap_version != self._version:
            self._rebuild_heap(worker_class)
        heap = worker_class.queue_heap
        while heap:
            queue = heap[0][-1]
            if not queue.queued_count:
                heappop(heap)
                queue.heap_mask &= ~worker_class.bit
            elif len(heap) > 1 and heap[0][2] != queue.dispatch_sequence:
                heapreplace(heap, queue.get_sort_key())
            else:
                return queue
        return None

    def _rebuild_heap(self, worker_class: WorkerClass) -> None:
        worker_class.queue_heap.clear()
        for requirements in worker_class.requirements:
            for queue in requirements.queues.values():
                queue.heap_mask &= ~worker_class.bit
                if queue.queued_count:
                    queue.heap_mask |= worker_class.bit
                    worker_class.queue_heap.append(queue.get_sort_key())
        heapify(worker_class.queue_heap)
        worker_class.queue_heap_version = self._version

    # Workers.

    def ensure_worker_class(self, spec: WorkerSpec, level: int, from_butler: bool) -> WorkerClass:
        """Return the class of workers with `spec` and `from_butler` that accept tasks from depth `level`.

        Create it if it is missing.
        """
        key = frozenset(spec.tags), frozenset(spec.reserved_for), frozenset(spec.runtimes), level, from_butler
        if (worker_class := self.worker_classes.get(key)) is None:
            used_mask = sum(self._classes_by_bit)
            lowest_unused_bit = ~used_mask & (used_mask + 1)
            worker_class = self.worker_classes[key] = WorkerClass(spec, level, from_butler, lowest_unused_bit)
            self._classes_by_bit[worker_class.bit] = worker_class
            self._tier_masks = []
            for requirements in self.requirements.values():
                _link_if_satisfied(worker_class, requirements)
        return worker_class

    def set_in_service(self, worker: Worker, is_in_service: bool) -> None:
        if is_in_service != worker.is_in_service:
            worker.is_in_service = is_in_service
            delta = 1 if is_in_service else -1
            worker.base_class.worker_count += delta
            for requirements in worker.base_class.requirements:
                requirements.worker_count += delta
            self._tier_masks = []
            self._version += 1

    def mark_free(self, worker: Worker) -> None:
        worker.is_free = True
        insort(worker.current_class.free_workers, worker, key=_get_rank)
        self._free_mask |= worker.current_class.bit

    def mark_busy(self, worker: Worker) -> None:
        worker.is_free = False
        free_workers = worker.current_class.free_workers
        del free_workers[-1 if free_workers[-1] is worker else bisect_left(free_workers, worker.rank, key=_get_rank)]
        if not free_workers:
            self._free_mask ^= worker.current_class.bit

    def find_free_classes(self, requirements: TaskRequirements) -> int:
        """Return the mask of the best classes with a free worker for `requirements`, or 0 if there is none.

        Preferred tags are compared in their order, and then the lowest scarcity rank wins.
        """
        candidate_mask = requirements.class_mask & self._free_mask
        if not candidate_mask:
            return 0
        for preferred_mask in requirements.preferred_masks:
            candidate_mask = candidate_mask & preferred_mask or candidate_mask
        for tier_mask in self._tier_masks or self._rebuild_tiers():
            if candidate_mask & tier_mask:
                return candidate_mask & tier_mask
        raise AssertionError("a worker class is in no tier")

    def get_free_worker(self, class_mask: int) -> Worker:
        """Return the highest-ranked free worker of the first class in `class_mask`."""
        return self._classes_by_bit[class_mask & -class_mask].free_workers[-1]

    def _rebuild_tiers(self) -> list[int]:
        masks_by_rank: dict[tuple[int, ...], int] = {}
        for worker_class in self.worker_classes.values():
            rank = worker_class.scarcity_rank
            masks_by_rank[rank] = masks_by_rank.get(rank, 0) | worker_class.bit
        self._tier_masks = [masks_by_rank[rank] for rank in sorted(masks_by_rank)]
        return self._tier_masks

    def prune_unused(self, workers: Iterable[Worker]) -> None:
        """Remove the classes that none of `workers` has, and the queues and requirements that have no tasks."""
        used_classes = {each for worker in workers for each in (worker.base_class, worker.current_class)}
        for key, worker_class in list(self.worker_classes.items()):
            worker_class.queue_heap.clear()
            if worker_class not in used_classes:
                del self.worker_classes[key], self._classes_by_bit[worker_class.bit]
                for requirements in worker_class.requirements:
                    requirements.class_mask &= ~worker_class.bit
                    requirements.preferred_masks = [mask & ~worker_class.bit for mask in requirements.preferred_masks]
        for key, requirements in list(self.requirements.items()):
            queues = requirements.queues.items()
            requirements.queues = {
                queue_key: queue for queue_key, queue in queues if queue.unfinished_count or queue.backlog_count
            }
            if not requirements.queues:
                del self.requirements[key]
                for worker_class in self.worker_classes.values():
                    worker_class.requirements.pop(requirements, None)
        self._tier_masks = []
        self._version += 1


def _link_if_satisfied(worker_class: WorkerClass, requirements: TaskRequirements) -> None:
    if worker_class.satisfies(requirements):
        worker_class.requirements[requirements] = None
        requirements.class_mask |= worker_class.bit
        requirements.worker_count += worker_class.worker_count
        for index, preferred_tag in enumerate(requirements.preferred_tags):
            if preferred_tag in worker_class.tags:
                requirements.preferred_masks[index] |= worker_class.bit

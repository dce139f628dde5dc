"""Tracks which workers are available, and what has changed since the last dispatch pass."""

from collections.abc import Iterable
from itertools import count

from scaler.protocol.messages import RevokeTasks
from scaler.protocol.values import WorkerSpec
from scaler.scheduler.core.commands import Outbox
from scaler.scheduler.core.placement.index import PlacementIndex
from scaler.scheduler.core.placement.locality import Locality
from scaler.scheduler.core.state import Group, Task, Worker, WorkerClass

# A worker holds this much work beyond its round trips, in two batches, so that it never waits for the next.
PREFETCH_SECONDS = 0.004
MAX_ROUND_TRIP_SECONDS = 0.5


class WorkerPool:
    def __init__(self, outbox: Outbox) -> None:
        self.index = PlacementIndex()
        self.locality = Locality(outbox)
        self.changed_workers: dict[Worker, None] = {}  # since the last dispatch pass
        self.freed_classes: dict[WorkerClass, None] = {}  # those that have gained a free worker since then
        self.expiring_workers: dict[Worker, None] = {}  # out of service, since no queued task fits their time limit
        self._outbox = outbox
        self._sequence = count(1)

    def add_workers(self, group: Group, specs: Iterable[WorkerSpec], now: float) -> None:
        for index, spec in enumerate(specs):
            rank = -next(self._sequence)  # work is packed onto the oldest groups, so that the rest can be released
            worker_class = self.index.ensure_worker_class(spec, 0, group.from_butler)
            group.workers.append(Worker(group, index, spec, rank, worker_class, worker_class, busy_since=now))

    def update_prefetch_horizon(self, group: Group) -> None:
        # Load only lengthens a round trip, so the minimum is the link's latency. A single sample is not trusted.
        round_trip_seconds = min(group.round_trips_seconds) if len(group.round_trips_seconds) > 1 else 0
        round_trip_seconds += 2 * (group.store_latency_seconds or 0)  # for a batch's inputs, and for its results
        group.prefetch_seconds = PREFETCH_SECONDS + 2 * min(round_trip_seconds, MAX_ROUND_TRIP_SECONDS)

    def refresh_group(self, group: Group) -> None:
        """Update the availability of the workers of `group`, after its connection, latency or draining has changed."""
        self.update_prefetch_horizon(group)
        self.locality.refresh_group(group)
        for worker in group.workers:
            self.index.set_in_service(worker, group.connection is not None and not group.is_draining)
            self.refresh_worker(worker)

    def refresh_worker(self, worker: Worker) -> None:
        """Update the class and the availability of `worker`, after its tasks have changed."""
        if worker.is_free:
            self.index.mark_busy(worker)
        waiting_parents = worker.waiting_parents
        worker.current_class = worker.base_class
        if waiting_parents:
            level = max(waiting_parents.values()) + 1
            worker.current_class = self.index.ensure_worker_class(worker.spec, level, worker.group.from_butler)
        # A draining group still runs children, because their parents cannot end without them.
        if worker.is_in_service or (waiting_parents and worker.group.connection is not None):
            self.changed_workers[worker] = None
            if len(worker.tasks) == len(waiting_parents):
                worker.is_prefetch_paused = False
                worker.backlog_seconds = 0
                self.index.mark_free(worker)
                self.freed_classes[worker.current_class] = None

    def restore_expiring_workers(self) -> None:
        """Return `expiring_workers` to service, in case shorter tasks have arrived. If not, the next pass undoes it."""
        workers, self.expiring_workers = self.expiring_workers, {}
        for group in dict.fromkeys(worker.group for worker in workers):
            self.refresh_group(group)

    def release_slot(self, parent: Task) -> None:
        """Let the worker of `parent`, which has unfinished children, run tasks of a greater nesting depth."""
        if parent.submission:
            parent.submission.function.submits_children = True
        if worker := parent.worker:
            worker.waiting_parents[parent.id] = parent.depth
            worker.is_prefetch_paused = True
            if len(worker.tasks) > len(worker.waiting_parents):
                self._outbox.send(worker.group, RevokeTasks(worker.index))
            self.refresh_worker(worker)

    def reacquire_slot(self, parent: Task) -> None:
        """Undo `release_slot`, once the last child of `parent` has ended."""
        if (worker := parent.worker) and worker.waiting_parents.pop(parent.id, None) is not None:
            worker.is_prefetch_paused = True
            self.refresh_worker(worker)

"""Places tasks near their stored inputs, and prefetches inputs to busy workers.

The groups on one machine share a node cache. The built-in store's machine has every object.
"""

from collections.abc import Iterable
from itertools import islice

from scaler.protocol.messages import Prefetch
from scaler.protocol.values import Stored
from scaler.scheduler.core.commands import Outbox
from scaler.scheduler.core.state import QUEUED, Group, ObjectRecord, ReadyQueue, Session, Task, Worker

# An object with more replicas than this is about equally close to every worker.
MAX_REPLICAS_CONSIDERED = 8

type _MachineKey = str | Group  # a group that reports no machine id counts as a machine of its own


class Locality:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._groups_by_machine: dict[_MachineKey, dict[Group, None]] = {}  # connected groups only
        self._groups_on_store_machine: dict[Group, None] = {}
        self._prefetch_assignments: dict[Worker, Task] = {}  # the task whose inputs each busy worker is fetching
        self._prefetched_tasks: set[Task] = set()

    def refresh_group(self, group: Group) -> None:
        machine_groups = self._groups_by_machine.setdefault(_get_machine_key(group), {})
        self._groups_on_store_machine.pop(group, None)
        if group.connection is not None:
            machine_groups[group] = None
            if group.store_latency_seconds == 0:
                self._groups_on_store_machine[group] = None
            return
        machine_groups.pop(group, None)
        if not machine_groups:
            del self._groups_by_machine[_get_machine_key(group)]
        for worker in group.workers:
            self._clear_prefetch_assignment(worker)

    def add_client_replica(self, record: ObjectRecord, session: Session) -> None:
        """Note that `record` is in the node cache of the machine of `session`, which has uploaded it."""
        groups = self._groups_by_machine.get(session.origin.machine)
        if groups and record.value and type(record.value.data) is Stored:
            record.replicas = record.replicas or {next(iter(groups)): None}

    def find_closest_worker(self, task: Task, class_mask: int, default: Worker) -> Worker:
        """Return the free worker in `class_mask` whose machine has most input bytes of `task`. `default` wins ties."""
        if default.group in self._groups_on_store_machine or not (inputs := _list_stored(task.inputs)):
            return default
        local_bytes: dict[_MachineKey, int] = {}
        for record, stored in inputs:
            for machine in dict.fromkeys(map(_get_machine_key, islice(record.replicas or (), MAX_REPLICAS_CONSIDERED))):
                local_bytes[machine] = local_bytes.get(machine, 0) + stored.size
        default_bytes = local_bytes.get(_get_machine_key(default.group), 0)
        closer_groups = [
            (-size, group.number, group)
            for machine, size in local_bytes.items()
            for group in (self._groups_by_machine.get(machine, ()) if size > default_bytes else ())
        ]
        if default_bytes < (total_bytes := sum(stored.size for _, stored in inputs)):
            closer_groups += [(-total_bytes, group.number, group) for group in self._groups_on_store_machine]
        workers = (worker for *_, group in sorted(set(closer_groups)) for worker in group.workers)
        return next((worker for worker in workers if worker.is_free and worker.current_class.bit & class_mask), default)

    def prefetch_inputs(self, worker: Worker, queue: ReadyQueue) -> None:
        """Command the busy `worker` to fetch the inputs of the first task in `queue`.

        The task moves to the back of the queue, so that other workers take it only when they have nothing else.
        """
        task = queue.peek_task()
        if not (inputs := _list_stored(task.inputs)) or task in self._prefetched_tasks:
            return
        if (previous_task := self._prefetch_assignments.get(worker)) and previous_task.state is QUEUED:
            return
        if missing_inputs := [stored for record, stored in inputs if record.add_replica(worker.group)]:
            self._clear_prefetch_assignment(worker)
            self._prefetch_assignments[worker] = task
            self._prefetched_tasks.add(task)
            queue.tasks.rotate(-1)
            self._outbox.send(worker.group, Prefetch(missing_inputs))

    def promote_prefetched_task(self, worker: Worker, queue: ReadyQueue) -> None:
        """Put the task whose inputs `worker` has fetched at the front of `queue`. Its other entry is skipped later."""
        task = self._prefetch_assignments.get(worker)
        if task and task.state is QUEUED and task.submission and task.submission.queue is queue:
            queue.tasks.appendleft(task)
            self._clear_prefetch_assignment(worker)

    def _clear_prefetch_assignment(self, worker: Worker) -> None:
        if task := self._prefetch_assignments.pop(worker, None):
            self._prefetched_tasks.discard(task)


def _get_machine_key(group: Group) -> _MachineKey:
    return group.origin.machine or group


def _list_stored(records: Iterable[ObjectRecord]) -> list[tuple[ObjectRecord, Stored]]:
    stored_records = []
    for record in records:
        if record.value and type(record.value.data) is Stored:
            stored_records.append((record, record.value.data))
    return stored_records

"""The real scheduler core with fake clients and groups, and no sockets or clock.

Each method reports one batch of events and applies the resulting commands. Tasks are identified by their ids.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from itertools import count

from scaler.errors import ProtocolError
from scaler.protocol import messages
from scaler.protocol.values import Call, Failure, FailureKind, Origin, Parent, TaskOptions, Value, WorkerSpec
from scaler.scheduler.core import commands, events
from scaler.scheduler.core.invariants import check_invariants
from scaler.scheduler.core.scheduler import TICK_SECONDS, Scheduler, SchedulerConfig
from scaler.tags import parse_tags

RUNTIME = "python:3.11"


@dataclass(eq=False)
class FakeWorker:
    group: int  # its session number
    index: int
    assignments: dict = field(default_factory=dict)  # by unreported task: the `AssignTasks` that assigned it


class Cluster:
    def __init__(self, **config):
        self.now = 0.0
        self.core = Scheduler(SchedulerConfig(**config), self.now)
        self.groups = {}  # the workers of each group, by session number
        self.received = defaultdict(list)  # every message from the core, by session number
        self.results = {}
        self.stopping_tasks = set()  # the tasks whose cancellation was sent to their groups
        self.deletions = []
        self.other_commands = []
        self.connections = {}  # by session number
        self._sessions = {}  # by connection
        self._connection_ids = count(1)
        self._ids = count(1)
        self._submitters = {}
        self.client = self.add_client()

    def check_invariants(self):
        check_invariants(self.core)

    def handle(self, *batch):
        """Pass the events in `batch` to the core. Groups echo pings, and a refusal is raised as a ProtocolError."""
        echoes = []
        for command in self.core.handle(batch, self.now):
            match command:
                case commands.Send(connection, sent_messages):
                    for message in sent_messages:
                        self._deliver_message(connection, message)
                        if type(message) is messages.Ping and self._sessions[connection] in self.groups:
                            echoes.append(events.MessagesReceived(connection, [message]))
                case commands.DeleteKeys(keys):
                    self.deletions += keys
                case commands.Refuse(_, reason):
                    raise ProtocolError(reason)
                case _:
                    self.other_commands.append(command)
        self.groups = {number: group for number, group in self.groups.items() if number in self.core.state.groups}
        if echoes:
            self.handle(*echoes)

    def _deliver_message(self, connection, message):
        if type(message) is messages.Welcome:
            self._sessions[connection], self.connections[message.session] = message.session, connection
            if group := self.core.state.groups.get(message.session):
                self.groups.setdefault(group.number, [FakeWorker(group.number, each.index) for each in group.workers])
        number = self._sessions[connection]
        self.received[number].append(message)
        match message:
            case messages.AssignTasks():
                self.groups[number][message.worker].assignments.update({call.id: message for call in message.calls})
            case messages.StopTasks(ids):
                self.stopping_tasks.update(ids)
            case messages.TaskResults(values):
                self.results.update(values)

    def connect(self, hello):
        """Open a connection with `hello`, and return its session number."""
        self.handle(events.MessagesReceived(connection := next(self._connection_ids), [hello]))
        return self._sessions[connection]

    def disconnect(self, number, *, has_died=True):
        self.handle(events.ConnectionLost(self.connections[number]), *[events.ProcessDied(number)] * has_died)

    def send_messages(self, sender, *sent_messages):
        self.handle(events.MessagesReceived(self.connections[sender], list(sent_messages)))

    def advance_time(self, seconds):
        for _ in range(round(seconds / TICK_SECONDS)):
            self.now += TICK_SECONDS
            self.handle(events.Tick(memory_bytes=2**25))

    def get_status(self):
        return self.core.status.get_status()

    def get_messages(self, number, message_type):
        return [message for message in self.received[number] if type(message) is message_type]

    # Clients.

    def add_client(self, **options):
        return self.connect(messages.ClientHello(Origin(), **options))

    def submit(self, **options):
        return self.submit_many(1, **options)[0]

    def submit_many(
        self,
        task_count,
        *,
        tags=(),
        prefer=(),
        dependencies=(),
        parent=None,
        client=None,
        name="work",
        runtime=RUNTIME,
        **task_options,
    ):
        """`task_options` are `priority` and `retries`. With a `parent`, the tasks are children of that running task."""
        function, *ids = [next(self._ids) for _ in range(1 + task_count)]
        sender = client or self.client
        if parent:
            assignment = self.get_worker(parent).assignments[parent]
            parent = Parent(parent, assignment.owner, assignment.depth)
        task_options = TaskOptions(runtime, tuple(sorted(parse_tags(tags))), parse_tags(prefer), **task_options)
        calls = [Call(id, function, b"arguments", tuple(dependencies)) for id in ids]
        self._submitters.update(dict.fromkeys(ids, sender))
        self.send_messages(sender, messages.Submit(name, task_options, calls, {function: Value(b"function")}, parent))
        return ids

    def retain_object(self, value, client=None):
        id = next(self._ids)
        self._submitters[id] = client or self.client
        self.send_messages(self._submitters[id], messages.RetainObjects({id: value}))
        return id

    def cancel(self, task):
        self.send_messages(self._submitters[task], messages.CancelTasks([task]))

    def release_objects(self, *ids):
        for id in ids:
            self.send_messages(self._submitters[id], messages.ReleaseObjects([id]))

    def get_failure_kind(self, task):
        """Return None if `task` has succeeded."""
        failure = self.results[task].failure
        return failure and failure.kind

    def get_warnings(self):
        return [message.reason for message in self.get_messages(self.client, messages.Unschedulable)]

    # Groups.

    def add_worker(self, **options):
        return self.add_group(1, **options)[0]

    def add_group(self, worker_count, *, tags=(), reserved_for=(), runtimes=(RUNTIME,), id=None, **hello_fields):
        id = id or f"group-{next(self._ids)}"
        reserved_for = parse_tags(reserved_for)
        tags = parse_tags([*tags, *reserved_for])
        specs = [WorkerSpec(f"{id}/{index}", tuple(runtimes), tags, reserved_for) for index in range(worker_count)]
        number = self.connect(messages.GroupHello(Origin("host"), id, specs, **hello_fields))
        return self.groups[number]

    def list_workers(self):
        return [worker for group in self.groups.values() for worker in group]

    def get_assigned_tasks(self, worker):
        """Return the running and prefetched tasks of `worker`, in order of assignment."""
        return list(worker.assignments)

    def get_worker(self, task):
        return next((worker for worker in self.list_workers() if task in worker.assignments), None)

    def finish(self, task, value=None, *, seconds=1.0, worker=None):
        worker = worker or self.get_worker(task)
        del worker.assignments[task]
        self.stopping_tasks.discard(task)
        self.send_messages(
            worker.group, messages.TasksFinished(worker.index, {task: value or Value(b"result")}, seconds)
        )

    def fail(self, task, kind=FailureKind.EXCEPTION, message="it failed", **options):
        self.finish(task, Value(failure=Failure(kind, message)), **options)

    def return_tasks(self, worker, tasks):
        for task in tasks:
            del worker.assignments[task]
        self.send_messages(worker.group, messages.TasksReturned(worker.index, list(tasks)))

    def finish_all(self, *, seconds=1.0):
        """Finish each worker's oldest task in `seconds`, round-robin, until none is left. Return the tasks in order."""
        finished_tasks = []
        while busy_workers := [worker for worker in self.list_workers() if worker.assignments]:
            for worker in busy_workers:
                finished_tasks.append(next(iter(worker.assignments)))
                self.finish(finished_tasks[-1], seconds=seconds, worker=worker)
        return finished_tasks

"""The records that make up the scheduler's state: peers, workers, ready queues, tasks and objects."""

from collections import defaultdict, deque
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf

from msgspec import Struct

from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.protocol.values import INLINE_LIMIT_BYTES, Call, Id, Origin, Value, WorkerSpec
from scaler.tags import expand_tag_prefixes

type ConnectionId = int
type QueueSortKey = tuple[int, int, int, int, ReadyQueue]

MIN_RELIABLE_CALLS = 8  # a measurement of this many calls may lower a duration estimate in one step


# Peers.


@dataclass(eq=False, slots=True, repr=False)
class Peer:
    number: int  # the session number, which clients and groups draw from one range
    origin: Origin
    connection: ConnectionId | None = None
    disconnected_at: float = 0  # meaningful while `connection` is None


@dataclass(eq=False, slots=True, repr=False)
class Session(Peer):
    """A client."""

    is_nested: bool = False
    is_resumed: bool = False  # it was opened under an earlier scheduler
    timeout_seconds: float = RECONNECT_SECONDS
    held_objects: dict[Id, ObjectRecord] = field(default_factory=dict)
    detached_tasks: dict[Id, Task] = field(default_factory=dict)  # its nested tasks that have no submitted parent
    backlogged_queues: set[ReadyQueue] = field(default_factory=set)  # those with a nonzero `backlog_count`
    inline_bytes: int = 0  # of the values in `held_objects`


@dataclass(eq=False, slots=True, repr=False)
class Group(Peer):
    """A worker group: one agent and its workers."""

    id: str = ""
    from_butler: bool = False
    workers: list[Worker] = field(default_factory=list)
    is_draining: bool = False
    lifetime_seconds: float = inf  # the time until its time limit when it joined
    ends_at: float = inf
    missed_ping_count: int = 0
    round_trips_seconds: list[float] = field(default_factory=list)
    store_latency_seconds: float | None = None  # 0 on the built-in store's machine
    prefetch_seconds: float = 0
    memory_bytes: int = 0
    memory_limit_bytes: int = 0


@dataclass(eq=False, slots=True, repr=False)
class Worker:
    group: Group
    index: int
    spec: WorkerSpec
    rank: int  # of two equivalent workers, the one with the higher rank is chosen
    base_class: WorkerClass
    current_class: WorkerClass  # differs from `base_class` while `waiting_parents` is not empty
    is_free: bool = False
    is_in_service: bool = False  # it is counted in its base class's `worker_count`
    tasks: dict[Id, Task] = field(default_factory=dict)  # assigned and not yet reported, including cancelled ones
    waiting_parents: dict[Id, int] = field(default_factory=dict)  # the depths of its tasks with unfinished children
    backlog_seconds: float = 0
    busy_since: float = 0  # the time of its last assignment while `waiting_parents` was empty
    is_prefetch_paused: bool = False  # until it is free again
    consecutive_failure_count: int = 0
    avoid_seconds: float = 0  # grows with `consecutive_failure_count`
    avoided_until: float = -inf  # until then, retries of tasks that failed on it wait for another worker

    def extend_avoidance(self, now: float) -> None:
        self.avoided_until = max(self.avoided_until, now + self.avoid_seconds)


# Placement.


class WorkerClass:
    """The workers that can run the same tasks. Each class has one `bit` in the placement bitmasks."""

    def __init__(self, spec: WorkerSpec, level: int, from_butler: bool, bit: int) -> None:
        self.tags = expand_tag_prefixes((*spec.tags, *spec.reserved_for))
        self.reserved_for = frozenset(spec.reserved_for)
        self.runtimes = frozenset(spec.runtimes)
        self.level = level  # the minimum nesting depth of the tasks that it accepts
        self.bit = bit
        self.worker_count = 0  # in service
        self.free_workers: list[Worker] = []  # sorted by rank
        self.requirements: dict[TaskRequirements, None] = {}  # those that it satisfies
        self.queue_heap: list[QueueSortKey] = []  # entries may be stale
        self.queue_heap_version = -1
        self._static_rank = (bool(spec.reserved_for), "gpu" in self.tags, len(spec.tags), from_butler, level > 0)

    @property
    def scarcity_rank(self) -> tuple[int, ...]:
        """Classes with a lower rank are used first. `worker_count` is bucketed by powers of two, to keep ranks few."""
        return *self._static_rank, -self.worker_count.bit_length()

    def satisfies(self, requirements: TaskRequirements) -> bool:
        return (
            requirements.runtime in self.runtimes
            and requirements.depth >= self.level
            and self.tags.issuperset(requirements.tags)
            and not (self.reserved_for and self.reserved_for.isdisjoint(requirements.tags))
        )


class TaskRequirements:
    """What a set of tasks requires of a worker, and the ready queues of those tasks."""

    def __init__(self, runtime: str, tags: tuple[str, ...], preferred_tags: tuple[str, ...], depth: int) -> None:
        self.runtime = runtime
        self.tags = tags
        self.preferred_tags = preferred_tags
        self.depth = depth
        self.class_mask = 0  # the worker classes that satisfy it
        self.preferred_masks = [0] * len(preferred_tags)  # of those, the classes that have each preferred tag
        self.worker_count = 0  # in service, in those classes
        self.requires_gpu = "gpu" in expand_tag_prefixes(tags)
        self.queues: dict[tuple[int, Session], ReadyQueue] = {}  # by priority and owner

    @property
    def queued_count(self) -> int:
        return sum(queue.queued_count for queue in self.queues.values())

    @property
    def demand(self) -> int:
        """The number of runnable, unassigned tasks, including those that clients have not sent yet."""
        return sum(queue.queued_count + queue.backlog_count for queue in self.queues.values())


class ReadyQueue:
    """The queued tasks of one client that have the same requirements and priority."""

    def __init__(self, requirements: TaskRequirements, priority: int, owner: Session, number: int) -> None:
        self.requirements = requirements
        self.priority = priority
        self.owner = owner
        self.number = number
        self.tasks: deque[Task] = deque()  # entries that are no longer QUEUED are removed lazily
        self.queued_count = 0
        self.backlog_count = 0  # runnable tasks that the owner has not sent yet
        self.unfinished_count = 0
        self.dispatch_sequence = 0  # the sequence number of its last assignment, for round-robin order
        self.heap_mask = 0  # the worker classes that have it in their `queue_heap`
        self.last_warning = ""
        self.warn_at: float | None = None  # set while no worker can run its tasks

    def get_sort_key(self) -> QueueSortKey:
        """Order by highest priority, then fewest eligible workers, then GPU tasks first, then least recently served."""
        scarcity = 2 * self.requirements.worker_count - self.requirements.requires_gpu
        return -self.priority, scarcity, self.dispatch_sequence, self.number, self

    def peek_task(self) -> Task:
        """Return the first QUEUED task. `queued_count` must not be 0."""
        tasks = self.tasks
        while tasks[0].state is not QUEUED:
            tasks.popleft()
        return tasks[0]


# Tasks and objects.


class TaskState(StrEnum):
    """See `transitions.ALLOWED_TRANSITIONS` for the edges between these."""

    PLACEHOLDER = "placeholder"  # known only by its id after a restart, until its client resubmits it
    WAITING = "waiting"  # some input has no value yet
    QUEUED = "queued"  # in a ready queue
    ASSIGNED = "assigned"  # sent to a worker, where it runs or is prefetched
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


# A global is faster to read than an enum attribute, and these are read for every task.
QUEUED, ASSIGNED, SUCCEEDED = TaskState.QUEUED, TaskState.ASSIGNED, TaskState.SUCCEEDED


@dataclass(eq=False, slots=True)
class FunctionStatistics:
    """Task counts and measured durations for one function key."""

    name: str
    key: str = ""
    estimated_seconds: float | None = None  # of the next call
    submits_children: bool = False
    measured_call_count: int = 0
    measured_seconds: float = 0
    submitted_count: int = 0
    succeeded_count: int = 0
    failed_count: int = 0
    cancelled_count: int = 0

    @property
    def unfinished_count(self) -> int:
        return self.submitted_count - self.succeeded_count - self.failed_count - self.cancelled_count

    def add_counts(self, other: FunctionStatistics) -> None:
        self.measured_call_count += other.measured_call_count
        self.measured_seconds += other.measured_seconds
        self.submitted_count += other.submitted_count
        self.succeeded_count += other.succeeded_count
        self.failed_count += other.failed_count
        self.cancelled_count += other.cancelled_count

    def record_duration(self, call_count: int, total_seconds: float) -> None:
        """Update the estimate with `call_count` calls that took `total_seconds` together."""
        self.measured_call_count += call_count
        self.measured_seconds += total_seconds
        mean_seconds, previous_seconds = total_seconds / call_count, self.estimated_seconds
        # An underestimate prefetches tasks behind a slow one, so the estimate rises immediately and falls gradually.
        if previous_seconds is None or mean_seconds > previous_seconds or call_count >= MIN_RELIABLE_CALLS:
            self.estimated_seconds = mean_seconds
        else:
            self.estimated_seconds = (mean_seconds * previous_seconds) ** 0.5


class Submission(Struct, eq=False, gc=False):
    """What the tasks of one `Submit` message share."""

    queue: ReadyQueue
    function: FunctionStatistics
    max_retries: int


class RetryState(Struct, eq=False, gc=False):
    """How a task's earlier attempts ended. Most tasks succeed on the first attempt, and never allocate this."""

    error_count: int = 0  # exceptions and timeouts, limited by `Submission.max_retries`
    crash_count: int = 0  # attempts that lost their process, their group or their result
    interruption_count: int = 0  # attempts that were stopped through no fault of the task
    run_isolated: bool = False  # it was on a group that was lost, so nothing is batched or prefetched with it
    has_lost_children: bool = False  # they were cancelled, so an earlier attempt that still runs is invalid
    failed_workers: tuple[Worker, ...] = ()


class Task(Struct, eq=False, gc=False):
    """A computation that gives the object `result` its value. Only `transitions` changes its state.

    There may be millions, so the cycle collector does not track them. A final state breaks their cycles.
    """

    id: Id
    result: ObjectRecord
    state: TaskState
    call: Call | None = None  # this and `submission` are None before it is submitted and after it has ended
    submission: Submission | None = None
    inputs: tuple[ObjectRecord, ...] | list[ObjectRecord] = ()  # a tuple may be shared between tasks
    pending_input_count: int = 0
    worker: Worker | None = None  # set exactly in the state ASSIGNED
    attempt: int = 0  # how many times it has been assigned
    retry_state: RetryState | None = None
    parent: Task | None = None
    children: dict[Id, Task] | None = None  # the unfinished ones
    depth: int = 0  # of nesting; known once it has a child

    def ensure_retry_state(self) -> RetryState:
        self.retry_state = self.retry_state or RetryState()
        return self.retry_state


class ObjectRecord(Struct, eq=False, gc=False):
    """A client's object or a task's result. With neither `value` nor `producer`, a client has promised the value."""

    id: Id
    holders: tuple[Session, ...] = ()
    value: Value | None = None
    producer: Task | None = None  # until there is a value
    reference_count: int = 0  # from tasks' `inputs` and other objects' `pinned_objects`
    dependents: list[Task] | None = None  # the tasks that wait for the value
    pinned_objects: tuple[ObjectRecord, ...] = ()  # those that the value refers to
    replicas: dict[Group, None] | None = None  # the groups that have had its stored data, oldest first

    def add_replica(self, group: Group) -> bool:
        """Record that `group` has the stored data. Return whether that is new."""
        self.replicas = self.replicas or {}
        is_new = group not in self.replicas
        self.replicas[group] = None
        return is_new


@dataclass(eq=False, slots=True, repr=False)
class ClusterState:
    """The tables that the core's components share."""

    now: float  # the time of the events that are being handled
    sessions: dict[int, Session] = field(default_factory=dict)  # by session number
    groups: dict[int, Group] = field(default_factory=dict)  # by session number
    worker_count: int = 0
    # By the session number of a client: the numbers of the groups that were assigned its tasks.
    groups_by_owner: defaultdict[int, set[int]] = field(default_factory=lambda: defaultdict(set))
    functions: dict[str, FunctionStatistics] = field(default_factory=dict)  # by function key
    evicted_functions: FunctionStatistics = field(default_factory=lambda: FunctionStatistics("evicted"))  # summed
    inline_limit_bytes: int = INLINE_LIMIT_BYTES
    memory_bytes: int = 0  # the scheduler's resident memory at the last tick

    def list_workers(self) -> list[Worker]:
        return [worker for group in self.groups.values() for worker in group.workers]

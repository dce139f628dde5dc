"""The messages between the scheduler and its clients and worker groups. Each message carries a batch."""

from typing import Annotated

from msgspec import Meta, Struct

from scaler.protocol.limits import MAX_WORKERS, Name
from scaler.protocol.status import Status
from scaler.protocol.values import Call, Id, Origin, Parent, StoreAccess, Stored, TaskOptions, Value, WorkerSpec

PING_INTERVAL_SECONDS = 2.0
# How long clients, groups and the built-in store wait for an unreachable scheduler, by default.
RECONNECT_SECONDS = 60.0


class Message(Struct, array_like=True, tag=True):
    """Encoded as an array of the class name and the fields. docs/protocol.md has the rules for extending one."""


# From a client.


class ClientHello(Message):
    """A client's first message, which opens or resumes a session."""

    origin: Origin
    nested: bool = False  # it runs in a worker process, and submits on behalf of tasks
    session: int = 0  # its session number when it reconnects, else 0
    # How long the scheduler keeps the client's tasks and objects while it is disconnected.
    timeout_seconds: Annotated[float, Meta(ge=0)] = RECONNECT_SECONDS


class Submit(Message):
    """Create a task for each of `calls`. The sender holds a reference to each result."""

    name: Name
    task_options: TaskOptions
    calls: list[Call]
    inputs: dict[Id, Value] = {}  # inline inputs of `calls`, retained only until those finish
    parent: Parent | None = None
    function_key: Name = ""  # identifies the function in duration estimates; defaults to `name`


class BacklogReport(Message):
    """The client has `count` runnable tasks with `task_options` that it has not submitted yet."""

    task_options: TaskOptions
    count: int


class RetainObjects(Message):
    """Add a reference to each object in `values`. None declares an object whose value a later message provides."""

    values: dict[Id, Value | None]


class PinReferences(Message):
    """Pin the objects `ids`, which the result of `parent` refers to, for the lifetime of that result."""

    parent: Id
    ids: list[Id]
    inputs: dict[Id, Value] = {}


class ReleaseObjects(Message):
    """Release the client's references to the objects `ids`. An inline result is released on arrival."""

    ids: list[Id]


class CancelTasks(Message):
    """Cancel the tasks `ids`, their dependents and their children."""

    ids: list[Id]


class Resume(Message):
    """Sent after a reconnection. Objects that are not in `ids` are released, and their tasks are cancelled."""

    ids: list[Id]


class Sync(Message):
    """A barrier: the scheduler echoes it after the responses to all earlier messages."""

    number: int


class AcquireLock(Message):
    """Request the cluster-wide lock `name`. Requests are granted in order of arrival, each with `LockAcquired`."""

    name: Name
    request_id: int  # unique within the session
    is_held: bool = False  # the request was granted before a reconnection


class ReleaseLock(Message):
    """Release the lock `name`, or withdraw the request if it is still waiting."""

    name: Name
    request_id: int


class GetStatus(Message):
    """Request a `StatusReport`."""


class Shutdown(Message):
    """Shut down the cluster, unless it is protected."""


class CloseSession(Message):
    """End the session of the sending client or group."""


# From a group.


class GroupHello(Message):
    """A group's first message, which registers its `workers` or resumes its session."""

    origin: Origin
    id: Name
    workers: Annotated[list[WorkerSpec], Meta(max_length=MAX_WORKERS)]
    from_butler: bool = False
    session: int = 0  # its session number when it reconnects, else 0
    assigned: dict[int, list[Id]] = {}  # by worker index: the ids of unreported tasks
    reported: dict[Id, Value] = {}  # its most recent results, which may have been lost with the connection
    lifetime_seconds: float = 0  # remaining until its time limit; 0 for no limit
    owners: list[int] = []  # the sessions whose tasks it has run, and that no `Evict` has named


class TasksFinished(Message):
    """The results or failures of tasks that ran on `worker`, by task id."""

    worker: int
    values: dict[Id, Value]
    seconds: float = 0  # their total duration; 0 if it was not measured


class TasksReturned(Message):
    """The tasks `ids` were not started on `worker`, and must be requeued."""

    worker: int
    ids: list[Id]


class Output(Message):
    """A task's stdout or stderr, which the scheduler forwards to the session `owner`."""

    owner: int
    text: str
    is_error: bool = False


class Draining(Message):
    """The group accepts no new tasks, and exits when its running tasks have finished."""


class StoreLatency(Message):
    """The group's minimum round-trip time to the store; 0 if the store's files are local."""

    seconds: Annotated[float, Meta(ge=0)]


class MemoryUse(Message):
    """The memory usage of the group's container, job or machine. Sent after the echo of a `Ping`."""

    used_bytes: Annotated[int, Meta(ge=0)]
    limit_bytes: Annotated[int, Meta(ge=0)]


class Ping(Message):
    """The scheduler's heartbeat to every peer. A group echoes it."""

    sent_at: float
    workers: int = 0  # the cluster's worker count


# From the scheduler.


class Welcome(Message):
    """The response to an accepted `ClientHello` or `GroupHello`."""

    cluster_id: str
    session: int
    store: StoreAccess
    protected: bool
    workers: int
    has_expired: bool = False  # the resumed session had timed out, so its stored objects may have been deleted


class Token(Message):
    """The only message to a peer that authenticated with a ticket."""

    token: str


class Refused(Message):
    """A fatal protocol error. The scheduler closes the connection, and the peer must not reconnect."""

    reason: str


class TaskResults(Message):
    """The results or failures of tasks that the client holds references to, by task id."""

    values: dict[Id, Value]


class OwnershipTransfer(Message):
    """The result `value` of the task `id`, which refers to other objects. The client becomes their owner.

    `references` has the messages that recreate them after a reconnection, in dependency order.
    """

    id: Id
    value: Value
    references: list[RetainObjects | Submit]


class InlineLimit(Message):
    """Payloads larger than `limit_bytes` must go through the store."""

    limit_bytes: int


class Unschedulable(Message):
    """No worker can run some of the client's tasks. `reason` is shown to the user."""

    reason: str


class LockAcquired(Message):
    request_id: int


class StatusReport(Message):
    status: Status


class AssignTasks(Message):
    """Run `calls` in order on `worker`. `inputs` has the values of all their dependencies."""

    worker: int
    level: int  # selects the worker's process; those of lower levels are blocked on their children
    calls: list[Call]
    inputs: dict[Id, Value]
    owner: int  # the session that owns these tasks and their children
    depth: int  # the nesting depth of `calls`
    inline_limit_bytes: int
    return_timeout_seconds: float  # calls that have not started within this timeout are returned


class RevokeTasks(Message):
    """Return the tasks that `worker` has not started, in `TasksReturned`."""

    worker: int


class StopTasks(Message):
    """Stop the tasks `ids`, and report each in `TasksFinished` or `TasksReturned`."""

    ids: list[Id]


class Prefetch(Message):
    """Download `objects` for a likely next task. Sent only to a group that has reported its `StoreLatency`."""

    objects: list[Stored]


class Evict(Message):
    """Evict cached data for the deleted objects `keys` and the closed sessions `owners`."""

    keys: list[str]
    owners: list[int] = []


class ShuttingDown(Message):
    """The cluster is shutting down, and clients have 10 seconds to download results. Not sent for a restart."""

    stop_groups: bool = False


FromClient = (
    ClientHello
    | Submit
    | BacklogReport
    | RetainObjects
    | PinReferences
    | ReleaseObjects
    | CancelTasks
    | Resume
    | Sync
    | AcquireLock
    | ReleaseLock
    | GetStatus
    | Shutdown
    | CloseSession
)
FromGroup = (
    GroupHello | TasksFinished | TasksReturned | Output | Draining | StoreLatency | MemoryUse | Ping | CloseSession
)
ToClient = (
    Welcome
    | Refused
    | TaskResults
    | OwnershipTransfer
    | InlineLimit
    | Unschedulable
    | Output
    | Sync
    | LockAcquired
    | StatusReport
    | Ping
    | ShuttingDown
)
ToGroup = Welcome | Refused | AssignTasks | RevokeTasks | StopTasks | Prefetch | Evict | Ping | ShuttingDown

"""The data of `scaler status` and the dashboard. These are encoded as maps, and field names are the JSON keys."""

from msgspec import Struct


class TaskCounts(Struct):
    blocked: int = 0  # waiting for dependencies
    queued: int = 0
    running: int = 0  # including tasks that are prefetched to a worker
    done: int = 0
    failed: int = 0
    cancelled: int = 0


class QueueStatus(Struct):
    tags: tuple[str, ...]
    runtime: str
    queued: int
    workers: int
    reason: str


class WorkerStatus(Struct):
    id: str
    tags: tuple[str, ...]
    reserved_for: tuple[str, ...]
    tasks: int


class GroupStatus(Struct):
    id: str
    host: str
    state: str  # starting, running, draining, disconnected or releasing
    workers: list[WorkerStatus]  # connected workers only
    butler: str = ""
    expected_workers: int = 0  # set in the state `starting`
    reason: str = ""  # the Butler's explanation for a group that is not connected
    memory_bytes: int = 0  # the usage of its container, job or machine
    memory_limit_bytes: int = 0

    @property
    def busy_workers(self) -> int:
        return sum(1 for worker in self.workers if worker.tasks)

    @property
    def tags(self) -> list[str]:
        return list(dict.fromkeys(tag for worker in self.workers for tag in worker.tags))


class ButlerStatus(Struct):
    url: str
    problem: str  # the error of its last `/request`; empty on success


class ButlerCallStatus(Struct):
    made_at: float  # in seconds since the epoch
    seconds: float
    butler: str
    path: str
    body: str  # truncated, as is `answer`, the response body
    ok: bool
    answer: str


class FunctionStatus(Struct):
    name: str
    waiting: int  # blocked or queued, excluding clients' backlogs
    running: int
    done: int
    failed: int
    cancelled: int
    mean_seconds: float | None


class FailureStatus(Struct):
    """The failures of `function` with one exception type and source line. `message` is that of the most recent."""

    function: str
    kind: str
    count: int
    seconds_ago: float
    message: str
    traceback: str  # empty unless the task raised an exception


class Status(Struct):
    clients: int
    workers: int
    tasks: TaskCounts
    objects: int
    stored_bytes: int
    queues: list[QueueStatus]
    groups: list[GroupStatus]
    butlers: list[ButlerStatus] = []
    responsiveness: float = 0
    butler_calls: list[ButlerCallStatus] = []  # the most recent calls, oldest first
    functions: list[FunctionStatus] = []
    failures: list[FailureStatus] = []  # newest first
    scheduler_memory_bytes: int = 0

    @property
    def busy_workers(self) -> int:
        return sum(group.busy_workers for group in self.groups)


# For the dashboard only. Times are on the scheduler's monotonic clock.


class Sample(Struct, gc=False):
    at: float
    queued: int
    workers: int
    busy_workers: int
    starting_workers: int
    done: int
    failed: int
    stored_bytes: int
    memory_bytes: int


class GroupEvent(Struct, gc=False):
    at: float
    group: str
    state: str  # a group's state, or "gone"


class Span(Struct, array_like=True, gc=False):
    """Tasks of one function that a worker finished within one period."""

    period: int
    group: str
    worker: int
    function: str
    started_at: float
    ended_at: float = 0
    busy_seconds: float = 0
    tasks: int = 0
    failed: int = 0


class RunningTask(Struct, array_like=True, gc=False):
    group: str
    worker: int
    function: str
    started_at: float


class Update(Struct):
    now: float
    status: Status
    samples: list[Sample]
    events: list[GroupEvent]
    period: int
    spans: list[Span]
    running: list[RunningTask]

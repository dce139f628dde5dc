"""The inputs (events) and outputs (commands) of `GroupStateMachine`. The scheduler's messages are events too."""

from msgspec import Struct

from scaler.protocol.messages import Evict, Message, TasksFinished
from scaler.protocol.process import CallBatch, Finished, Preloaded, Progress, Skipped
from scaler.protocol.values import Stored


class Event(Struct, gc=False):
    pass


class Command(Struct, gc=False):
    pass


# The group's lifecycle.


class Started(Event):
    pass


class DrainRequested(Event):
    """Finish the running calls, return the others, and then shut down."""


class ShutdownRequested(Event):
    """Leave the cluster and interrupt the running calls."""

    error: BaseException | None = None


class TimerFired(Event):
    pass


class SetTimer(Command):
    """Deliver `TimerFired` after `delay_seconds`. This replaces a pending timer."""

    delay_seconds: float


class Exit(Command):
    error: BaseException | None


# The scheduler.


class SchedulerConnected(Event):
    must_store_results: bool  # whether each `TasksFinished` has to pass through `StoreResults` before it is sent


class SchedulerDisconnected(Event):
    pass


class JoinCluster(Command):
    """Connect to the scheduler, and reconnect whenever the connection is lost."""

    function_names: list[str]


class LeaveCluster(Command):
    pass


class SendToScheduler(Command):
    messages: list[Message]


class ReportMemoryUse(Command):
    pass


# Worker processes. `process_number` is assigned by the state machine and is never reused.


class ProcessReported(Event):
    process_number: int
    message: Finished | Skipped | Preloaded


class ProcessExited(Event):
    """Delivered after all of the process's messages."""

    process_number: int
    reason: str  # completes the sentence "the process ..."
    progress: Progress


class DeadlineRead(Event):
    process_number: int
    current_call: int
    deadline: float


class ProgressRead(Event):
    process_number: int
    progress: Progress


class SpawnProcess(Command):
    process_number: int
    worker_index: int


class SendToProcess(Command):
    process_number: int
    message: CallBatch | Evict


class RevokeCalls(Command):
    process_number: int
    below_call_number: int


class ReadDeadline(Command):
    """Answered by `DeadlineRead`."""

    process_number: int


class ReadProgress(Command):
    """Answered by `ProgressRead`."""

    process_number: int


class InterruptCall(Command):
    process_number: int
    call_number: int


class KillProcess(Command):
    process_number: int


# Stored objects.


class InputsFetched(Event):
    process_number: int
    first_call: int


class ResultsStored(Event):
    report: TasksFinished


class FetchInputs(Command):
    """Copy `objects` to this machine for the batch that starts at `first_call`. Answered by `InputsFetched`."""

    process_number: int
    first_call: int
    objects: list[Stored]


class PrefetchObjects(Command):
    objects: list[Stored]


class EvictObjects(Command):
    keys: list[str]


class StoreResults(Command):
    """Put the results over `inline_limit_bytes` in the store, updating `report`. Answered by `ResultsStored`."""

    report: TasksFinished
    inline_limit_bytes: int

"""What the agent knows about one worker process."""

from collections import deque
from dataclasses import dataclass, field
from enum import Enum, auto

from scaler.protocol.process import CallBatch
from scaler.protocol.values import Call, Id, Value


class ProcessPhase(Enum):
    ACCEPTING = auto()
    REVOKING = auto()  # its unstarted calls are revoked; it accepts batches again when it has no calls left
    INTERRUPTED = auto()  # its running call is cleaning up; it exits when that call ends
    RETIRED = auto()  # it is exiting, and the worker's next batch goes to another process


@dataclass(eq=False, slots=True)
class ProcessState:
    number: int
    worker_index: int
    level: int  # a worker has one process per level; those of lower levels are waiting for nested tasks
    phase: ProcessPhase = ProcessPhase.ACCEPTING

    calls: dict[int, Call] = field(default_factory=dict)  # unreported, by call number
    next_call_number: int = 1
    last_finished_task: Id = 0
    last_active_at: float = 0
    unsent_batches: deque[CallBatch] = field(default_factory=deque)  # the first is waiting for its inputs
    fetching_batches: set[int] = field(default_factory=set)  # by the number of their first call

    revoke_after_seconds: float = 0  # unstarted calls are revoked after this time without a report
    revoked_below: int = 0
    revoked_at: float | None = None  # set until the control block has been read
    has_timeouts: bool = False
    overdue_call: int = 0  # seen past its deadline once; a second read confirms it
    stop_outcomes: dict[int, Value] = field(default_factory=dict)  # of cancelled and timed-out calls, by call number
    interrupted_call: int = 0
    kill_at: float | None = None
    predates_drain: bool = False

    cached_keys: set[str] = field(default_factory=set)  # the stored objects that it may have cached
    owners: set[int] = field(default_factory=set)  # the sessions whose tasks it has been sent

    @property
    def has_queued_calls(self) -> bool:
        """Whether it has been sent calls that could be stuck behind a slow one."""
        return len(self.calls) > 1 and self.phase is ProcessPhase.ACCEPTING and not self.unsent_batches

    @property
    def may_time_out(self) -> bool:
        return self.has_timeouts and bool(self.calls) and self.phase in (ProcessPhase.ACCEPTING, ProcessPhase.REVOKING)

"""Messages between a group's agent and one of its worker processes.

The agent numbers the calls that it sends to a process consecutively from 1, and the process runs them in that order.
In every message, `first` is the number of the first call that the message covers.
"""

from typing import NamedTuple

from scaler.protocol.messages import Evict, Message, Output, Welcome
from scaler.protocol.values import Call, Id, Value

# Until it receives `Evict`, a process may cache the mapping of an object of at least this size, and the deserialized
# form of any object that has an identity.
MIN_CACHED_MAPPING_BYTES = 4 * 2**20


class CallBatch(Message):
    """A batch of calls. The other fields are those of the scheduler's `AssignTasks`."""

    first: int
    calls: list[Call]
    inputs: dict[Id, Value]
    owner: int
    depth: int
    inline_limit_bytes: int


class Finished(Message):
    """The outcomes of consecutive calls, which together ran for `seconds`."""

    first: int
    values: list[Value]
    seconds: float


class Skipped(Message):
    """The process will not start these `count` calls, because they were revoked or because it is about to exit."""

    first: int
    count: int


class Preloaded(Message):
    """The first message of a Python process that has a preload hook or offers the functions `names`."""

    error: str
    names: list[str]


class Progress(NamedTuple):
    """The contents of a process's control block."""

    current_call: int  # 0 before the first call
    deadline: float  # of the current call, in seconds of the monotonic clock; 0 for none
    journal_first_call: int
    journal_values: list[Value]


# External programs: worker processes in other languages.

PROGRAM_PROTOCOL_VERSION = 2
CHANNEL_DESCRIPTOR = 3
CONTROL_BLOCK_DESCRIPTOR = 4

Result = bytes | tuple[str]  # a MessagePack value, or an error message


class Offer(Message):
    """A program's first message: its protocol version and the names of its functions."""

    version: int
    names: list[str]


class Calls(Message):
    """Calls of the function `name`, for an external program. Arguments are None for a call that has already failed."""

    first: int
    name: str
    arguments: list[bytes | None]
    timeouts_seconds: list[float]


class Results(Message):
    """A program's equivalent of `Finished`."""

    first: int
    results: list[Result]
    seconds: float


ToProcess = Welcome | CallBatch | Evict
FromProcess = Finished | Skipped | Output | Preloaded
ToProgram = Calls
FromProgram = Offer | Results | Skipped

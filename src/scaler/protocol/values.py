"""The records in messages. Payloads are opaque bytes, which only clients and workers deserialize."""

import sys
from enum import IntEnum, StrEnum
from typing import Annotated

from msgspec import Meta, Struct

from scaler.protocol.limits import MAX_TRACEBACK_LENGTH, Depth, Name, Runtimes, Tags, WorkerTags

Id = int
"""Identifies a task or an object. The high bits are a session number, so clients allocate ids independently."""

SEQUENCE_BITS = 36
SESSION_NUMBERS = 2 ** (63 - SEQUENCE_BITS)

# A larger payload goes through the store, so that the scheduler's memory is independent of data sizes.
INLINE_LIMIT_BYTES = 4096
# The inline limit once the budget for inline payloads is exhausted. A store key would be as large.
TINY_LIMIT_BYTES = 128
Inline = Annotated[bytes, Meta(max_length=INLINE_LIMIT_BYTES)]

# Pickled code runs only on the minor version of Python that pickled it.
PYTHON_RUNTIME = f"python:{sys.version_info.major}.{sys.version_info.minor}"

# The prefix that turns a function's name into its runtime.
FUNCTION_RUNTIME = "function:"
REFERENCE_EXTENSION = 1  # the MessagePack extension type of an id in a named function's arguments


class Record(Struct, array_like=True, gc=False):
    """Encoded as an array of the fields."""


class Stored(Record):
    """The key and the size in bytes of a payload in the object store."""

    key: Name
    size: int


class FailureKind(StrEnum):
    EXCEPTION = "exception"
    CANCELLED = "cancelled"
    TIMEOUT = "timeout"
    PROCESS_DIED = "process_died"
    WORKER_DIED = "worker_died"
    NO_WORKER = "no_worker"
    MISSING = "missing"
    STORAGE = "storage"
    DISCONNECTED = "disconnected"

    @classmethod
    def _missing_(cls, value: object) -> FailureKind:
        """Decode an unknown `value`, from a later release, as EXCEPTION."""
        return cls.EXCEPTION


class Failure(Record):
    kind: FailureKind
    message: str = ""
    traceback: Annotated[str, Meta(max_length=MAX_TRACEBACK_LENGTH)] = ""  # for the status; not forwarded to clients


class Profiling(IntEnum):
    NONE = 0
    CHEAP = 1  # reports the process's lifetime peak memory
    EXACT = 2


class Profile(Record):
    duration_s: float
    memory_peak: int
    cpu_time_s: float


class Value(Record):
    """An object, or the result or failure of a task."""

    data: Inline | Stored = b""  # with `failure`: the serialized exception, if any
    failure: Failure | None = None
    references: tuple[Id, ...] = ()  # the ids of the objects that `data` refers to
    identity: bytes = b""  # if set, a worker process deserializes the data once and caches it
    profile: Profile | None = None


def create_failure(kind: FailureKind, message: str = "") -> Value:
    return Value(failure=Failure(kind, message))


CANCELLED = create_failure(FailureKind.CANCELLED)


class Call(Record):
    """The per-task fields that a worker requires."""

    id: Id
    function: Id
    arguments: Inline | Id
    dependencies: tuple[Id, ...] = ()  # the ids that the function and arguments refer to
    timeout_seconds: float = 0
    profiling: Profiling = Profiling.NONE
    context: Id = 0  # an additional input that is shared between calls; 0 for none
    index: int = 0  # the submission index, which seeds the task's random stream; opaque to the scheduler


class TaskOptions(Record):
    """The scheduling options that the tasks of one `Submit` share."""

    runtime: Name
    tags: Tags = ()
    preferred_tags: Tags = ()
    priority: int = 0
    retries: int = 0


class Parent(Record):
    """The running task on whose behalf a nested client submits."""

    id: Id
    owner: int
    depth: Depth


class WorkerSpec(Record):
    """The runtimes and tags that a worker registers with."""

    id: Name
    runtimes: Runtimes
    tags: WorkerTags = ()
    reserved_for: Tags = ()


class Origin(Record):
    """A peer's host and process. On its own machine, the scheduler uses it to detect that the peer has exited."""

    host: Name = ""
    machine: Name = ""  # identifies the process id namespace
    process_id: int = 0


class StoreAccess(Record):
    """The settings with which peers connect to the cluster's object store."""

    url: str  # empty: the built-in store, on the scheduler's own port
    directory_name: str  # the name of a built-in store's directory, for direct access on its machine
    compression: str

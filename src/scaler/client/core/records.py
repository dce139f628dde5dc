"""The records that the client's state machine operates on."""

from collections.abc import Sequence
from typing import Any, Protocol

from msgspec import Struct

from scaler.protocol.values import Call, Id, Parent, TaskOptions, Value


class Scope:
    """Groups the tasks and objects that one `Client` has created since its last `clear()`."""

    is_cleared = False


class ObjectPin:
    """Keeps `value` in the cluster until the pin is garbage collected. `inner_handles` match `value.references`."""

    __slots__ = ("__weakref__", "buffer", "inner_handles", "is_loaded", "is_result", "scope", "value")

    def __init__(self, value: Value, inner_handles: Sequence[Handle], scope: Scope, *, is_result: bool = False) -> None:
        self.value = value
        self.inner_handles = inner_handles
        self.scope = scope
        self.is_result = is_result  # the program may read it after the session has closed
        self.is_loaded = False
        self.buffer: Any = None  # the stored data, if it was still unloaded when the session closed


class Receiver(Protocol):
    """Receives the outcomes of a submission: a future, or a chunk of a map."""

    def resolve(self, id: Id, value: Value, pin: ObjectPin | None) -> None:
        """Accept `value` as the outcome of `id`. It stays in the cluster for as long as `pin` is referenced."""


class Handle(Receiver, Protocol):
    """A task or an object that can be an input of other tasks. `value` is None until it is resolved."""

    id: Id
    value: Value | None
    pin: ObjectPin | None
    scope: Scope
    code_dependencies: Any


class TaskTemplate(Struct, gc=False):
    """The fields of a `Submit` message that all of its calls share."""

    name: str
    task_options: TaskOptions
    parent: Parent | None = None
    function_key: str = ""


class Submission(Struct, eq=False):
    """Unfinished tasks with one `receiver`. Without a `template`, it stands for an object that is promised."""

    receiver: Receiver
    scope: Scope
    template: TaskTemplate | None = None
    calls: list[Call] = []
    inputs: list[Handle] = []
    inline_argument_bytes: int = 0
    stored_argument_bytes: int = 0
    bytes_per_task: int = 0  # of the scheduler's memory; 0 until the tasks are sent
    backlog: Any = None  # the `Backlog` that it is in, or has passed through
    is_held_back: bool = False


def needs_pin(value: Value) -> bool:
    """Return whether `value` is stored or refers to other objects. Any other value is resent when a task needs it."""
    return type(value.data) is not bytes or bool(value.references)

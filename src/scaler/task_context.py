"""The context of the running task, for nested clients. `current` is None outside a worker process."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from scaler.protocol.values import Id, Parent
from scaler.transport.address import Address


class NestedSession(Protocol):
    def adopt(self, handle: Any) -> Any: ...

    def end_task(self, parent_id: Id, returned_handles: tuple[Any, ...]) -> None: ...


@dataclass(slots=True)
class TaskContext:
    scheduler: Address
    token: str
    cluster_id: str
    task: Id = 0  # 0 between tasks
    owner: int = 0
    depth: int = 0
    call_count: int = 0  # of `submit` and `map` in this task
    # They cache the functions and contexts of nested tasks, until the process is idle or serves another owner.
    shared_serializers: dict[object, Any] = field(default_factory=dict)
    streams_output: bool = False  # inherited by nested tasks
    session: NestedSession | None = None  # shared by all the clients of this process

    @property
    def parent(self) -> Parent:
        return Parent(self.task, self.owner, self.depth)


current: TaskContext | None = None

"""A reference to an object that `send_object` has stored in the cluster."""

from typing import Any

from scaler.client.core.records import Handle
from scaler.errors import MissingObjects
from scaler.protocol.values import Stored
from scaler.serialization.references import Referable, ReferenceKind, reduce_reference


class ObjectReference(Referable):
    """Pass it to a task in place of the object. The object is deleted when nothing refers to it."""

    __slots__ = ("__weakref__", "handle", "name")

    def __init__(self, handle: Handle, name: str | None = None) -> None:
        """`handle` is the finished future that holds the object. `name` appears in messages."""
        self.handle = handle
        self.name = name

    @property
    def object_id(self) -> bytes:
        return self.handle.id.to_bytes(8)

    @property
    def size(self) -> int:
        """The serialized size in bytes."""
        assert self.handle.value
        data = self.handle.value.data
        return data.size if isinstance(data, Stored) else len(data)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectReference) and other.handle.id == self.handle.id

    def __hash__(self) -> int:
        return hash(self.handle.id)

    def __reduce__(self) -> tuple[Any, ...]:
        if self.handle.scope.is_cleared:
            raise MissingObjects(f"{self!r} was dropped by clear(): send the object again")
        return reduce_reference(self.handle, ReferenceKind.OBJECT)

    def __repr__(self) -> str:
        return f"<ObjectReference {self.name or self.object_id.hex()}>"

"""The table of objects: their values, sizes, replicas and reference counts.

An object is removed when no session holds it, nothing refers to it and no task is producing it. Chains of references
may be a million long, so nothing here recurses.
"""

from collections.abc import Iterable

from scaler.protocol.values import FailureKind, Id, Stored, Value, create_failure
from scaler.scheduler.core.commands import Outbox
from scaler.scheduler.core.state import Group, ObjectRecord, TaskState

MISSING = create_failure(FailureKind.MISSING, "the task needs an object or a result that the cluster no longer has")


class ObjectDirectory:
    def __init__(self, outbox: Outbox) -> None:
        self.records: dict[Id, ObjectRecord] = {}
        self.key_counts: dict[str, int] = {}  # objects per store key: dependents share a stored exception
        self.inline_bytes = 0  # of values, and of the arguments of unfinished tasks
        self.stored_bytes = 0
        self._outbox = outbox

    def ensure_record(self, id: Id) -> ObjectRecord:
        """Return the object `id`, which is created without a value if it is unknown."""
        return self.records.get(id) or self.records.setdefault(id, ObjectRecord(id))

    def set_value(self, record: ObjectRecord, value: Value) -> None:
        """Give `record` its `value`, account for the size, and send the outcome to its holders."""
        record.value = value
        inline_size = 0
        if type(data := value.data) is bytes:
            inline_size = len(data)
            self.inline_bytes += inline_size
        elif isinstance(data, Stored):
            self.key_counts[data.key] = self.key_counts.get(data.key, 0) + 1
            self.stored_bytes += data.size if self.key_counts[data.key] == 1 else 0
        outcomes = self._outbox.outcomes
        for session in record.holders:
            session.inline_bytes += inline_size
            if session not in outcomes:
                outcomes[session] = {}
            outcomes[session][record.id] = value
            if value.references:
                self._outbox.outcomes_with_references.append((session, record.id))

    def pin_objects(self, record: ObjectRecord, ids: Iterable[Id]) -> None:
        """Keep the known objects among `ids` for as long as `record` exists."""
        pinned_objects = [other for id in ids if (other := self.records.get(id)) and other is not record]
        for other in pinned_objects:
            other.reference_count += 1
        record.pinned_objects += tuple(pinned_objects)

    def unpin_objects(self, record: ObjectRecord) -> tuple[ObjectRecord, ...]:
        """Release the pins of `record`. Return the objects, which the caller must pass to `remove_unreferenced`."""
        pinned_objects, record.pinned_objects = record.pinned_objects, ()
        for other in pinned_objects:
            other.reference_count -= 1
        return pinned_objects

    def remove_unreferenced(self, candidates: list[ObjectRecord]) -> None:
        """Remove those of `candidates` that are unreferenced, and then the objects that only they had pinned."""
        records = self.records
        for record in candidates:  # the list grows
            if record.reference_count or record.holders or records.get(record.id) is not record:
                continue
            if (value := record.value) is None:
                if (task := record.producer) and (task.state is not TaskState.PLACEHOLDER or task.children):
                    continue
                record.producer = None
            elif type(value.data) is bytes:
                self.inline_bytes -= len(value.data)
            else:
                self._release_stored_data(record, value)
            del records[record.id]
            if record.pinned_objects:
                candidates += self.unpin_objects(record)

    def discard_result(self, value: Value, group: Group) -> None:
        """Delete the stored data of `value`, an unused result from `group`, unless an object has the same key."""
        if isinstance(value.data, Stored) and value.data.key not in self.key_counts:
            self._outbox.deletions.append(value.data.key)
            self._outbox.evictions.setdefault(group, []).append(value.data.key)

    def _release_stored_data(self, record: ObjectRecord, value: Value) -> None:
        assert isinstance(value.data, Stored)
        key = value.data.key
        self.key_counts[key] -= 1
        if not self.key_counts[key]:
            del self.key_counts[key]
            self.stored_bytes -= value.data.size
            self._outbox.deletions.append(key)
        for group in record.replicas or ():
            self._outbox.evictions.setdefault(group, []).append(key)
        record.replicas = None

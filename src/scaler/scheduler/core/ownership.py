"""Which sessions hold which objects, and the transfer of references when a task returns futures."""

from collections.abc import Iterable, Iterator

from scaler.protocol.messages import OwnershipTransfer, RetainObjects, Submit
from scaler.protocol.values import Call, Id, Stored, TaskOptions
from scaler.scheduler.core.commands import Outbox
from scaler.scheduler.core.object_directory import MISSING, ObjectDirectory
from scaler.scheduler.core.state import ObjectRecord, Session


def get_input_ids(call: Call) -> list[Id]:
    return [call.function, call.context, *call.dependencies] if call.context else [call.function, *call.dependencies]


class Ownership:
    def __init__(self, outbox: Outbox, objects: ObjectDirectory) -> None:
        self._outbox = outbox
        self._objects = objects

    def retain_object(self, session: Session, record: ObjectRecord, *, send_outcome: bool = False) -> None:
        """Make `session` a holder of `record`. With `send_outcome`, also send it the value if there is one."""
        value = record.value
        if record.id not in session.held_objects:
            session.held_objects[record.id] = record
            record.holders += (session,)
            if value and isinstance(value.data, bytes):
                session.inline_bytes += len(value.data)
        if value and send_outcome:
            self._outbox.outcomes.setdefault(session, {})[record.id] = value
            if value.references:
                self._outbox.outcomes_with_references.append((session, record.id))

    def release_objects(self, session: Session, ids: Iterable[Id]) -> None:
        """Remove `session` from the holders of the objects `ids`. Ids that it does not hold are ignored."""
        held_objects = session.held_objects
        released_records = []
        for id in ids:
            if (record := held_objects.pop(id, None)) is not None:
                holders = record.holders
                record.holders = () if len(holders) == 1 else tuple(other for other in holders if other is not session)
                if (value := record.value) is not None and type(data := value.data) is bytes:
                    session.inline_bytes -= len(data)
                released_records.append(record)
        self._objects.remove_unreferenced(released_records)

    def transfer_references(self) -> None:
        """Replace each pending outcome that refers to other objects by a message that transfers those too."""
        outbox = self._outbox
        transfers, outbox.outcomes_with_references = outbox.outcomes_with_references, []
        for session, id in transfers:
            if value := outbox.outcomes.get(session, {}).pop(id, None):
                references = [
                    self._transfer_reference(session, referenced)
                    for referenced in self._walk_postorder(value.references)
                ]
                outbox.messages.setdefault(session, []).insert(0, OwnershipTransfer(id, value, references))

    def _transfer_reference(self, new_owner: Session, id: Id) -> RetainObjects | Submit:
        """Make `new_owner` hold the object `id`. Return the message that recreates it after a restart."""
        if (record := self._objects.records.get(id)) is None:
            return RetainObjects({id: MISSING})
        if record.value is None or record.value.references or isinstance(record.value.data, Stored):
            self.retain_object(new_owner, record)
        task = record.producer
        if not (task and task.submission and task.call):
            return RetainObjects({id: record.value})
        queue, function = task.submission.queue, task.submission.function
        runtime, tags = queue.requirements.runtime, queue.requirements.tags
        task_options = TaskOptions(
            runtime, tags, queue.requirements.preferred_tags, queue.priority, task.submission.max_retries
        )
        return Submit(function.name, task_options, [task.call], function_key=function.key)

    def _walk_postorder(self, root_ids: tuple[Id, ...]) -> Iterator[Id]:
        """Yield the ids that are reachable from `root_ids`, each after those that it refers to."""
        visited_ids: set[Id] = set()
        stack: list[tuple[Id, Iterator[Id]]] = [(0, iter(root_ids))]
        while stack:
            if (id := next(stack[-1][1], None)) is None:
                if (finished_id := stack.pop()[0]) and stack:
                    yield finished_id
            elif id not in visited_ids:
                visited_ids.add(id)
                stack.append((id, iter(self._get_referenced_ids(id))))

    def _get_referenced_ids(self, id: Id) -> Iterable[Id]:
        record = self._objects.records.get(id)
        if record and record.value:
            return record.value.references
        return get_input_ids(record.producer.call) if record and record.producer and record.producer.call else ()

"""Handles clients' messages, and the start and end of their sessions."""

from msgspec.structs import replace

from scaler.errors import ProtocolError
from scaler.protocol import messages
from scaler.protocol.messages import RECONNECT_SECONDS, Message
from scaler.protocol.values import CANCELLED, INLINE_LIMIT_BYTES, SEQUENCE_BITS, Id, Origin, TaskOptions, Value
from scaler.scheduler.core.commands import Outbox, SaveClientTimeout
from scaler.scheduler.core.locks import LockTable
from scaler.scheduler.core.object_directory import ObjectDirectory
from scaler.scheduler.core.ownership import Ownership
from scaler.scheduler.core.placement.workers import WorkerPool
from scaler.scheduler.core.recovery import Recovery
from scaler.scheduler.core.state import ClusterState, FunctionStatistics, ObjectRecord, Session, Submission, Task
from scaler.scheduler.core.task_output import OutputForwarder
from scaler.scheduler.core.transitions import Transitions, is_normal_completion


class ClientEvents:
    def __init__(
        self,
        state: ClusterState,
        outbox: Outbox,
        objects: ObjectDirectory,
        ownership: Ownership,
        workers: WorkerPool,
        transitions: Transitions,
        recovery: Recovery,
        output: OutputForwarder,
        default_timeout_seconds: float,
    ) -> None:
        """`default_timeout_seconds` applies to calls that have no timeout of their own; 0 means no limit."""
        self._state = state
        self._outbox = outbox
        self._objects = objects
        self._ownership = ownership
        self._index = workers.index
        self._locality = workers.locality
        self._transitions = transitions
        self._recovery = recovery
        self._output = output
        self._default_timeout_seconds = default_timeout_seconds
        self._locks = LockTable(outbox)
        self._update_lock_grace_period()

    def on_hello(self, session: Session, hello: messages.ClientHello) -> None:
        """Apply `hello` to `session`, which is new or has reconnected."""
        if hello.session:
            self._recovery.on_client_reconnected(session)
        session.origin, session.is_nested, session.timeout_seconds = hello.origin, hello.nested, hello.timeout_seconds
        if _has_saved_timeout(session):
            self._outbox.commands.append(SaveClientTimeout(session.number, session.timeout_seconds))
        if self._state.inline_limit_bytes != INLINE_LIMIT_BYTES:
            self._outbox.send(session, messages.InlineLimit(self._state.inline_limit_bytes))
        self._output.on_writable(session)

    def on_message(self, session: Session, message: Message) -> None:
        match message:
            case messages.Submit():
                self._on_submit(session, message)
            case messages.ReleaseObjects():
                self._ownership.release_objects(session, message.ids)
            case messages.RetainObjects(values):
                self._on_retain_objects(session, values)
            case messages.BacklogReport(task_options, count):
                queue = self._index.ensure_queue(task_options, 0, session)
                queue.backlog_count = max(0, count)
                (session.backlogged_queues.add if queue.backlog_count else session.backlogged_queues.discard)(queue)
            case messages.CancelTasks(ids):
                for record in filter(None, map(self._objects.records.get, ids)):
                    self._transitions.resolve_object(record, CANCELLED)
            case messages.PinReferences(parent_id, ids, inputs):
                input_records = self._transitions.add_values(inputs)
                result = self._objects.records.get(parent_id)
                if result and (result.value is None or not result.pinned_objects):
                    self._objects.pin_objects(result, ids)
                self._objects.remove_unreferenced(input_records)
            case messages.Resume(ids):
                self._on_resume(session, set(ids))
            case messages.Sync():
                self._outbox.send(session, message)
            case messages.AcquireLock(name, request_id, is_held):
                self._locks.acquire(session, name, request_id, is_held=is_held)
            case messages.ReleaseLock(name, request_id):
                self._locks.release(session, name, request_id)
            case _:
                raise ProtocolError(f"a client may not send {type(message).__name__}")

    def _on_retain_objects(self, session: Session, values: dict[Id, Value | None]) -> None:
        for id, value in values.items():
            self._ownership.retain_object(session, record := self._objects.ensure_record(id))
            if value:
                self._transitions.add_values({id: value})
                self._locality.add_client_replica(record, session)
            self._outbox.outcomes.get(session, {}).pop(id, None)

    def _on_submit(self, session: Session, submit: messages.Submit) -> None:
        records, transitions = self._objects.records, self._transitions
        owner, depth, parent, parent_result, task_options = session, 0, None, None, submit.task_options
        if submit.parent:
            if self._recovery.is_window_open:  # the parent's group and client may have yet to reconnect
                self._objects.ensure_record(submit.parent.id)
            parent_result = records.get(submit.parent.id)
            if not parent_result or (parent_result.value and not is_normal_completion(parent_result.value)):
                for call in submit.calls:  # the parent was stopped while it submitted these
                    record = records.get(call.id) or transitions.add_values({call.id: CANCELLED})[0]
                    self._ownership.retain_object(session, record, send_outcome=True)
                return
            owner, depth = self._ensure_owner(submit.parent.owner), submit.parent.depth + 1
            if not parent_result.value:
                parent = transitions.ensure_producer(parent_result)
                parent.depth = submit.parent.depth
                task_options = _inherit_reservation(parent, task_options)
        key = submit.function_key or submit.name
        if (function := self._state.functions.get(key)) is None:
            function = self._state.functions[key] = FunctionStatistics(submit.name, key)
        for call in submit.calls if self._default_timeout_seconds else ():
            call.timeout_seconds = call.timeout_seconds or self._default_timeout_seconds
        temporary_records = transitions.add_values(submit.inputs)
        for record in temporary_records:  # a call that fails immediately must not free the inputs of later calls
            record.reference_count += 1
        submission = Submission(self._index.ensure_queue(task_options, depth, owner), function, task_options.retries)
        transitions.submit_tasks(session, submission, submit.calls, parent, submit.inputs)
        for record in temporary_records:
            record.reference_count -= 1
        self._objects.remove_unreferenced([*temporary_records, parent_result] if parent_result else temporary_records)

    def _ensure_owner(self, number: int) -> Session:
        """Return the session `number`. If it has yet to reconnect, create one that the status does not count."""
        sessions = self._state.sessions
        if number not in sessions:
            sessions[number] = Session(number, Origin(), disconnected_at=self._state.now, is_nested=True)
            sessions[number].timeout_seconds = max(RECONNECT_SECONDS, self._recovery.get_remaining_seconds(number))
        return sessions[number]

    def _on_resume(self, session: Session, claimed_ids: set[Id]) -> None:
        unclaimed_records = [record for id, record in session.held_objects.items() if id not in claimed_ids]
        for record in unclaimed_records:
            # Another session's task is not cancelled: the message that transferred it may just have been lost.
            if record.id >> SEQUENCE_BITS == session.number:
                self._transitions.resolve_object(record, CANCELLED)
        self._reset_session(session, [record.id for record in unclaimed_records])
        self._recovery.on_resume(session, claimed_ids)

    def _reset_session(self, session: Session, dropped_ids: list[Id]) -> None:
        """Clear the backlogs of `session`, and drop the objects `dropped_ids` with their unsent outcomes."""
        while session.backlogged_queues:
            session.backlogged_queues.pop().backlog_count = 0
        self._ownership.release_objects(session, dropped_ids)
        outcomes = self._outbox.outcomes.get(session, {})
        for id in dropped_ids if outcomes else ():
            outcomes.pop(id, None)

    def remove_session(self, session: Session) -> None:
        """Cancel the tasks of the disconnected `session`, and release its objects and locks."""
        for record in [record for record in session.held_objects.values() if record.value is None]:
            if _is_cancelled_with(session, record):
                self._transitions.resolve_object(record, CANCELLED)
        while session.detached_tasks:
            self._transitions.resolve_object(next(iter(session.detached_tasks.values())).result, CANCELLED)
        self._reset_session(session, list(session.held_objects))
        del self._state.sessions[session.number]
        self._locks.release_all(session)
        self._recovery.on_session_removed(session)
        self._evict_owner(session.number)
        if _has_saved_timeout(session):
            self._outbox.commands.append(SaveClientTimeout(session.number, None))

    def _evict_owner(self, number: int) -> None:
        self._output.remove_session(number)
        for group_number in sorted(self._state.groups_by_owner.pop(number, ())):
            if group := self._state.groups.get(group_number):
                self._outbox.send(group, messages.Evict([], [number]))

    def on_tick(self) -> None:
        state = self._state
        for session in list(state.sessions.values()):
            if session.connection is None and state.now - session.disconnected_at > session.timeout_seconds:
                self.remove_session(session)
        for number in [number for number in state.groups_by_owner if number not in state.sessions]:
            if not self._recovery.may_resume(number):  # a reconnected group has named a session that has ended
                self._evict_owner(number)
        self._update_lock_grace_period()

    def _update_lock_grace_period(self) -> None:
        if self._state.now >= self._recovery.grace_period_ends_at:
            self._locks.end_grace_period()


def _has_saved_timeout(session: Session) -> bool:
    """Return whether the timeout of `session` is saved in the store.

    A restarted scheduler waits `RECONNECT_SECONDS` for any client, so only longer timeouts are saved.
    """
    return session.timeout_seconds > RECONNECT_SECONDS and not session.is_nested


def _is_cancelled_with(session: Session, record: ObjectRecord) -> bool:
    """Return whether the end of `session` cancels `record`, which it holds and which has no value.

    A nested task belongs to its parent's owner, and not to the worker process that submitted it.
    """
    task = record.producer
    if not (task and task.submission):
        return len(record.holders) == 1 and not (task and task.worker)
    has_unknown_parent = task.parent and not (task.parent.call or task.parent.worker or session.is_resumed)
    return task.submission.queue.owner is session or bool(has_unknown_parent)


def _inherit_reservation(parent: Task, task_options: TaskOptions) -> TaskOptions:
    """Return `task_options` with the tags by which `parent` was admitted to a reserved worker."""
    if not (parent.worker and (reserved_tags := parent.worker.current_class.reserved_for)):
        return task_options
    if parent.submission:
        reserved_tags = reserved_tags.intersection(parent.submission.queue.requirements.tags)
    return replace(task_options, tags=tuple(sorted(reserved_tags.union(task_options.tags))))

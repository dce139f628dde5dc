"""The state of one client session. The program's commands and the scheduler's messages go in; messages come out.

A task is in `pending` from its submission until its outcome is passed to its receiver, and meanwhile it is either held
back or sent. The client keeps everything that a pending task needs, so it can resubmit it after a reconnection. An
inline result is dropped from the scheduler when it arrives, and resent with any later task that needs it. Any other
value stays in the cluster for as long as its `ObjectPin` is referenced.
"""

from collections.abc import Callable, Iterable
from typing import Any

from scaler.client.core.backlog import QUOTA_BYTES, Backlog, BacklogTable
from scaler.client.core.outbox import Outbox, find_reachable, get_inline_values
from scaler.client.core.pins import PinTable
from scaler.client.core.records import Handle, ObjectPin, Receiver, Scope, Submission, TaskTemplate, needs_pin
from scaler.client.core.requests import RequestTable
from scaler.protocol import messages
from scaler.protocol.messages import Message
from scaler.protocol.values import CANCELLED, INLINE_LIMIT_BYTES, SEQUENCE_BITS, TINY_LIMIT_BYTES, Call, Id, Value

RECORD_BYTES = 500  # the approximate size of a task or an object in the scheduler, excluding its payload
# Nested tasks, and tasks with unfinished inputs, are never held back. Above this, their arguments go through the store.
MAX_SENT_BYTES = 2 * QUOTA_BYTES


class ClientStateMachine:
    def __init__(
        self,
        session_number: int,
        create_handle: Callable[[Id, Scope], Handle],
        on_pin_collected: Callable[[Any], object],
    ) -> None:
        """Start the session `session_number`.

        `create_handle` creates the handles that results refer to. `on_pin_collected` is called from finalizers.
        """
        self.pending: dict[Id, Submission] = {}
        self.inline_limit_bytes = INLINE_LIMIT_BYTES
        self.backlogs = BacklogTable()
        self.outbox = Outbox()
        self.pins = PinTable(on_pin_collected)
        self.requests = RequestTable(self.outbox.add_message)
        self._session_number = session_number
        self._create_handle = create_handle
        self._scheduler_limit_bytes = INLINE_LIMIT_BYTES

    # Commands from the program.

    def is_within_quota(self) -> bool:
        """Return whether a new submission would be sent without passing through a backlog."""
        return self.backlogs.sent_bytes < self.backlogs.quota_bytes and not self.backlogs.by_task_options

    def submit(self, submission: Submission, is_sent: bool = False) -> None:
        """Add the tasks of `submission`, and send or hold them back. If `is_sent`, the caller has sent them."""
        for call in submission.calls:
            self.pending[call.id] = submission
        if is_sent or self.is_within_quota():
            self._send_submission(submission, submission.calls, is_sent)
        else:
            self._submit_over_quota(submission)

    def add_object(self, id: Id, pin: ObjectPin, is_argument: bool = False) -> None:
        """Keep the object `id` while `pin` is referenced. If `is_argument`, announce it only along with its task."""
        self.pins.add_pin(id, pin)
        if is_argument:
            self.pins.unannounced_values[id] = pin.value
        else:
            self.outbox.add_hold(id, pin.value)

    def add_promise(self, id: Id, receiver: Receiver, scope: Scope) -> None:
        """Declare the object `id` in `scope`. `fulfill_promise` later passes its value to `receiver`."""
        self.pending[id] = Submission(receiver, scope)
        self.outbox.add_hold(id, None)

    def fulfill_promise(self, id: Id, value: Value, inner_handles: tuple[Handle, ...]) -> None:
        """Resolve the promised object `id` to `value`, which refers to `inner_handles`."""
        if (promise := self.pending.pop(id, None)) is None:
            return
        if inner_handles:  # the tasks that wait for the promise need these too
            self.transfer_ownership(id, inner_handles)
        self.outbox.add_hold(id, value)
        self.pins.dropped_ids.append(id)
        pin = self.pins.add_pin(id, ObjectPin(value, inner_handles, promise.scope)) if needs_pin(value) else None
        promise.receiver.resolve(id, value, pin)

    def cancel_tasks(self, ids: Iterable[Id]) -> None:
        """Resolve those of `ids` that are pending as cancelled, and ask the scheduler to stop them."""
        if pending_ids := [id for id in ids if id in self.pending]:
            self.outbox.add_cancel(pending_ids)
            self._on_outcomes(dict.fromkeys(pending_ids, CANCELLED), {})

    def cancel_scopes(self, scopes: set[Scope], kept_handles: Iterable[Handle] = ()) -> None:
        """Cancel the pending tasks of `scopes`, except `kept_handles` and their dependencies."""
        kept_ids = find_reachable(kept_handles, self.pending)
        self.cancel_tasks([id for id, task in self.pending.items() if task.scope in scopes and id not in kept_ids])

    def clear_scope(self, scope: Scope) -> None:
        """Cancel the pending tasks of `scope`, and release its objects."""
        scope.is_cleared = True
        self.cancel_scopes({scope})
        for id, pin in self.pins.get_live_pins().items():
            if pin.scope is scope:
                self.pins.release_pin(id)

    def transfer_ownership(self, parent_id: Id, handles: Iterable[Handle]) -> None:
        """Ask the scheduler to keep `handles`, and all that they refer to, with the value of `parent_id`."""
        reachable = find_reachable(handles)
        self._send_dependencies(reachable.values())
        self.outbox.add_message(
            messages.PinReferences(parent_id, list(reachable), get_inline_values(reachable.values()))
        )

    def abort_pending(self, value: Value) -> None:
        """Resolve every pending task to the failure `value`, without telling the scheduler."""
        for id in list(self.pending):
            self.pending.pop(id).receiver.resolve(id, value, None)

    # Events from the scheduler.

    def on_message(self, message: Message) -> bool:
        """Apply `message`, and return True. Return False if it does not concern the state machine."""
        match message:
            case messages.TaskResults():
                self._on_outcomes(message.values, {})
            case messages.OwnershipTransfer():
                self._on_ownership_transfer(message)
            case messages.Sync():
                self.requests.on_sync(message.number)
            case messages.LockAcquired():
                self.requests.on_lock_acquired(message.request_id)
            case messages.Ping():
                self.backlogs.worker_count = message.workers
            case messages.InlineLimit():
                self._on_inline_limit(message.limit_bytes)
            case _:
                return False
        return True

    def on_reconnected(self) -> None:
        """Replace the unsent messages with the session's whole state. The scheduler ignores what it already has."""
        pins = self.pins.get_live_pins()
        announced_pins = {id: pin for id, pin in pins.items() if id not in self.pins.unannounced_values}
        self.outbox.take_messages()
        self.pins.dropped_ids.clear()
        self._on_inline_limit(INLINE_LIMIT_BYTES)
        self.outbox.add_message(messages.Resume([*self.pending, *pins]))
        for id, pin in announced_pins.items():
            self.outbox.add_hold(id, pin.value)
        for backlog in self.backlogs.by_task_options.values():
            backlog.reported_count = 0
        for id, submission in self.pending.items():
            # A task may depend on one that was inherited later, so inherited tasks are first declared as promises.
            if submission.template is None or id >> SEQUENCE_BITS != self._session_number:
                self.outbox.add_hold(id, None)
        for submission in dict.fromkeys(self.pending.values()):
            if submission.template and not submission.is_held_back:
                self.outbox.add_calls(submission, self._get_pending_calls(submission))
        for id, pin in announced_pins.items():
            if pin.inner_handles:
                self.transfer_ownership(id, pin.inner_handles)
        self.requests.resend_requests()

    # Output.

    def take_messages(self) -> list[Message]:
        """Return the messages to send: those in the outbox, then the backlogs' lengths, then the drops."""
        pins = self.pins
        pins.release_collected_pins()
        outgoing = self.outbox.take_messages()
        if self.backlogs.by_task_options:
            outgoing += self.backlogs.take_reports()
        if dropped_ids := pins.take_dropped_ids(self.pending):
            outgoing.append(messages.ReleaseObjects(dropped_ids))
        return outgoing

    def _on_outcomes(self, values: dict[Id, Value], inherited_handles: dict[Id, Handle]) -> None:
        """Resolve the pending tasks in `values`, which may refer to `inherited_handles`."""
        pending, backlogs = self.pending, self.backlogs
        for id, value in values.items():
            submission = pending.pop(id, None)
            if submission is None:
                continue
            backlogs.sent_bytes -= submission.bytes_per_task
            if submission.backlog:
                submission.backlog.on_task_ended(submission)
            if type(value.data) is bytes and not value.references:  # `needs_pin`, inlined for speed
                submission.receiver.resolve(id, value, None)
            else:
                submission.receiver.resolve(id, value, self._pin_result(id, value, submission.scope, inherited_handles))
        self.pins.dropped_ids += values
        for backlog in backlogs.by_task_options.values():
            self._drain_backlog(backlog)
        if backlogs.sent_bytes < MAX_SENT_BYTES:
            self.inline_limit_bytes = self._scheduler_limit_bytes

    def _on_ownership_transfer(self, message: messages.OwnershipTransfer) -> None:
        """Take over the tasks and objects that the result in `message` refers to, and then resolve that result."""
        inherited_handles: dict[Id, Handle] = {}
        parent = self.pending.get(message.id)
        for record in message.references:
            id = record.calls[0].id if isinstance(record, messages.Submit) else next(iter(record.values))
            if parent is None:  # it was cancelled in the meantime
                self.pins.dropped_ids.append(id)
            elif submission := self.pending.get(id):
                inherited_handles[id] = submission.receiver  # type: ignore[assignment]  # a map's tasks have no handles
            else:
                inherited_handles[id] = self._inherit_record(id, record, parent, inherited_handles)
        self._on_outcomes({message.id: message.value}, inherited_handles)

    def _inherit_record(
        self,
        id: Id,
        record: messages.RetainObjects | messages.Submit,
        parent: Submission,
        inherited_handles: dict[Id, Handle],
    ) -> Handle:
        """Return the handle `id` for `record`, in the scope of `parent`. Its inputs are in `inherited_handles`."""
        handle = self._create_handle(id, parent.scope)
        if isinstance(record, messages.Submit):
            call, grandparent = record.calls[0], parent.template.parent if parent.template else None
            template = TaskTemplate(record.name, record.task_options, grandparent, record.function_key)
            inputs = [
                inherited_handles[source] for source in (call.function, call.context, *call.dependencies) if source
            ]
            self.pending[id] = Submission(handle, parent.scope, template, record.calls, inputs)
        elif (value := record.values[id]) is None:
            self.pending[id] = Submission(handle, parent.scope)
        elif needs_pin(value):
            self.outbox.add_hold(id, value)  # an earlier `ReleaseObjects` of the same id may be in transit
            handle.resolve(id, value, self._pin_result(id, value, parent.scope, inherited_handles))
        else:
            handle.resolve(id, value, None)
        return handle

    def _pin_result(self, id: Id, value: Value, scope: Scope, inherited_handles: dict[Id, Handle]) -> ObjectPin:
        """Return the pin of `id`, or a new one in `scope` for `value`, which may refer to `inherited_handles`."""
        if pin := self.pins.get_pin(id):
            return pin
        inner_handles = [inherited_handles[inner_id] for inner_id in value.references]
        return self.pins.add_pin(id, ObjectPin(value, inner_handles, scope, is_result=True))

    def _on_inline_limit(self, limit_bytes: int) -> None:
        """Apply the scheduler's `limit_bytes`. A reduced limit means that it is short of memory, so the quota is 0."""
        self.inline_limit_bytes = self._scheduler_limit_bytes = limit_bytes
        self.backlogs.quota_bytes = QUOTA_BYTES if limit_bytes == INLINE_LIMIT_BYTES else 0

    def _submit_over_quota(self, submission: Submission) -> None:
        """Hold `submission` back, unless it is nested or has pending inputs."""
        assert submission.template
        if self._send_dependencies(submission.inputs) or submission.template.parent:
            self._send_submission(submission, submission.calls)
            if self.backlogs.sent_bytes > MAX_SENT_BYTES:
                self.inline_limit_bytes = TINY_LIMIT_BYTES
        else:
            self._drain_backlog(self.backlogs.hold_back(submission, submission.template.task_options))

    def _send_dependencies(self, handles: Iterable[Handle]) -> bool:
        """Send the held-back tasks that are reachable from `handles`. Return whether any reachable task is pending."""
        submissions = [submission for id in find_reachable(handles) if (submission := self.pending.get(id))]
        for submission in submissions:
            if submission.is_held_back:
                self._send_held_back(submission)
        return bool(submissions)

    def _drain_backlog(self, backlog: Backlog) -> None:
        for submission in self.backlogs.pop_sendable(backlog):
            self._send_held_back(submission)

    def _send_held_back(self, submission: Submission) -> None:
        """Send the tasks of the held-back `submission` that have not been cancelled."""
        submission.is_held_back = False
        if calls := self._get_pending_calls(submission):
            submission.backlog.held_count -= len(calls)
            submission.backlog.sent_count += len(calls)
            self._send_submission(submission, calls)

    def _send_submission(self, submission: Submission, calls: list[Call], is_sent: bool = False) -> None:
        """Charge `calls` of `submission` to the quota. Unless `is_sent`, send them, preceded by stored arguments."""
        input_bytes = submission.inline_argument_bytes + RECORD_BYTES * len(submission.inputs)
        submission.bytes_per_task = RECORD_BYTES + input_bytes // len(submission.calls)
        self.backlogs.sent_bytes += submission.bytes_per_task * len(calls)
        if is_sent:
            return
        if unannounced_values := self.pins.unannounced_values:
            for handle in submission.inputs:
                if value := unannounced_values.pop(handle.id, None):
                    self.outbox.add_hold(handle.id, value)
        self.outbox.add_calls(submission, calls)

    def _get_pending_calls(self, submission: Submission) -> list[Call]:
        return [call for call in submission.calls if call.id in self.pending]

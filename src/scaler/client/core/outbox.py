"""Queues the messages for the scheduler, and merges consecutive ones into batches."""

from collections.abc import Iterable

from scaler.client.core.records import Handle, Submission, TaskTemplate
from scaler.protocol.messages import CancelTasks, Message, RetainObjects, Submit
from scaler.protocol.values import Call, Id, Value

MAX_CALLS_PER_MESSAGE = 1024
MAX_INPUTS_PER_MESSAGE = 4096  # a message with more inline inputs accepts no further calls, so that it fits in a frame


class Outbox:
    def __init__(self) -> None:
        self.messages: list[Message] = []
        self._open_submit: Submit | None = None  # the last message, while it accepts further calls
        self._open_template: TaskTemplate | None = None
        self._expanded_ids: set[Id] = set()  # the pinned inputs whose inner values `_open_submit` already has

    def add_message(self, message: Message) -> None:
        self.messages.append(message)
        self._open_submit = None

    def add_calls(self, submission: Submission, calls: list[Call]) -> None:
        """Queue `calls`, which belong to `submission`."""
        message = self._open_submit
        if (
            message is None
            or self._open_template != submission.template
            or len(message.calls) >= MAX_CALLS_PER_MESSAGE
            or len(message.inputs) > MAX_INPUTS_PER_MESSAGE
        ):
            self._open_template, self._expanded_ids = submission.template, set()
            self._open_submit = create_submit(submission, calls, self._expanded_ids)
            self.messages.append(self._open_submit)
        else:
            message.calls += calls
            _add_inline_inputs(message, submission.inputs, self._expanded_ids)

    def add_hold(self, id: Id, value: Value | None) -> None:
        """Queue a request to keep the object `id`. If `value` is None, the object is only promised."""
        if value is None:
            self._open_submit = None
        # An object depends on no earlier message, so it can precede the calls that are still being batched.
        index = len(self.messages) - (self._open_submit is not None)
        previous = self.messages[index - 1] if index else None
        if (
            isinstance(previous, RetainObjects)
            and len(previous.values) < MAX_CALLS_PER_MESSAGE
            and id not in previous.values
        ):
            previous.values[id] = value
        else:
            self.messages.insert(index, RetainObjects({id: value}))

    def add_cancel(self, ids: list[Id]) -> None:
        if self.messages and isinstance(previous := self.messages[-1], CancelTasks):
            previous.ids += ids
        else:
            self.add_message(CancelTasks(ids))

    def take_messages(self) -> list[Message]:
        messages, self.messages, self._open_submit = self.messages, [], None
        return messages


def create_submit(submission: Submission, calls: list[Call], expanded_ids: set[Id]) -> Submit:
    """Return the message for `calls` of `submission`. Add the inputs whose inner values it has to `expanded_ids`."""
    template = submission.template
    assert template
    message = Submit(template.name, template.task_options, calls.copy(), {}, template.parent, template.function_key)
    _add_inline_inputs(message, submission.inputs, expanded_ids)
    return message


def find_reachable(handles: Iterable[Handle], pending: dict[Id, Submission] | None = None) -> dict[Id, Handle]:
    """Return `handles` and all that their values refer to. With `pending`, also follow the inputs of its tasks."""
    reachable: dict[Id, Handle] = {}
    stack = list(handles)
    while stack:
        handle = stack.pop()
        if handle.id not in reachable:
            reachable[handle.id] = handle
            if handle.pin:
                stack += handle.pin.inner_handles
            elif pending and (submission := pending.get(handle.id)):
                stack += submission.inputs
    return reachable


def get_inline_values(handles: Iterable[Handle]) -> dict[Id, Value]:
    """Return the values of those `handles` that are resolved and unpinned, which the scheduler does not keep."""
    return {handle.id: handle.value for handle in handles if handle.value is not None and handle.pin is None}


def _add_inline_inputs(message: Submit, inputs: list[Handle], expanded_ids: set[Id]) -> None:
    """Add the inline values that are reachable from `inputs` to `message`, skipping the pins in `expanded_ids`."""
    for handle in inputs:
        if handle.value is None:
            continue
        if handle.pin is None:
            message.inputs[handle.id] = handle.value
        elif handle.pin.inner_handles and handle.id not in expanded_ids:
            expanded_ids.add(handle.id)
            message.inputs.update(get_inline_values(find_reachable(handle.pin.inner_handles).values()))

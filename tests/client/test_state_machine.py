"""The client's state machine, connected directly to the scheduler's core."""

from itertools import count

import pytest

from scaler.client.core.outbox import MAX_INPUTS_PER_MESSAGE
from scaler.client.core.records import ObjectPin, Scope, Submission, TaskTemplate, needs_pin
from scaler.client.core.requests import RequestTable
from scaler.client.core.state_machine import ClientStateMachine
from scaler.protocol import messages
from scaler.protocol.messages import AcquireLock, ReleaseLock, Sync
from scaler.protocol.values import CANCELLED, SEQUENCE_BITS, Call, Stored, TaskOptions, Value
from tests.scheduler.harness import RUNTIME, Cluster


class FakeHandle:
    value = pin = None

    def __init__(self, id, _scope=None):
        self.id = id

    def resolve(self, _id, value, pin):
        assert self.value is None, "the handle was resolved twice"
        self.value, self.pin = value, pin


class Harness:
    """A client state machine and a scheduler core with one worker."""

    def __init__(self):
        self.cluster = Cluster()
        self.worker = self.cluster.add_worker()
        self.scope = Scope()
        self.state = ClientStateMachine(self.cluster.client, FakeHandle, lambda _: None)
        self._ids = count((self.cluster.client << SEQUENCE_BITS) + 1)
        self.function = self.send_object(Value(b"function"))

    def send_object(self, value):
        handle = FakeHandle(next(self._ids))
        handle.resolve(handle.id, value, ObjectPin(value, (), self.scope) if needs_pin(value) else None)
        if handle.pin:
            self.state.add_object(handle.id, handle.pin)
        return handle

    def submit(self, *inputs, is_sent=False):
        handle = FakeHandle(next(self._ids))
        call = Call(handle.id, self.function.id, b"", tuple(source.id for source in inputs))
        template = TaskTemplate("f", TaskOptions(RUNTIME))
        self.state.submit(Submission(handle, self.scope, template, [call], [self.function, *inputs]), is_sent)
        return handle

    def exchange_messages(self):
        """Deliver messages in both directions until there are none. Return those that the client sent."""
        sent_batches, received = [], self.cluster.received[self.cluster.client]
        while received or self.state.outbox.messages or not sent_batches:
            while received:
                self.state.on_message(received.pop(0))
            sent_batches.append(self.state.take_messages())
            self.cluster.send_messages(self.cluster.client, *sent_batches[-1])
        return [message for batch in sent_batches for message in batch]


@pytest.fixture
def harness():
    harness = Harness()
    yield harness
    harness.cluster.check_invariants()


def test_consecutive_submissions_are_batched_into_one_message(harness):
    for _ in range(100):
        harness.submit()
    assert [len(message.calls) for message in harness.exchange_messages()] == [100]


def test_a_batch_ends_at_the_limit_of_inline_inputs(harness):
    for _ in range(4):
        harness.submit(*(harness.send_object(Value(b"small")) for _ in range(MAX_INPUTS_PER_MESSAGE // 2)))
    assert [len(message.calls) for message in harness.exchange_messages()] == [2, 2]


def test_drops_stay_out_of_the_outbox_and_are_batched(harness):
    tasks = [harness.submit() for _ in range(2)]
    harness.exchange_messages()
    for task in tasks:
        harness.state.on_message(messages.TaskResults({task.id: Value(b"small")}))
    assert harness.state.outbox.messages == []
    assert harness.state.take_messages() == [messages.ReleaseObjects([task.id for task in tasks])]


def test_an_inline_result_is_dropped_and_resent_for_a_dependent(harness):
    first = harness.submit()
    harness.exchange_messages()
    harness.cluster.finish(first.id, Value(b"small"))
    harness.exchange_messages()
    assert harness.cluster.core.objects.records == {}
    second = harness.submit(first)
    harness.exchange_messages()
    assert harness.worker.assignments[second.id].inputs[first.id].data == b"small"


def test_a_stored_result_is_deleted_with_its_handle(harness):
    task = harness.submit()
    harness.exchange_messages()
    harness.cluster.finish(task.id, Value(Stored("large", 10**6)))
    harness.exchange_messages()
    assert harness.cluster.deletions == []
    del task
    harness.exchange_messages()
    assert (harness.cluster.deletions, harness.state.pins.prefetch_candidates) == (["large"], {})


def test_a_result_that_races_with_a_cancellation_is_dropped(harness):
    task = harness.submit()
    harness.exchange_messages()
    harness.cluster.finish(task.id, Value(Stored("late", 10**6)))
    harness.state.cancel_tasks([task.id])
    harness.exchange_messages()
    assert (task.value, harness.cluster.deletions) == (CANCELLED, ["late"])


def test_clear_scope_cancels_tasks_and_drops_referenced_objects(harness):
    table = harness.send_object(Value(Stored("table", 10**6)))
    task = harness.submit(table)
    harness.exchange_messages()
    harness.state.clear_scope(harness.scope)
    harness.exchange_messages()
    assert (harness.cluster.stopping_tasks, harness.cluster.deletions) == ({task.id}, ["table"])


def test_a_reconnection_runs_each_task_exactly_once(harness):
    sent = harness.submit(harness.send_object(Value(Stored("table", 10**6))))
    harness.exchange_messages()
    lost = harness.submit(sent)
    harness.state.take_messages()
    harness.state.on_reconnected()
    harness.exchange_messages()
    assert harness.cluster.finish_all() == [sent.id, lost.id]
    harness.exchange_messages()
    assert (harness.state.pending, harness.cluster.deletions) == ({}, ["table"])


def test_a_task_that_the_caller_sent_is_resent_only_after_a_reconnection(harness):
    task = harness.submit(is_sent=True)
    assert harness.exchange_messages() == []
    harness.state.on_reconnected()
    harness.exchange_messages()
    assert harness.cluster.finish_all() == [task.id]


def test_a_reconnection_repeats_lock_requests_and_unconfirmed_releases():
    sent_messages = []
    requests = RequestTable(sent_messages.append)
    for request_id, name in enumerate(["held", "waiting", "unconfirmed", "confirmed"]):
        requests.acquire_lock(name, request_id, lambda: None)
    requests.on_lock_acquired(0)
    requests.release_lock(2)
    requests.release_lock(3)
    requests.on_lock_acquired(2)  # the grant raced with the release
    requests.on_sync(3)
    sent_messages.clear()
    requests.resend_requests()
    expected = [AcquireLock("held", 0, True), AcquireLock("waiting", 1), ReleaseLock("unconfirmed", 2), Sync(2)]
    assert sent_messages == expected

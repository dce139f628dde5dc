"""A new scheduler, to which the peers of an earlier one reconnect in any order."""

import pytest

from scaler.protocol import messages
from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.protocol.values import SEQUENCE_BITS, Call, Stored, TaskOptions, Value
from scaler.scheduler.core.events import ClientTimeoutsLoaded
from scaler.scheduler.core.recovery import (
    GRACE_EXTENSION_SECONDS,
    GRACE_PERIOD_SECONDS,
    MAX_GRACE_PERIOD_SECONDS,
    NESTED_CLAIM_TIMEOUT_SECONDS,
)
from tests.scheduler.harness import RUNTIME

CLIENT, NESTED_CLIENT = 501, 100
CLIENT_TASK, NESTED_TASK = (CLIENT << SEQUENCE_BITS) + 1, (NESTED_CLIENT << SEQUENCE_BITS) + 1


def reconnect_worker(cluster, **hello_fields):
    return cluster.add_worker(session=1000 + len(cluster.groups), **hello_fields)


def resubmit_task(cluster, id):
    cluster.add_client(session=CLIENT)
    submit = messages.Submit("work", TaskOptions(RUNTIME), [Call(id, 1, b"")], {1: Value()})
    cluster.send_messages(CLIENT, messages.Resume([id]), submit)


@pytest.mark.parametrize(
    ("reconnecting_seconds", "expected_time"),
    [(0, GRACE_PERIOD_SECONDS), (10, 10 + GRACE_EXTENSION_SECONDS), (60, MAX_GRACE_PERIOD_SECONDS)],
)
def test_resubmitted_task_waits_while_groups_reconnect(cluster, reconnecting_seconds, expected_time):
    task = cluster.submit(client=cluster.add_client(session=CLIENT))
    while not cluster.get_worker(task):
        if cluster.now <= reconnecting_seconds:
            reconnect_worker(cluster)
        cluster.advance_time(0.5)
    assert cluster.now == expected_time


def test_object_released_by_a_nested_client_is_retained_until_the_reconnect_timeout(cluster):
    cluster.add_client(nested=True, session=NESTED_CLIENT)
    retain = messages.RetainObjects({NESTED_TASK: Value(Stored("key", 10_000))})
    cluster.send_messages(NESTED_CLIENT, messages.Resume([NESTED_TASK]), retain, messages.ReleaseObjects([NESTED_TASK]))
    cluster.advance_time(RECONNECT_SECONDS - 1)
    assert cluster.deletions == []
    cluster.advance_time(2)
    assert cluster.deletions == ["key"]


def test_running_task_is_kept_for_the_saved_timeout_of_its_client(cluster):
    cluster.handle(ClientTimeoutsLoaded({CLIENT: 600}))
    worker = reconnect_worker(cluster, assigned={0: [CLIENT_TASK]})
    cluster.advance_time(599)
    resubmit_task(cluster, CLIENT_TASK)
    cluster.advance_time(5)
    assert not cluster.stopping_tasks
    assert not cluster.get_messages(CLIENT, messages.Welcome)[0].has_expired
    cluster.send_messages(worker.group, messages.TasksFinished(0, {CLIENT_TASK: Value(b"result")}))
    assert (cluster.results[CLIENT_TASK].data, worker.assignments) == (b"result", {})


@pytest.mark.parametrize("submitter_reconnects", [True, False])
def test_unclaimed_nested_task_is_stopped_and_runs_again_if_it_is_claimed_later(cluster, submitter_reconnects):
    worker = reconnect_worker(cluster, assigned={0: [NESTED_TASK]})
    if submitter_reconnects:
        cluster.send_messages(cluster.add_client(nested=True, session=NESTED_CLIENT), messages.Resume([]))
    cluster.advance_time(GRACE_PERIOD_SECONDS + (0 if submitter_reconnects else NESTED_CLAIM_TIMEOUT_SECONDS))
    assert cluster.stopping_tasks == {NESTED_TASK}
    cluster.send_messages(worker.group, messages.TasksReturned(0, [NESTED_TASK]))
    resubmit_task(cluster, NESTED_TASK)
    assert cluster.finish_all() == [NESTED_TASK]


def test_reconnected_group_is_notified_of_closed_sessions(cluster):
    worker = reconnect_worker(cluster, owners=[CLIENT, 503])
    cluster.add_client(session=CLIENT)
    cluster.advance_time(RECONNECT_SECONDS + 2)
    cluster.send_messages(CLIENT, messages.CloseSession())
    assert [message.owners for message in cluster.get_messages(worker.group, messages.Evict)] == [[503], [CLIENT]]

"""Task completion, propagation to dependents and children, and object lifetimes."""

import pytest

from scaler.errors import ProtocolError
from scaler.protocol import messages
from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.protocol.values import FailureKind, Stored, Value
from scaler.scheduler.core.scheduler import GROUP_TIMEOUT_SECONDS


def test_task_waits_for_all_dependencies(cluster):
    cluster.add_group(3)
    left, right = cluster.submit_many(2)
    total = cluster.submit(dependencies=[left, right])
    cluster.finish(left, Value(b"left"))
    assert cluster.get_worker(total) is None
    cluster.finish(right)
    assert cluster.get_worker(total).assignments[total].inputs[left].data == b"left"


def test_failure_propagates_only_to_dependents(cluster):
    cluster.add_worker()
    failing, unrelated = cluster.submit_many(2)
    last = cluster.submit(dependencies=[cluster.submit(dependencies=[failing])])
    cluster.fail(failing, message="boom")
    assert cluster.results[last].failure.message == "boom"
    assert cluster.results[cluster.submit(dependencies=[failing])].failure.message == "boom"
    assert cluster.finish_all() == [unrelated]


def test_unknown_dependency_fails_the_task_as_missing(cluster):
    assert cluster.get_failure_kind(cluster.submit(dependencies=[10**9])) is FailureKind.MISSING


@pytest.mark.parametrize("kind", [FailureKind.EXCEPTION, FailureKind.TIMEOUT])
@pytest.mark.parametrize("retries", [0, 2])
def test_failure_is_retried_only_if_retries_is_set(cluster, kind, retries):
    cluster.add_worker()
    task = cluster.submit(retries=retries)
    for _ in range(1 + retries):
        assert task not in cluster.results
        cluster.fail(task, kind)
    assert cluster.get_failure_kind(task) is kind


def test_task_that_crashes_its_process_fails_after_three_attempts(cluster):
    cluster.add_worker()
    task = cluster.submit(name="crash")
    for _ in range(3):
        assert task not in cluster.results
        cluster.fail(task, FailureKind.PROCESS_DIED, "killed by SIGSEGV")
    expected = "crash failed after 3 attempts, the last on host: killed by SIGSEGV"
    assert cluster.results[task].failure.message == expected


def test_task_that_repeatedly_crashes_its_group_fails_but_its_batch_does_not(cluster):
    cluster.add_worker()
    warm_up, crashing_task, *other_tasks = cluster.submit_many(20)
    cluster.finish(warm_up, seconds=1e-5)
    while crashing_task not in cluster.results:
        cluster.disconnect(cluster.get_worker(crashing_task).group)
        cluster.add_worker()
    assert cluster.get_failure_kind(crashing_task) is FailureKind.WORKER_DIED
    assert sorted(cluster.finish_all()) == other_tasks


def test_graceful_group_exit_is_not_counted_as_a_crash(cluster):
    task = cluster.submit()
    for _ in range(10):
        cluster.send_messages(cluster.add_worker().group, messages.CloseSession())
    assert cluster.get_assigned_tasks(cluster.add_worker()) == [task]


def test_disconnected_group_keeps_its_tasks_until_its_timeout(cluster):
    disconnected_worker = cluster.add_worker()
    task = cluster.submit()
    other = cluster.add_worker()
    cluster.disconnect(disconnected_worker.group, has_died=False)
    assert cluster.get_assigned_tasks(other) == []
    cluster.advance_time(GROUP_TIMEOUT_SECONDS + 1)
    assert cluster.get_assigned_tasks(other) == [task]


def test_group_that_echoes_pings_never_times_out(cluster):
    worker = cluster.add_worker()
    task = cluster.submit()
    cluster.advance_time(600)
    assert cluster.get_worker(task) is worker


def test_cancellation_propagates_to_dependents_but_not_to_inputs(cluster):
    cluster.add_worker()
    first = cluster.submit()
    second = cluster.submit(dependencies=[first])
    third = cluster.submit(dependencies=[second])
    cluster.cancel(second)
    assert cluster.get_failure_kind(third) is FailureKind.CANCELLED
    assert not cluster.stopping_tasks
    assert cluster.finish_all() == [first]


def test_cancelled_task_occupies_its_worker_until_reported_and_its_result_is_deleted(cluster):
    worker = cluster.add_worker()
    cancelled, waiting = cluster.submit_many(2)
    cluster.cancel(cancelled)
    assert (cluster.stopping_tasks, cluster.get_assigned_tasks(worker)) == ({cancelled}, [cancelled])
    cluster.finish(cancelled, Value(Stored("late", 10)))
    assert cluster.get_failure_kind(cancelled) is FailureKind.CANCELLED
    assert (cluster.deletions, cluster.get_assigned_tasks(worker)) == (["late"], [waiting])


def test_client_loss_cancels_only_its_own_tasks(cluster):
    cluster.add_group(2)
    other = cluster.add_client()
    other_task, _ = cluster.submit(client=other), cluster.submit()
    cluster.disconnect(other, has_died=False)
    assert not cluster.stopping_tasks
    cluster.advance_time(RECONNECT_SECONDS + 1)
    assert cluster.stopping_tasks == {other_task}


def test_object_is_retained_while_a_task_depends_on_it(cluster):
    stored = cluster.retain_object(Value(Stored("table", 10**9)))
    task = cluster.submit(dependencies=[stored])
    cluster.release_objects(stored)
    worker = cluster.add_worker()
    assert cluster.deletions == []
    cluster.finish(task)
    assert cluster.deletions == ["table"]
    assert messages.Evict(["table"]) in cluster.received[worker.group]


def test_result_survives_the_loss_of_its_group(cluster):
    worker = cluster.add_worker()
    task = cluster.submit()
    cluster.finish(task, Value(Stored("result", 10**6)))
    cluster.disconnect(worker.group)
    reader = cluster.submit(dependencies=[task])
    assert cluster.get_assigned_tasks(cluster.add_worker()) == [reader]


def test_task_is_assigned_to_the_machine_that_caches_its_input(cluster):
    cluster.add_worker()
    remote_worker = cluster.add_worker()
    first, second = cluster.submit_many(2)
    cluster.finish(first)
    cluster.finish(second, Value(Stored("large", 10**9)))
    assert cluster.get_worker(cluster.submit(dependencies=[second])) is remote_worker


def test_failure_propagates_through_a_chain_longer_than_the_recursion_limit(cluster):
    cluster.add_worker()
    first = last = cluster.submit()
    for _ in range(3000):
        last = cluster.submit(dependencies=[last])
    cluster.fail(first)
    assert cluster.get_failure_kind(last) is FailureKind.EXCEPTION


def test_waiting_parent_releases_its_slot_to_deeper_tasks_only(cluster):
    worker = cluster.add_worker()
    parent, other_parent = cluster.submit_many(2)
    child = cluster.submit(parent=parent)
    assert cluster.get_assigned_tasks(worker) == [parent, child]
    assert worker.assignments[child].level == 1
    cluster.finish(child)
    assert cluster.get_assigned_tasks(worker) == [parent]
    cluster.finish(parent)
    assert cluster.get_assigned_tasks(worker) == [other_parent]


def test_cancelling_a_parent_stops_its_descendants(cluster):
    cluster.add_worker()
    parent = cluster.submit()
    child = cluster.submit(parent=parent)
    grandchild = cluster.submit(parent=child)
    cluster.cancel(parent)
    assert cluster.stopping_tasks == {parent, child, grandchild}


def test_cancelling_a_child_does_not_cancel_its_parent(cluster):
    cluster.add_worker()
    child = cluster.submit(parent=cluster.submit())
    cluster.cancel(child)
    assert cluster.stopping_tasks == {child}


def test_children_inherit_their_parents_reservation(cluster):
    reserved = cluster.add_worker(reserved_for=["user:albert"])
    cluster.add_worker()
    child = cluster.submit(parent=cluster.submit(tags=["user:albert"]))
    assert cluster.get_worker(child) is reserved


def test_status_counts_each_task_once(cluster):
    cluster.add_worker()
    done, failed, running, cancelled, _ = cluster.submit_many(5)
    cluster.submit(dependencies=[running])
    cluster.finish(done)
    cluster.fail(failed)
    cluster.cancel(cancelled)
    tasks = cluster.get_status().tasks
    assert [tasks.blocked, tasks.queued, tasks.running, tasks.done, tasks.failed, tasks.cancelled] == [1] * 6


def test_message_that_is_invalid_for_its_sender_is_refused(cluster):
    for sender, message in [
        (cluster.client, messages.TasksFinished(0, {})),
        (cluster.add_worker().group, messages.CancelTasks([1])),
        (cluster.add_worker().group, messages.TasksFinished(7, {})),
    ]:
        with pytest.raises(ProtocolError):
            cluster.send_messages(sender, message)

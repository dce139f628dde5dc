"""Retry placement and retry limits."""

from scaler.protocol import messages
from scaler.protocol.values import FailureKind, Value
from scaler.scheduler.core.group_events import MAX_CRASHES, MAX_INTERRUPTIONS, MIN_AVOID_SECONDS
from scaler.scheduler.core.transitions import MAX_LOGGED_TRANSITIONS


def test_retry_is_assigned_to_another_free_worker(cluster):
    first, second = cluster.add_group(2)
    task = cluster.submit(retries=1)
    assert cluster.get_worker(task) is first
    cluster.fail(task)
    assert cluster.get_worker(task) is second


def test_faulty_worker_does_not_exhaust_the_retries_of_queued_tasks(cluster):
    broken, healthy = cluster.add_group(2)
    tasks = cluster.submit_many(200, retries=1)
    while broken.assignments or healthy.assignments:
        while broken.assignments:
            cluster.fail(next(iter(broken.assignments)), worker=broken)
        cluster.advance_time(5)
        cluster.finish(next(iter(healthy.assignments)), seconds=5)
    assert {cluster.get_failure_kind(task) for task in tasks} == {None}


def test_retry_returns_to_its_worker_if_the_others_stay_busy(cluster):
    first, _ = cluster.add_group(2)
    task, _ = cluster.submit_many(2, retries=1)
    cluster.fail(task)
    cluster.check_invariants()
    assert cluster.get_worker(task) is None
    cluster.advance_time(MIN_AVOID_SECONDS)
    assert cluster.get_worker(task) is first


def test_task_fails_after_repeatedly_returning_a_missing_reference(cluster):
    cluster.add_worker()
    task = cluster.submit()
    for _ in range(MAX_CRASHES):
        cluster.finish(task, Value(b"future", references=(10**9,)))
    assert cluster.get_failure_kind(task) is FailureKind.MISSING


def test_task_fails_after_repeated_graceful_group_exits(cluster):
    task = cluster.submit()
    for _ in range(MAX_INTERRUPTIONS):
        assert task not in cluster.results
        cluster.send_messages(cluster.add_worker().group, messages.CloseSession())
    assert cluster.get_failure_kind(task) is FailureKind.WORKER_DIED


def test_transitions_are_logged_with_attempt_numbers_up_to_a_limit(cluster):
    cluster.add_worker()
    source = cluster.submit()
    task = cluster.submit(dependencies=[source], retries=1)
    cluster.finish(source)
    cluster.fail(task)
    cluster.finish(task)
    log = cluster.core.transitions.log
    expected = [("waiting", 0), ("queued", 0), ("assigned", 1), ("queued", 1), ("assigned", 2), ("succeeded", 2)]
    assert [(state, attempt) for id, _, state, attempt in log if id == task] == expected
    cluster.submit_many(MAX_LOGGED_TRANSITIONS)
    assert len(log) == MAX_LOGGED_TRANSITIONS

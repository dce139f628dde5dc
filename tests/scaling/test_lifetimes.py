"""Groups with a time limit."""

from scaler.protocol import messages
from scaler.protocol.values import FailureKind
from tests.scaling.harness import FakeButler, ScalingCluster


def record_duration(cluster, name, seconds):
    worker = cluster.add_worker()
    cluster.finish(cluster.submit(name=name), seconds=seconds)
    cluster.send_messages(worker.group, messages.CloseSession())


def test_group_accepts_only_tasks_that_fit_its_remaining_lifetime():
    cluster = ScalingCluster()
    record_duration(cluster, "slow", 100)
    slow, quick = cluster.submit(name="slow"), cluster.submit(name="quick")
    short_lived_worker = cluster.add_worker(lifetime_seconds=60)
    assert cluster.finish_all() == [quick]
    cluster.advance_time(3)
    assert "time limit" in cluster.get_warnings()[-1]

    later = cluster.submit(name="quick", priority=-1)
    cluster.advance_time(0.5)
    assert cluster.get_assigned_tasks(short_lived_worker) == [later]
    assert cluster.get_assigned_tasks(cluster.add_worker(lifetime_seconds=200)) == [slow]


def test_group_near_its_time_limit_is_replaced():
    cluster = ScalingCluster(butler := FakeButler(), responsiveness=0)
    first, second = cluster.submit_many(2)
    cluster.advance_time(1)
    [old] = cluster.connect_groups(butler, lifetime_seconds=100)
    cluster.advance_time(60)
    cluster.finish(first, seconds=60)
    assert not cluster.get_assigned_tasks(old)
    cluster.advance_time(2)
    [new] = cluster.connect_groups(butler, lifetime_seconds=100)
    assert cluster.get_assigned_tasks(new) == [second]
    assert cluster.list_workers() == [new]


def test_task_that_exceeds_every_group_lifetime_fails_after_three_attempts():
    cluster = ScalingCluster(butler := FakeButler())
    record_duration(cluster, "slow", 100)
    task = cluster.submit(name="slow")
    for _ in range(10):
        cluster.advance_time(10)
        for worker in cluster.connect_groups(butler, lifetime_seconds=20):
            cluster.advance_time(19.5)
            cluster.send_messages(worker.group, messages.Draining(), messages.CloseSession())
    assert cluster.get_failure_kind(task) is FailureKind.WORKER_DIED
    assert "time limit of 20 seconds" in cluster.results[task].failure.message
    assert len(butler.requests) == len(butler.releases) == 3


def test_task_that_starts_near_a_time_limit_is_not_counted_as_a_crash():
    cluster = ScalingCluster()
    task = None
    for _ in range(5):
        filler = cluster.submit(priority=1, name="filler")
        worker = cluster.add_worker(lifetime_seconds=20)
        task = task or cluster.submit()
        cluster.advance_time(10)
        cluster.finish(filler)
        cluster.advance_time(9.5)
        assert cluster.get_assigned_tasks(worker) == [task]
        cluster.send_messages(worker.group, messages.Draining(), messages.CloseSession())
    assert task not in cluster.results

"""The Tags contract: which worker gets a task, and which task a worker gets."""

import pytest


def test_task_requires_a_worker_with_all_its_tags(cluster):
    cluster.add_worker(tags=["a"])
    cluster.add_worker(tags=["b"])
    task = cluster.submit(tags=["a", "b"])
    assert cluster.get_worker(task) is None
    matching_worker = cluster.add_worker(tags=["a", "b", "c"])
    assert cluster.get_assigned_tasks(matching_worker) == [task]


def test_untagged_task_runs_on_any_worker(cluster):
    worker = cluster.add_worker(tags=["gpu:nvidia"])
    assert cluster.get_worker(cluster.submit()) is worker


@pytest.mark.parametrize(
    ("required", "offered", "matches"),
    [
        ("python", "python:3.11", True),
        ("python:3", "python:3.11", True),
        ("python:3.11", "python:3.11.7", True),
        ("python:3.13", "python:3.13.0rc1", True),
        ("gpu:nvidia", "gpu:nvidia:h100", True),
        (" GPU : Nvidia ", "gpu:NVIDIA", True),
        ("python:3.1", "python:3.11", False),
        ("python:3.11", "python:3", False),
        ("user:al", "user:al.b", False),
        ("user:al", "user:albert", False),
        ("memory:1", "memory:1.5gb", False),
        ("memory:64gb", "memory:128gb", False),
        ("nvidia", "gpu:nvidia", False),
    ],
)
def test_required_tag_matches_by_prefix_only(cluster, required, offered, matches):
    worker = cluster.add_worker(tags=[offered])
    task = cluster.submit(tags=[required])
    assert cluster.get_assigned_tasks(worker) == [task] * matches


def test_first_preferred_tag_outranks_all_later_ones(cluster):
    cpu_worker = cluster.add_worker(tags=["memory:64gb", "ssd"])
    gpu_worker = cluster.add_worker(tags=["gpu:nvidia", "memory:32gb"])
    untagged_worker = cluster.add_worker()
    best = cluster.add_worker(tags=["gpu:nvidia", "memory:64gb"])
    tasks = [cluster.submit(prefer=["gpu", "memory:64gb", "ssd"]) for _ in range(4)]
    assert list(map(cluster.get_worker, tasks)) == [best, gpu_worker, cpu_worker, untagged_worker]


def test_preferred_tag_never_delays_a_task(cluster):
    gpu_worker, untagged_worker = cluster.add_worker(tags=["gpu:nvidia"]), cluster.add_worker()
    tasks = cluster.submit_many(2, prefer=["gpu", "nobody-has-this"])
    assert list(map(cluster.get_worker, tasks)) == [gpu_worker, untagged_worker]


def test_preferred_tag_does_not_satisfy_a_reservation(cluster):
    cluster.add_worker(reserved_for=["user:albert"])
    assert cluster.get_worker(cluster.submit(prefer=["user:albert"])) is None


def test_task_takes_the_worker_with_the_lowest_scarcity_rank(cluster):
    gpu_worker = cluster.add_worker(tags=["gpu:nvidia"])
    tagged_worker = cluster.add_worker(tags=["licence:matlab", "ssd"])
    untagged_worker = cluster.add_worker()
    assert [cluster.get_worker(cluster.submit()) for _ in range(3)] == [untagged_worker, tagged_worker, gpu_worker]


def test_rarest_worker_class_is_used_last(cluster):
    scarce_worker = cluster.add_worker(tags=["memory:512gb"])
    cluster.add_group(3, tags=["memory:8gb"])
    cluster.submit_many(3)
    assert cluster.get_assigned_tasks(scarce_worker) == []


def test_sequential_untagged_tasks_leave_the_gpu_group_idle(cluster):
    cluster.add_group(2, tags=["gpu:nvidia"])
    untagged_worker = cluster.add_worker()
    for _ in range(20):
        task = cluster.submit()
        assert cluster.get_worker(task) is untagged_worker
        cluster.finish(task)


def test_static_groups_are_used_before_butler_groups(cluster):
    cluster.add_worker(tags=["site:cloud"], from_butler=True)
    own = cluster.add_worker(tags=["site:office"])
    assert cluster.get_worker(cluster.submit()) is own


def test_free_worker_takes_the_task_with_the_fewest_eligible_workers(cluster):
    gpu_worker = cluster.add_worker(tags=["gpu:nvidia"])
    cluster.add_worker()
    cluster.submit_many(5)
    gpu_task = cluster.submit(tags=["gpu"])
    cluster.finish(cluster.get_assigned_tasks(gpu_worker)[0])
    assert cluster.get_assigned_tasks(gpu_worker) == [gpu_task]


def test_new_gpu_group_takes_gpu_tasks_first(cluster):
    cluster.submit_many(5)
    gpu_task = cluster.submit_many(2, tags=["gpu"])
    gpu_workers = cluster.add_group(2, tags=["gpu:nvidia"])
    assert [task for gpu_worker in gpu_workers for task in cluster.get_assigned_tasks(gpu_worker)] == gpu_task


def test_priority_takes_precedence_over_scarcity_and_submission_order(cluster):
    cluster.add_worker()
    cluster.submit()
    low, gpu_task = cluster.submit(priority=-1), cluster.submit(tags=["gpu"])
    urgent = cluster.submit(priority=5)
    gpu_worker = cluster.add_worker(tags=["gpu"])
    for expected in (urgent, gpu_task, low):
        assert cluster.get_assigned_tasks(gpu_worker) == [expected]
        cluster.finish(expected)


def test_high_priority_gpu_tasks_do_not_block_untagged_tasks(cluster):
    cluster.add_worker(tags=["gpu:nvidia"])
    untagged_worker = cluster.add_worker()
    cluster.submit_many(10, tags=["gpu"], priority=9)
    task = cluster.submit()
    assert cluster.get_assigned_tasks(untagged_worker) == [task]


@pytest.mark.parametrize(
    ("required", "admitted"),
    [(["user:albert"], True), (["user:albert", "ssd"], True), ([], False), (["user"], False), (["ssd"], False)],
)
def test_reserved_worker_accepts_only_tasks_that_require_its_exact_tag(cluster, required, admitted):
    worker = cluster.add_worker(tags=["ssd"], reserved_for=["user:albert"])
    task = cluster.submit(tags=required)
    assert cluster.get_assigned_tasks(worker) == [task] * admitted


def test_task_requires_a_worker_with_its_runtime(cluster):
    cluster.add_worker(runtimes=["python:3.12"])
    task = cluster.submit(runtime="python:3.11")
    assert cluster.get_worker(task) is None
    assert cluster.get_assigned_tasks(cluster.add_worker(runtimes=["python:3.11"])) == [task]


def test_queued_slow_tasks_are_distributed_to_new_workers(cluster):
    cluster.add_worker()
    tasks = cluster.submit_many(100)
    cluster.finish(tasks[0])
    cluster.add_group(3)
    assert [len(worker.assignments) for worker in cluster.list_workers()] == [1] * 4
    assert sorted(cluster.finish_all()) == tasks[1:]


def test_clients_are_served_round_robin(cluster):
    other = cluster.add_client()
    many, few = cluster.submit_many(10), cluster.submit_many(2, client=other)
    cluster.add_worker()
    assert cluster.finish_all()[:4] == [many[0], few[0], many[1], few[1]]


def test_short_tasks_are_batched_and_long_tasks_are_not(cluster):
    worker = cluster.add_worker()
    cluster.finish(cluster.submit_many(500, name="quick")[0], seconds=1e-5)
    assert len(worker.assignments) > 100
    cluster.finish_all(seconds=1e-5)
    cluster.finish(cluster.submit_many(500, name="slow")[0], seconds=1)
    assert len(worker.assignments) == 1


def test_returned_tasks_are_reassigned_to_another_worker(cluster):
    first = cluster.add_worker()
    cluster.finish(cluster.submit_many(50)[0], seconds=1e-5)
    second = cluster.add_worker()
    slow, *prefetched = cluster.get_assigned_tasks(first)
    cluster.return_tasks(first, prefetched)
    assert (cluster.get_assigned_tasks(first), cluster.get_assigned_tasks(second)) == ([slow], prefetched[:1])


@pytest.mark.parametrize(
    ("options", "expected_text"),
    [
        ({"tags": ["gpu:nvdia"]}, "no worker has the tag 'gpu:nvdia' (the nearest known is 'gpu:nvidia')"),
        ({"tags": ["gpu", "ssd"]}, "no one worker has all of 'gpu', 'ssd'"),
        ({"runtime": "python:3.9"}, "they need 'python:3.9', and the workers have 'python:3.11'"),
        ({"tags": ["ssd"]}, "reserved for 'user:albert'"),
    ],
)
def test_unschedulable_task_causes_one_warning_with_the_reason(cluster, options, expected_text):
    cluster.add_worker(tags=["gpu:nvidia"])
    cluster.add_worker(tags=["ssd"], reserved_for=["user:albert"])
    cluster.submit(**options)
    cluster.advance_time(5)
    [warning] = cluster.get_warnings()
    assert expected_text in warning


def test_task_queued_behind_busy_workers_causes_no_warning(cluster):
    cluster.add_worker()
    cluster.submit_many(3)
    cluster.advance_time(10)
    assert cluster.get_warnings() == []


def test_unused_worker_classes_and_requirements_are_pruned(cluster):
    for index in range(20):
        worker = cluster.add_worker(tags=[f"job:{index}"])
        cluster.finish(cluster.submit(tags=[f"job:{index}"]))
        cluster.disconnect(worker.group)
    cluster.advance_time(31)
    assert (cluster.core.workers.index.worker_classes, cluster.core.workers.index.requirements) == ({}, {})

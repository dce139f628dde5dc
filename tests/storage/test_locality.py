"""Locality-aware placement and input prefetching in the scheduler."""

import pytest

from scaler.protocol import messages
from scaler.protocol.values import Origin, Stored, Value, WorkerSpec
from tests.scheduler.harness import RUNTIME, Cluster

MEGABYTE = 10**6


@pytest.fixture
def cluster():
    cluster = Cluster()
    yield cluster
    cluster.check_invariants()


def add_worker(cluster, machine, latency_seconds=0.001, tag="default"):
    group_name = f"group-{len(cluster.groups)}"
    hello = messages.GroupHello(Origin(machine, machine), group_name, [WorkerSpec(group_name, (RUNTIME,), (tag,))])
    group_number = cluster.connect(hello)
    cluster.send_messages(group_number, messages.StoreLatency(latency_seconds))
    return cluster.groups[group_number][0]


def produce_result(cluster, tag, size):
    """Complete a task on a worker of `cluster` with `tag`, with a stored result of `size` bytes, and return its id."""
    task = cluster.submit(tags=[tag], name="produce")
    cluster.finish(task, Value(Stored(f"key-{task}", size)))
    return task


def submit_readers(cluster, task_count, size):
    """Submit `task_count` tasks to `cluster`, each with its own stored input of `size` bytes under the key
    `input-INDEX`.
    """
    inputs = [cluster.retain_object(Value(Stored(f"input-{index}", size))) for index in range(task_count)]
    return [cluster.submit(dependencies=[input_id]) for input_id in inputs]


def get_prefetched_keys(cluster, worker):
    fetches = [message for message in cluster.received[worker.group] if type(message) is messages.Prefetch]
    return [stored.key for fetch in fetches for stored in fetch.objects]


def test_task_prefers_the_machine_with_most_input_bytes_unless_it_is_busy(cluster):
    first, second = add_worker(cluster, "first", tag="a"), add_worker(cluster, "second", tag="b")
    inputs = [produce_result(cluster, "a", 10), produce_result(cluster, "a", 10), produce_result(cluster, "b", 30)]
    assert cluster.get_worker(cluster.submit(dependencies=inputs)) is second
    assert cluster.get_worker(cluster.submit(dependencies=inputs)) is first


def test_groups_on_one_machine_share_a_cache(cluster):
    add_worker(cluster, "remote")
    add_worker(cluster, "local", tag="producer")
    colocated_worker = add_worker(cluster, "local")
    task = cluster.submit(tags=["default"], dependencies=[produce_result(cluster, "producer", MEGABYTE)])
    assert cluster.get_worker(task) is colocated_worker


def test_every_object_is_local_to_the_built_in_store_host(cluster):
    first, store_host_worker = add_worker(cluster, "remote"), add_worker(cluster, "store-host", latency_seconds=0)
    task_without_inputs = cluster.submit()
    assert cluster.get_worker(task_without_inputs) is first
    cluster.finish(task_without_inputs)
    assert cluster.get_worker(submit_readers(cluster, 1, MEGABYTE)[0]) is store_host_worker


def test_client_objects_are_local_to_the_client_host(cluster):
    add_worker(cluster, "remote")
    colocated_worker = add_worker(cluster, "laptop")
    client = cluster.connect(messages.ClientHello(Origin("laptop", "laptop")))
    object_id = cluster.retain_object(Value(Stored("key", MEGABYTE)), client)
    assert cluster.get_worker(cluster.submit(dependencies=[object_id], client=client)) is colocated_worker


def test_task_is_assigned_to_the_machine_that_prefetched_its_input(cluster):
    tasks = submit_readers(cluster, 6, MEGABYTE)
    first, second = add_worker(cluster, "first"), add_worker(cluster, "second")
    assert (get_prefetched_keys(cluster, first), get_prefetched_keys(cluster, second)) == (["input-1"], ["input-3"])
    cluster.finish(tasks[2])
    cluster.finish(tasks[0])
    assert (cluster.get_assigned_tasks(first), cluster.get_assigned_tasks(second)) == ([tasks[1]], [tasks[3]])
    assert (get_prefetched_keys(cluster, first)[-1], get_prefetched_keys(cluster, second)[-1]) == ("input-5", "input-4")
    assert sorted(cluster.finish_all()) == [tasks[index] for index in (1, 3, 4, 5)]


def test_idle_worker_takes_a_task_that_another_machine_prefetched(cluster):
    tasks = submit_readers(cluster, 2, MEGABYTE)
    first = add_worker(cluster, "first")
    assert get_prefetched_keys(cluster, first) == ["input-1"]
    second = add_worker(cluster, "second")
    assert cluster.get_assigned_tasks(second) == [tasks[1]]
    inputs = second.assignments[tasks[1]].calls[0].dependencies
    cluster.finish(tasks[1])
    cluster.release_objects(*inputs)
    assert messages.Evict(["input-1"]) in cluster.received[first.group]


@pytest.mark.parametrize(
    ("latency_seconds", "size", "min_batch_size", "max_batch_size"),
    [(0.0001, 50_000, 1, 4), (0.05, 50_000, 30, 120), (0.05, 10**8, 1, 2)],
)
def test_batches_grow_with_the_latency_and_shrink_with_the_inputs(
    cluster, latency_seconds, size, min_batch_size, max_batch_size
):
    tasks = submit_readers(cluster, 200, size)
    worker = add_worker(cluster, "remote", latency_seconds)
    cluster.finish(tasks[0], seconds=0.002)
    assert min_batch_size <= len(cluster.get_assigned_tasks(worker)) <= max_batch_size


def test_result_of_a_cancelled_task_is_deleted_from_the_cache(cluster):
    worker, task = add_worker(cluster, "remote"), cluster.submit()
    cluster.cancel(task)
    cluster.finish(task, Value(Stored("late", MEGABYTE)))
    assert messages.Evict(["late"]) in cluster.received[worker.group]

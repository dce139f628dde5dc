"""Tasks that submit tasks. There is one worker, so a parent that does not release its slot causes a deadlock."""

import asyncio
import os
import time
from concurrent.futures import ThreadPoolExecutor, as_completed, wait

import pytest

from scaler import Client, MissingObjects, ObjectReference, ScalerFuture, TaskTimeoutError
from tests.client.helpers import LARGE_BYTES, wait_for_exits, wait_until_empty


@pytest.fixture
def client(single_worker_client):
    return single_worker_client


def compute_fibonacci(client, number):
    if number < 2:
        return number
    return sum(
        future.result() for future in [client.submit(compute_fibonacci, client, number - step) for step in (1, 2)]
    )


def test_a_client_passed_as_an_argument_submits_children(client):
    assert client.submit(compute_fibonacci, client, 8).result() == 21


def test_the_process_count_does_not_grow_with_the_number_of_parents(client):
    def run_parent(_):
        with Client() as nested_client:
            return {os.getpid(), *nested_client.map(lambda _: os.getpid(), range(10))}

    assert len(set().union(*client.map(run_parent, range(500)))) <= 3


def poll_until_done(future):
    while not future.done():
        time.sleep(0.001)


async def await_future(future):
    await future


@pytest.mark.parametrize(
    "wait_function",
    [
        poll_until_done,
        lambda future: wait([future]),
        lambda future: list(as_completed([future])),
        lambda future: asyncio.run(await_future(future)),
        lambda future: ThreadPoolExecutor().submit(future.result).result(),
    ],
)
def test_a_parent_may_wait_in_any_way(client, wait_function):
    def run_parent():
        future = client.submit(abs, -1)
        wait_function(future)
        return future.result(timeout=0)

    assert client.submit(run_parent).result() == 1


def test_a_parent_may_use_graphs_objects_and_options(client):
    def run_parent(prioritized):
        table = prioritized.client.send_object(bytes(LARGE_BYTES))
        return prioritized.get({"table": table, "size": (len, "table")}, ["size"]), list(prioritized.imap(abs, [-1]))

    assert client.submit(run_parent, client.options(priority=1)).result() == ({"size": LARGE_BYTES}, [1])


def test_a_childs_exception_reaches_the_owner_through_its_parent(client):
    with pytest.raises(ZeroDivisionError):
        client.submit(lambda: Client().submit(divmod, 1, 0).result()).result()


@pytest.mark.parametrize("size", [10, LARGE_BYTES])
def test_a_task_may_return_futures_and_references_of_a_closed_client(single_worker_cluster, client, latch, size):
    def run_parent():
        with Client() as nested_client:
            finished = nested_client.submit(bytes, size)
            finished.result()
            unfinished = nested_client.submit(len, nested_client.submit(latch.wait, bytes(size)))
            return {"finished": finished, "unfinished": unfinished, "reference": nested_client.send_object(bytes(size))}

    outer = client.submit(run_parent)
    reader = client.submit(dict, outer)
    returned = outer.result()
    assert isinstance(returned["unfinished"], ScalerFuture)
    assert isinstance(returned["reference"], ObjectReference)
    latch.open()
    assert (returned["finished"].result(), returned["unfinished"].result()) == (bytes(size), size)
    assert reader.result() == {"finished": bytes(size), "unfinished": size, "reference": bytes(size)}
    del outer, reader
    assert client.submit(len, returned["reference"]).result() == size
    del returned
    wait_until_empty(single_worker_cluster)


def test_returned_futures_and_references_outlive_the_parents_process(client, latch):
    def run_parent():
        with Client() as nested_client:
            return (
                os.getpid(),
                nested_client.send_object(bytes(LARGE_BYTES)),
                nested_client.options(tags=["os"]).submit(latch.wait, 1),
            )

    process_id, reference, future = client.submit(run_parent).result()
    latch.wait_for_starts()
    os.kill(process_id, 9)
    wait_for_exits([process_id])
    latch.open()
    assert (future.result(), client.submit(len, reference).result()) == (1, LARGE_BYTES)


def test_futures_may_be_returned_through_many_levels_and_through_a_map(client):
    def submit_recursively(depth):
        with Client() as nested_client:
            return nested_client.submit(submit_recursively, depth - 1) if depth else "bottom"

    for result in client.map(submit_recursively, [3, 4]):
        assert client.submit(str.upper, result).result() == "BOTTOM"
        while isinstance(result, ScalerFuture):
            result = result.result()
        assert result == "bottom"


def test_a_parent_may_wait_for_a_future_that_its_child_returned(client):
    def run_child():
        return Client().submit(abs, -1)

    assert client.submit(lambda: Client().submit(run_child).result().result()).result() == 1


def test_a_returned_future_that_has_finished_outlives_the_client(client):
    def run_parent():
        with Client() as nested_client:
            wait([child := nested_client.submit(bytes, LARGE_BYTES)])
            return child

    wait([outer := client.submit(run_parent)])
    client.disconnect()
    assert len(outer.result().result()) == LARGE_BYTES


def test_closing_a_nested_client_cancels_the_children_that_are_not_returned(single_worker_cluster, client, latch):
    def run_parent():
        with Client() as nested_client:
            nested_client.submit(latch.wait)
            return latch.wait_for_starts()

    wait_for_exits(client.submit(run_parent).result())
    wait_until_empty(single_worker_cluster)


def wait_at_depth(latch, depth):
    latch.record_start()
    return Client().submit(wait_at_depth, latch, depth - 1).result() if depth else latch.wait()


def test_cancelling_a_parent_stops_its_descendants(single_worker_cluster, client, latch):
    future = client.submit(wait_at_depth, latch, 2)
    process_ids = latch.wait_for_starts(4)
    future.cancel()
    wait_for_exits(process_ids)
    wait_until_empty(single_worker_cluster)


def test_a_parents_timeout_stops_its_children(single_worker_cluster, client, latch):
    assert isinstance(client.options(timeout=0.5).submit(wait_at_depth, latch, 1).exception(), TaskTimeoutError)
    wait_for_exits(latch.read_starts())
    wait_until_empty(single_worker_cluster)


def test_closing_the_owner_stops_a_child_that_outlived_its_parent(single_worker_cluster, client, latch):
    client.submit(lambda: Client().submit(latch.wait) and None).result()
    child = latch.wait_for_starts()
    client.disconnect()
    wait_for_exits(child)
    wait_until_empty(single_worker_cluster)


def test_a_parent_whose_process_dies_is_retried_with_new_children(single_worker_cluster, client, latch):
    def run_parent():
        child = Client().submit(abs, -1)
        return child.result() if latch.record_start() == 2 else os._exit(1)

    assert client.submit(run_parent).result() == 1
    wait_until_empty(single_worker_cluster)


@pytest.mark.parametrize("is_loaded", [True, False])
def test_a_task_that_returns_a_future_after_clear_runs_once(single_worker_cluster, client, latch, is_loaded):
    def run_parent():
        latch.record_start()
        nested_client = Client()
        wait([child := nested_client.submit(bytes, LARGE_BYTES)])
        if is_loaded:
            child.result()
        nested_client.clear()
        return child

    child = client.submit(run_parent).result(timeout=30)
    assert child.result() == bytes(LARGE_BYTES) if is_loaded else isinstance(child.exception(), MissingObjects)
    assert len(latch.read_starts()) == 1

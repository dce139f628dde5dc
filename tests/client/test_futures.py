"""Futures with the standard library, threads, callbacks, other clients, forks and Ctrl-C."""

import asyncio
import concurrent.futures
import gc
import operator
import threading
import time
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, ThreadPoolExecutor, as_completed, wait
from queue import SimpleQueue

import numpy
import psutil
import pytest

from scaler import Client, DisconnectedError, SchedulerClusterCombo
from tests.client.helpers import LARGE_BYTES, get_cluster_processes, run_script, wait_until_empty
from tests.support import wait_until


def test_a_future_is_a_standard_library_future(client, latch):
    future = client.submit(latch.wait, 1)
    assert isinstance(future, concurrent.futures.Future)
    assert (future.running(), future.done()) == (True, False)
    for method in (future.result, future.exception):
        with pytest.raises(TimeoutError):
            method(timeout=0.01)
    latch.open()
    assert (future.result(), future.exception(), future.running(), future.done()) == (1, None, False, True)


def test_wait_and_as_completed_accept_mixed_futures(client, latch):
    slow, fast, failing = client.submit(latch.wait), client.submit(int), client.submit(divmod, 1, 0)
    assert wait([slow, fast], return_when=FIRST_COMPLETED).done == {fast}
    assert wait([slow, failing], return_when=FIRST_EXCEPTION).done == {failing}
    assert wait([slow, failing, fast], return_when=FIRST_EXCEPTION).not_done == {slow}
    with ThreadPoolExecutor() as pool:
        futures = [slow, fast, failing, pool.submit(latch.open)]
        assert set(as_completed(futures)) == set(futures)


def test_waiting_for_an_exception_loads_no_result(client):
    class Marker:
        was_loaded = False

        def __reduce__(self):
            return setattr, (Marker, "was_loaded", True)

    future = client.submit(Marker)
    wait([future])
    wait([future], return_when=FIRST_EXCEPTION)
    assert not Marker.was_loaded
    future.result()
    assert Marker.was_loaded


def test_futures_can_be_awaited(client, latch):
    async def main():
        assert await asyncio.gather(*(client.submit(abs, -n) for n in range(50))) == list(range(50))
        with pytest.raises(ZeroDivisionError):
            await client.submit(divmod, 1, 0)
        with pytest.raises(RuntimeError, match="StopIteration"):
            await asyncio.wait_for(client.submit(next, iter(())), 30)
        slow = client.submit(latch.wait)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(slow, 0.05)
        return slow

    assert asyncio.run(main()).cancelled()


def test_a_future_outlives_the_event_loop_that_awaited_it(client, latch):
    async def await_future(future):
        return await future

    future, loop = client.submit(latch.wait, 1), asyncio.new_event_loop()
    abandoned = loop.create_task(await_future(future))
    abandoned._log_destroy_pending = False
    loop.run_until_complete(asyncio.sleep(0))
    loop.close()
    latch.open()
    assert asyncio.run(await_future(future)) == 1
    assert client.submit(abs, -2).result() == 2


def test_many_threads_share_a_client(client):
    shared = client.submit(numpy.ones, LARGE_BYTES // 8)

    def use_client(seed):
        cancelled = client.submit(abs, seed)
        chain = client.submit(operator.add, client.submit(numpy.sum, shared), client.send_object(seed))
        cancelled.cancel()
        mapped = client.map(lambda n: n + seed, range(50))
        return chain.result() - shared.result().sum(), mapped[0], len(client.submit(bytes, LARGE_BYTES + seed).result())

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(use_client, range(64))) == [(seed, seed, LARGE_BYTES + seed) for seed in range(64)]


def test_a_callback_may_use_the_client_and_wait(client, latch):
    callback_results = SimpleQueue()
    future = client.submit(latch.wait, 1)
    future.add_done_callback(lambda _: 1 / 0)
    future.add_done_callback(lambda done: callback_results.put(client.submit(operator.neg, done).result()))
    future.add_done_callback(lambda done: callback_results.put(done.profiling_info().duration_s > 0))
    future.add_done_callback(lambda _: callback_results.put(client.disconnect()))
    latch.open()
    assert [callback_results.get(timeout=30) for _ in range(3)] == [-1, True, None]
    future.add_done_callback(callback_results.put)
    assert callback_results.get_nowait() is future


def test_a_blocked_callback_delays_later_callbacks_but_not_results(cluster, latch):
    callback_results, released = SimpleQueue(), threading.Event()
    earlier_threads = set(threading.enumerate())
    with Client(cluster.get_address()) as client:
        first = client.submit(latch.wait)
        dependents = [client.submit(lambda _, size: bytes(size), first, 4000) for _ in range(100)]  # more than one read
        first.add_done_callback(lambda _: callback_results.put(released.wait(30)))
        for future in dependents:
            future.add_done_callback(callback_results.put)
        latch.open()
        assert not wait(dependents, timeout=30).not_done
        assert callback_results.empty()
        released.set()
    assert [callback_results.get_nowait(), {callback_results.get_nowait() for _ in dependents}] == [
        True,
        set(dependents),
    ]
    wait_until(lambda: set(threading.enumerate()) <= earlier_threads)


def test_each_callback_has_run_once_when_the_client_has_closed(client, latch):
    callback_results = []
    futures = [client.submit(latch.wait) for _ in range(10)]
    for future in futures:
        future.add_done_callback(callback_results.append)
    futures[0].cancel()
    client.disconnect()
    assert callback_results == futures


def test_closing_wakes_blocked_threads(client, latch):
    with ThreadPoolExecutor() as pool:
        blocked_calls = [pool.submit(client.submit(latch.wait).result), pool.submit(client.map, latch.wait, range(2))]
        latch.wait_for_starts(2)
        client.disconnect()
        assert all(isinstance(each.exception(), concurrent.futures.CancelledError) for each in blocked_calls)
    client.disconnect()
    with pytest.raises(DisconnectedError, match="closed"):
        client.submit(int)


def test_profiling_measures_each_task_separately(single_worker_cluster):
    def allocate_bytes(size):
        time.sleep(0.05)
        return len(b"x" * size)

    with Client(single_worker_cluster.get_address(), profiling=True) as client:
        futures = [client.submit(allocate_bytes, size) for size in (64 * LARGE_BYTES, 0)]
        wait(futures)
    large, small = (future.profiling_info() for future in futures)
    assert small.duration_s >= 0.05 > small.cpu_time_s >= 0
    assert large.memory_peak > small.memory_peak + 32 * LARGE_BYTES


@pytest.mark.parametrize("size", [10, LARGE_BYTES])
def test_futures_and_references_of_another_client_or_cluster_resolve(client, single_worker_client, latch, size):
    other = single_worker_client
    slow, failing, reference = (
        other.submit(latch.wait, bytes(size)),
        other.submit(divmod, 1, 0),
        other.send_object(b"x"),
    )
    concatenated, failed = client.submit(operator.add, slow, reference), client.submit(str, [failing])
    cancelled = other.options(tags=["nowhere"]).submit(int)
    dependent = client.submit(str, cancelled)
    cancelled.cancel()
    latch.open()
    assert concatenated.result() == bytes(size) + b"x"
    assert isinstance(failed.exception(), ZeroDivisionError)
    wait([dependent])
    assert dependent.cancelled()
    unread = other.submit(bytes, size)
    wait([unread])
    other.disconnect()
    assert client.submit(len, unread).result() == size


def test_clients_of_one_cluster_are_isolated(cluster, client, latch):
    unfinished, table = client.submit(latch.wait, 1), client.send_object(bytes(LARGE_BYTES))
    with Client(cluster.get_address()) as other:
        assert other.identity != client.identity
        assert other.submit(len, table).result() == LARGE_BYTES
        other.clear()
    latch.open()
    assert (unfinished.result(), client.submit(len, table).result()) == (1, LARGE_BYTES)


@pytest.mark.parametrize("first_to_close", ["client", "cluster"])
def test_finished_results_outlive_the_client_and_the_cluster(first_to_close):
    with SchedulerClusterCombo(1) as cluster, Client(cluster.get_address()) as client:
        fetched = client.submit(numpy.ones, LARGE_BYTES).result()
        unread = [client.submit(numpy.ones, size) for size in (3, LARGE_BYTES)]
        failing = client.submit(operator.getitem, {}, "x" * LARGE_BYTES)
        wait([*unread, failing])
        if first_to_close == "cluster":
            cluster.shutdown()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda future: future.result().sum(), unread * 4)) == [3, LARGE_BYTES] * 4
    assert isinstance(failing.exception(), KeyError)
    fetched += 1
    assert fetched.sum() == 2 * LARGE_BYTES


def test_two_threads_may_load_one_result_after_the_client_has_closed(client):
    barrier = threading.Barrier(2)
    future = client.submit(bytes, LARGE_BYTES)
    wait([future])
    client.disconnect()
    read_payload = future.session.reader.read_payload

    def read_concurrently(*arguments):
        payload = read_payload(*arguments)
        barrier.wait(30)
        return payload

    future.session.reader.read_payload = read_concurrently
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(lambda _: len(future.result()), range(2))) == [LARGE_BYTES] * 2


def test_rounds_of_submit_cancel_read_and_drop_leak_nothing(cluster, client):
    def run_round():
        table = client.send_object(bytes(LARGE_BYTES))
        futures = [client.submit(lambda data, size=size: data[:size], table) for size in range(0, 40_000, 200)]
        futures += [client.submit(len, future) for future in futures]
        futures += [client.submit(operator.getitem, table, None) for _ in range(10)]
        for future in futures[::9]:
            future.cancel()
        for future in wait(futures[::2]).done:
            if not future.cancelled():
                future.exception()

    def measure_usage():
        wait_until_empty(cluster)
        gc.collect()
        scheduler = get_cluster_processes(cluster)["scaler-schedule"]
        return len(gc.get_objects()), psutil.Process().num_fds(), scheduler.memory_info().rss

    for _ in range(2):
        run_round()
    before = measure_usage()
    for _ in range(4):
        run_round()
    growth = [after - earlier for after, earlier in zip(measure_usage(), before, strict=True)]
    assert all(map(operator.lt, growth, [500, 3, 4 * LARGE_BYTES], strict=False)), growth


def test_a_caught_keyboard_interrupt_does_not_cancel_the_task():
    script = """
        import os, signal, threading, time
        from scaler import Client

        os.setpgid(0, 0)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with Client() as client:
            future = client.submit(time.sleep, 1000)
            try:
                threading.Timer(0.1, os.killpg, (0, signal.SIGINT)).start()
                future.result()
            except KeyboardInterrupt:
                print(future.running())
            future.cancel()
            print(client.map(abs, [-1, -2]))
    """
    assert run_script(script) == "True\n[1, 2]\n"


def test_a_forked_child_can_neither_use_nor_close_its_parents_client():
    script = """
        import os, sys, warnings
        from scaler import Client, DisconnectedError

        warnings.simplefilter("ignore")
        with Client() as client:
            unschedulable = client.options(tags=["nowhere"]).submit(int)
            unschedulable.add_done_callback(lambda _: print("ended", flush=True))
            if not os.fork():
                for operation in (lambda: client.submit(int), unschedulable.result):
                    try:
                        operation()
                    except DisconnectedError as error:
                        print("forked" in str(error), flush=True)
                with Client(client.address) as child_client:
                    print(child_client.submit(abs, -1).result(), flush=True)
                sys.exit()
            os.wait()
            print(client.submit(abs, -2).result(), unschedulable.running(), flush=True)
    """
    assert run_script(script) == "True\nTrue\n1\n2 True\nended\n"

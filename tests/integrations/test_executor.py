import asyncio
import itertools
import pickle
import time
from concurrent.futures import FIRST_COMPLETED, FIRST_EXCEPTION, Executor, Future, as_completed, wait

import cloudpickle
import pytest

from scaler import Client, Serializer, TaskTimeoutError
from tests.support import wait_until


async def double_number(number):
    await asyncio.sleep(0)
    return 2 * number


def test_shutdown_waits_only_for_the_tasks_of_the_executor(client):
    unrelated = client.options(tags=["absent"]).submit(abs, 1)
    with client.executor() as executor:
        assert isinstance(executor, Executor)
        futures = [executor.submit(pow, number, exp=2) for number in range(1500)]
    assert all(future.done() for future in futures)
    assert sum(future.result() for future in as_completed(futures)) == sum(number**2 for number in range(1500))
    assert not unrelated.done()
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(abs, 1)
    assert client.submit(abs, -1).result() == 1


@pytest.mark.parametrize("chunksize", [1, 3])
def test_map_returns_results_in_order_and_honors_timeout(client, chunksize):
    executor = client.executor()
    assert list(executor.map(pow, range(10), [2] * 8, chunksize=chunksize)) == [number**2 for number in range(8)]
    assert list(executor.map(double_number, range(4), chunksize=chunksize)) == [0, 2, 4, 6]
    with pytest.raises(TimeoutError):
        next(executor.map(time.sleep, [100], timeout=0.01, chunksize=chunksize))


def test_shutdown_can_cancel(client):
    executor = client.executor()
    futures = [executor.submit(time.sleep, 100) for _ in range(4)]
    executor.shutdown(cancel_futures=True)
    assert all(future.cancelled() for future in futures)


def test_run_in_executor_returns_results_and_raises_exceptions(client):
    async def main():
        loop, executor = asyncio.get_running_loop(), client.executor()
        with pytest.raises(ZeroDivisionError):
            await loop.run_in_executor(executor, divmod, 1, 0)
        return await asyncio.gather(*(loop.run_in_executor(executor, abs, -number) for number in range(5)))

    assert asyncio.run(main()) == [0, 1, 2, 3, 4]


def test_async_functions_run_as_tasks(client):
    async def await_child():
        return await Client().submit(double_number, 4)

    assert client.map(double_number, [1, 2]) == [2, 4]
    assert client.submit(lambda: double_number(3)).result() == 6
    assert client.submit(await_child).result() == 8
    assert isinstance(client.options(timeout=0.05).submit(asyncio.sleep, 100).exception(), TaskTimeoutError)


def test_async_functions_run_with_a_custom_serializer(cluster):
    class PickleSerializer(Serializer):
        def serialize(self, obj):
            return cloudpickle.dumps(obj)

        def deserialize(self, payload):
            return pickle.loads(payload)

    with Client(cluster.get_address(), serializer=PickleSerializer()) as client:
        assert client.submit(double_number, 2).result() == 4


def test_closing_a_map_in_chunks_cancels_the_rest(client):
    results = client.executor().map(time.sleep, [0, 0, 100, 100], chunksize=2)
    next(results)
    results.close()
    assert "0 unfinished" in repr(client)


def test_shutdown_waits_for_callbacks_unless_called_from_one(client, tmp_path):
    def wait_for_file():
        while not (tmp_path / "go").exists():
            time.sleep(0.01)

    def collect_result(future):
        client.executor().shutdown()
        collected.append(client.submit(abs, -1).result())

    collected = []
    with client.executor() as executor:
        for _ in range(20):
            executor.submit(wait_for_file).add_done_callback(collect_result)
        (tmp_path / "go").touch()
    assert collected == [1] * 20


@pytest.mark.parametrize("chunksize", [1, 3])
def test_map_with_buffersize_reads_lazily_and_outlives_its_executor(client, chunksize):
    numbers = itertools.count()
    results = client.executor().map(abs, numbers, buffersize=2, chunksize=chunksize)
    assert list(itertools.islice(results, 30)) == list(range(30))
    assert next(numbers) <= 30 + 2 * chunksize


def test_wrap_future_propagates_results_and_exceptions(client):
    async def main():
        finished = client.submit(bytes, 500_000)
        wait([finished])
        assert await asyncio.wrap_future(finished) == bytes(500_000)
        with pytest.raises(RuntimeError, match="StopIteration"):
            await asyncio.wrap_future(client.submit(next, iter([])))

    asyncio.run(main())


def test_cancellation_propagates_between_asyncio_and_the_task(client):
    async def main():
        future = client.submit(time.sleep, 100)
        wrapped = asyncio.wrap_future(future)
        future.cancel()
        with pytest.raises(asyncio.CancelledError):
            await wrapped
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(asyncio.get_running_loop().run_in_executor(client.executor(), time.sleep, 100), 0.01)

    asyncio.run(main())
    wait_until(lambda: "0 unfinished" in repr(client))


def test_wait_and_as_completed_accept_a_mix_with_standard_futures(client):
    standard, slow, failing = Future(), client.submit(time.sleep, 100), client.submit(divmod, 1, 0)
    assert wait([standard, slow, failing], return_when=FIRST_EXCEPTION).done == {failing}
    assert not wait([standard, slow], timeout=0.01, return_when=FIRST_COMPLETED).done
    completed = as_completed([standard, slow, failing])
    assert next(completed) is failing
    slow.cancel()
    assert next(completed) is slow
    standard.set_result(1)
    assert list(completed) == [standard]


def test_the_exit_of_the_program_waits_for_the_tasks_of_an_executor(project):
    project.run("""
        import pathlib, time

        def write_late(path):
            time.sleep(0.2)
            path.touch()

        executor = Client().executor()
        executor.submit(write_late, pathlib.Path("finished").absolute())
    """)
    assert (project.directory / "finished").exists()

"""Reading results: timeouts, retries, event loops and inputs that block."""

import asyncio
import importlib
import sqlite3
import sys
import threading
from concurrent.futures import FIRST_EXCEPTION, wait
from queue import SimpleQueue

import pytest

from scaler import Client, SchedulerClusterCombo, StorageError
from scaler.storage.object_manager import ObjectManager
from tests.client.helpers import LARGE_BYTES, wait_until_empty
from tests.support import wait_until

HUGE = 16 * LARGE_BYTES


class FakeNetwork:
    """Blocks the download of any object of at least `blocked_bytes` until `restored` is set, or raises `error`."""

    def __init__(self):
        self.blocked_bytes, self.error, self.restored = HUGE, None, threading.Event()

    def wrap_download(self, download):
        def download_objects(manager, objects):
            if any(stored.size >= self.blocked_bytes for stored in objects.values()):
                if self.error:
                    raise self.error
                assert self.restored.wait(30)
            return download(manager, objects)

        return download_objects


@pytest.fixture(scope="module")
def file_store_cluster(tmp_path_factory):
    with SchedulerClusterCombo(1, storage=tmp_path_factory.mktemp("store").as_uri()) as cluster:
        yield cluster


@pytest.fixture
def remote_client(file_store_cluster, monkeypatch):
    """A client with a node cache of its own, so that it downloads every stored result."""
    create_directory = sys.modules[ObjectManager.__module__].StoreDirectory.create
    monkeypatch.setattr(
        "scaler.storage.object_manager.StoreDirectory.create", lambda name: create_directory(f"{name}-remote")
    )
    with Client(file_store_cluster.get_address()) as client:
        yield client


@pytest.fixture
def network(remote_client, monkeypatch):
    network = FakeNetwork()
    monkeypatch.setattr(
        ObjectManager, "_download_from_sources", network.wrap_download(ObjectManager._download_from_sources)
    )
    yield network
    network.restored.set()


def test_a_timeout_covers_the_download_and_a_small_result_overtakes_it(remote_client, network):
    large, small = remote_client.submit(bytes, HUGE), remote_client.submit(bytes, 5000)
    assert not wait([large, small], return_when=FIRST_EXCEPTION).not_done
    for method in (large.result, large.exception):
        with pytest.raises(TimeoutError, match="still being downloaded"):
            method(timeout=0.01)
    assert len(small.result(timeout=30)) == 5000
    network.restored.set()
    assert len(large.result()) == HUGE


def test_a_failed_download_can_be_retried_and_closing_keeps_the_others(remote_client, network):
    network.error = StorageError("the store is down")
    retried, lost, unread = (remote_client.submit(bytes, size) for size in (HUGE, HUGE, LARGE_BYTES))
    wait([retried, lost, unread])
    assert isinstance(retried.exception(), StorageError)
    network.blocked_bytes = 2 * HUGE
    assert len(retried.result()) == HUGE
    network.blocked_bytes = HUGE
    remote_client.disconnect()
    assert len(unread.result()) == LARGE_BYTES
    assert "the client is closed" in str(lost.exception())


@pytest.mark.parametrize("padding_bytes", [0, LARGE_BYTES])
def test_a_result_that_failed_to_load_can_be_loaded_later(client, tmp_path, monkeypatch, padding_bytes):
    def create_record():
        sys.path.append(str(tmp_path))
        return importlib.import_module(module_name).Record(), bytes(padding_bytes)

    module_name = f"worker_records_{padding_bytes}"
    (tmp_path / f"{module_name}.py").write_text("class Record:\n    value = 42\n")
    future = client.submit(create_record)
    assert module_name in str(future.exception())
    client.disconnect()
    monkeypatch.syspath_prepend(tmp_path)
    assert future.result()[0].value == 42


def test_a_data_node_of_a_graph_outlives_the_client(client):
    future = client.get({"data": bytes(LARGE_BYTES)}, ["data"], block=False)["data"]
    client.disconnect()
    assert len(future.result()) == LARGE_BYTES


async def await_future(future):
    return await future


async def await_wrapped_future(future):
    return await asyncio.wrap_future(future)


async def await_with_asyncio_wait(future):
    done, _ = await asyncio.wait([future])
    return done.pop().result()


@pytest.mark.parametrize("await_function", [await_future, await_wrapped_future, await_with_asyncio_wait])
def test_the_event_loop_runs_while_a_result_is_downloaded_or_loaded(remote_client, network, latch, await_function):
    class SlowResult:
        def __reduce__(self):
            return latch.wait, (42,)

    async def await_results():
        slow = [remote_client.submit(SlowResult), remote_client.submit(bytes, HUGE)]
        tasks = [asyncio.create_task(await_function(future)) for future in slow]
        await asyncio.to_thread(lambda: (wait(slow), latch.wait_for_starts()))
        assert await await_function(remote_client.submit(bytes, 5000)) == bytes(5000)
        assert not any(task.done() for task in tasks)
        latch.open()
        network.restored.set()
        return await tasks[0], len(await tasks[1])

    assert asyncio.run(await_results()) == (42, HUGE)


def test_asyncio_wait_supports_timeouts_conditions_and_mixed_futures(client, latch):
    async def wait_for_futures():
        slow, failing = client.submit(latch.wait, 1), client.submit(divmod, 1, 0)
        assert await asyncio.wait([slow], timeout=0.01) == (set(), {slow})
        assert slow._listeners == []
        assert await asyncio.wait([slow, failing], return_when=asyncio.FIRST_EXCEPTION) == ({failing}, {slow})
        task = asyncio.create_task(asyncio.to_thread(latch.open))
        assert await asyncio.wait([slow, task]) == ({slow, task}, set())

    asyncio.run(wait_for_futures())


def test_imap_yields_each_result_while_its_input_is_blocked(cluster, client):
    inputs = SimpleQueue()
    results = client.imap(abs, iter(lambda: inputs.get(timeout=30), None))
    for number in range(1, 5):
        inputs.put(-number)
        assert next(results) == number
    results.close()
    inputs.put(-5)
    wait_until(lambda: "scaler-imap" not in [thread.name for thread in threading.enumerate()])
    wait_until_empty(cluster)


def test_imap_raises_an_error_of_its_input_after_the_earlier_results(client):
    results = client.imap(abs, (-6 // number for number in (3, 2, 1, 0)))
    assert [next(results) for _ in range(3)] == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_imap_reads_an_sqlite_cursor_on_the_callers_thread(client):
    def generate_rows():
        yield from connection.execute("VALUES (-1), (-2)")

    connection = sqlite3.connect(":memory:")
    for rows in (connection.execute("VALUES (-1), (-2)"), (row for row in generate_rows())):
        assert list(client.imap(sum, rows)) == [-1, -2]
    connection.close()

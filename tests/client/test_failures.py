"""Every future is resolved exactly once, whatever its task does. Cancellation and timeouts stop a running task."""

import ctypes
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import CancelledError, wait

import pytest

from scaler import Client, ProcessorDiedError, RemoteError, SerializationError, TaskTimeoutError
from tests.client.helpers import LARGE_BYTES, get_cluster_processes, wait_for_exits, wait_until_empty
from tests.support import get_status


def raise_error(create_error):
    raise create_error()


def raise_segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)


def hold_gil(seconds):
    ctypes.PyDLL(None).sleep(seconds)


def test_an_exception_arrives_with_its_type_cause_and_remote_traceback(client):
    def raise_chained_error():
        try:
            return {}["key"]
        except KeyError as error:
            raise ValueError("no price") from error

    with pytest.raises(ValueError, match="no price") as caught:
        client.submit(raise_chained_error).result()
    text = "".join(traceback.format_exception(caught.value))
    assert 'return {}["key"]' in text
    assert 'raise ValueError("no price") from error' in text


def test_an_exception_with_keyword_only_arguments_and_a_socket_keeps_its_type(client):
    class RefusalError(Exception):
        def __init__(self, *, code):
            super().__init__(f"refused with {code}")
            self.code, self.socket, self.lock, self.body = code, socket.socket(), threading.Lock(), bytes(LARGE_BYTES)

    failing = client.submit(raise_error, lambda: RefusalError(code=7))
    for future in (failing, client.submit(str, failing)):
        with pytest.raises(RefusalError, match="refused with 7") as caught:
            future.result()
        assert (caught.value.code, len(caught.value.body)) == (7, LARGE_BYTES)


def test_an_exception_that_the_client_cannot_load_becomes_a_remote_error(client, tmp_path):
    (tmp_path / "only_on_workers.py").write_text("class WorkerOnlyError(Exception): pass")

    def raise_worker_only_error():
        sys.path.append(str(tmp_path))
        raise __import__("only_on_workers").WorkerOnlyError("hidden")

    with pytest.raises(RemoteError, match=r"only_on_workers\.WorkerOnlyError: hidden") as caught:
        client.submit(raise_worker_only_error).result()
    assert "raise_worker_only_error" in "".join(traceback.format_exception(caught.value))

    def raise_wrapping_error():
        try:
            raise_worker_only_error()
        except Exception as error:
            raise ValueError("wrapped") from error

    with pytest.raises(ValueError, match="wrapped"):
        client.submit(raise_wrapping_error).result()


@pytest.mark.parametrize("error_type", [SystemExit, KeyboardInterrupt, GeneratorExit, StopIteration, CancelledError])
def test_any_exception_fails_only_its_future(single_worker_client, error_type):
    client = single_worker_client
    process_id = client.submit(os.getpid).result()
    future = client.submit(raise_error, error_type)
    assert type(future.exception()) is error_type
    assert not future.cancelled()
    with pytest.raises(error_type):
        client.map(raise_error, [error_type])
    assert client.submit(os.getpid).result() == process_id


def test_an_unpicklable_result_fails_its_future(client):
    with pytest.raises(SerializationError, match=r"result .*lock"):
        client.submit(threading.Lock).result()


def test_a_value_that_cannot_be_unpickled_fails_only_its_reader(client):
    class Unloadable:
        def __reduce__(self):
            return divmod, (1, 0)

        def __call__(self):
            pass

    for future in (client.submit(Unloadable), client.submit(id, Unloadable()), client.submit(Unloadable())):
        assert isinstance(future.exception(), ZeroDivisionError)
    assert client.submit(int).result() == 0


def test_an_exception_is_retried_only_with_the_retries_option(client, latch):
    def succeed_at_attempt(attempt):
        return 1 / (latch.record_start() == attempt)

    assert isinstance(client.submit(succeed_at_attempt, 2).exception(), ZeroDivisionError)
    assert client.options(retries=5).submit(succeed_at_attempt, 4).result() == 1
    assert isinstance(client.options(retries=1).submit(succeed_at_attempt, 0).exception(), ZeroDivisionError)
    assert len(latch.read_starts()) == 6


@pytest.mark.parametrize(
    ("kill_process", "message"),
    [
        (raise_segfault, "SIGSEGV"),
        (lambda: signal.raise_signal(signal.SIGKILL), "SIGKILL, perhaps for lack of memory"),
        (lambda: os._exit(3), "exited with status 3"),
    ],
)
def test_a_task_that_kills_its_process_fails_without_affecting_its_batch(client, latch, kill_process, message):
    def compute_price(number):
        latch.record_start(number)
        return kill_process() if number == 150 else number

    futures = {number: client.submit(compute_price, number) for number in range(1, 301)}
    error = futures.pop(150).exception()
    assert isinstance(error, ProcessorDiedError)
    assert all(part in str(error) for part in ("compute_price", os.uname().nodename, message, "3 attempts"))
    assert all(future.result() == number for number, future in futures.items())
    assert sorted(latch.read_starts()) == sorted([*range(1, 301), 150, 150])


@pytest.mark.parametrize(
    "side_effect",
    [
        lambda: sys.stdout.close(),
        lambda: os.chdir("/"),
        lambda: threading.Thread(target=time.sleep, args=[1000]).start(),
    ],
)
def test_a_task_that_modifies_process_state_does_not_affect_later_tasks(single_worker_client, side_effect):
    results = single_worker_client.map(lambda n: (side_effect(), n)[1] if n == 50 else n, range(100))
    assert results == list(range(100))
    assert len(single_worker_client.submit(bytes, LARGE_BYTES).result()) == LARGE_BYTES


def test_a_child_that_a_task_forks_exits_and_runs_no_other_task(single_worker_client, latch):
    def run_item(number):
        latch.record_start(number)
        if number != 50:
            return None
        return os.waitstatus_to_exitcode(os.waitpid(os.fork() or sys.exit(7), 0)[1])

    assert single_worker_client.map(run_item, range(1, 100))[49] == 7
    assert sorted(latch.read_starts()) == list(range(1, 100))


def start_process_tree(latch):
    """Start a child and an orphaned grandchild in its own session, log them in `latch`, and block."""
    latch.record_start(subprocess.Popen(["sleep", "100"]).pid)
    latch.record_start(int(subprocess.check_output("setsid sleep 100 >/dev/null & echo $!", shell=True)))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    latch.record_start()
    hold_gil(100)


@pytest.mark.parametrize("method_name", ["cancel", "clear", "disconnect"])
def test_stopping_a_task_kills_its_process_tree(cluster, client, latch, method_name):
    future = client.submit(start_process_tree, latch)
    process_ids = latch.wait_for_starts(3)
    getattr(future if method_name == "cancel" else client, method_name)()
    assert future.cancelled()
    with pytest.raises(CancelledError):
        future.result()
    wait_for_exits(process_ids)
    wait_until_empty(cluster)


def test_a_timeout_kills_the_process_tree(client, latch):
    with pytest.raises(TaskTimeoutError, match=r"start_process_tree .*0\.5 seconds"):
        client.options(timeout=0.5).submit(start_process_tree, latch).result()
    wait_for_exits(latch.read_starts())


def test_a_timeout_excludes_the_time_in_the_queue(single_worker_client):
    single_worker_client.submit(time.sleep, 1.5)
    assert single_worker_client.options(timeout=1).submit(int).result() == 0


def test_cancelling_one_task_does_not_kill_the_subprocesses_of_another(client, latch):
    def run_with_subprocess():
        subprocess_id = int(subprocess.check_output("setsid sleep 100 >/dev/null & echo $!", shell=True))
        latch.wait()
        os.kill(subprocess_id, signal.SIGKILL)

    unaffected = client.submit(run_with_subprocess)
    latch.wait_for_starts(1)
    cancelled = client.submit(latch.wait)
    cancelled_process_id = latch.wait_for_starts(2)[1]
    cancelled.cancel()
    wait_for_exits([cancelled_process_id])
    assert client.submit(int).result() == 0
    latch.open()
    unaffected.result()


def test_cancellation_propagates_to_dependents_but_not_to_dependencies(client, latch):
    first = client.submit(latch.wait, 1)
    second = client.submit(abs, first)
    third = client.submit(abs, second)
    assert second.cancel()
    assert not wait([third, client.submit(abs, second)]).not_done
    assert third.cancelled()
    latch.open()
    assert first.result() == 1
    assert not first.cancel()


def test_cancel_does_not_wait_for_the_scheduler(cluster, client, latch):
    future = client.submit(latch.wait)
    [process_id] = latch.wait_for_starts()
    scheduler = get_cluster_processes(cluster)["scaler-schedule"]
    scheduler.suspend()
    try:
        assert future.cancel()
        assert wait([future], timeout=0).done == {future}
    finally:
        scheduler.resume()
    wait_for_exits([process_id])


def test_cancelling_some_short_tasks_runs_no_other_task_twice(client, latch):
    futures = {number: client.submit(latch.record_start, number) for number in range(1, 601)}
    uncancelled = [number for number, future in futures.items() if number % 7 or not future.cancel()]
    assert all(futures[number].result() for number in uncancelled)
    assert sorted(set(latch.read_starts()) & set(uncancelled)) == uncancelled
    assert len(latch.read_starts()) == len(set(latch.read_starts()))


def test_dropping_a_future_cancels_nothing(client, latch):
    client.submit(lambda _: latch.record_start(), client.submit(latch.wait))
    latch.open()
    latch.wait_for_starts(2)


def test_a_slow_task_does_not_delay_the_short_tasks_in_its_batch(client, latch):
    def run_item(number):
        return latch.wait() if number == 1000 else number

    futures = [client.submit(run_item, number) for number in range(2000)]
    slow = futures.pop(1000)
    assert not wait(futures, timeout=60).not_done
    assert not slow.done()


def test_holding_the_gil_disconnects_neither_a_group_nor_a_client(cluster, latch):
    """The agent replies to pings for the task. The scheduler core's tests cover longer durations."""
    with Client(cluster.get_address()) as client:
        future = client.submit(lambda: (latch.record_start(), hold_gil(3))[0])
        latch.wait_for_starts()
        hold_gil(3)
        assert [group.state for group in get_status(client.address).groups] == ["running"]
        assert future.result() == 1

"""The client under signal handlers, finalizers, asynchronous exceptions and failures of its own threads."""

import gc
import random
import sys
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed, wait
from contextlib import contextmanager, suppress
from queue import SimpleQueue

import psutil
import pytest

from scaler import Client, DisconnectedError
from scaler.client import transport
from scaler.client.core.state_machine import ClientStateMachine
from scaler.client.session import Session
from tests.client.helpers import LARGE_BYTES, run_script, wait_for_exits, wait_until_empty
from tests.support import wait_until


class Interrupt(BaseException):
    pass


@contextmanager
def interrupt_client(handler, step_count):
    """Call `handler` once on this thread, where a signal handler could run, after `step_count` steps in the client."""
    remaining_steps = [step_count]

    def count_step(frame, event, _):
        if event in ("call", "c_return") and "/scaler/client/" in frame.f_code.co_filename:
            remaining_steps[0] -= 1
            if remaining_steps[0] == 0:
                sys.setprofile(None)
                handler()

    sys.setprofile(count_step)
    try:
        yield lambda: remaining_steps[0] <= 0
    finally:
        sys.setprofile(None)


def use_client(client):
    assert client.submit(abs, -1).result() == 1
    assert len(client.submit(bytes, client.send_object(bytes(10_000))).result()) == 10_000
    cancelled = client.options(tags=["absent"]).submit(int)
    cancelled.add_done_callback(id)
    cancelled.cancel()
    assert [future.result() for future in as_completed([client.submit(abs, -2)])] == [2]
    assert client.map(abs, [-3, -4, -5]) == [3, 4, 5]


def raise_interrupt():
    raise Interrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning", "ignore::scaler.TaskWaitingWarning")
@pytest.mark.parametrize("action", ["raise", "submit"])
def test_the_session_survives_a_signal_handler_at_every_step(cluster, client, monkeypatch, action):
    def submit_and_wait():
        assert client.submit(abs, -7).result(timeout=30) == 7

    monkeypatch.setattr(transport.MessageWriter.send_messages, "__defaults__", (0.02,))
    monkeypatch.setattr(transport, "WRITE_LOCK_TIMEOUT_SECONDS", 0.02)
    handler = raise_interrupt if action == "raise" else submit_and_wait
    for step_count in range(1, 10_000):
        with interrupt_client(handler, step_count) as was_interrupted, suppress(Interrupt):
            use_client(client)
        if not was_interrupted():
            break
    assert step_count > 100
    use_client(client)
    client.clear()
    wait_until_empty(cluster)


def test_disconnect_in_a_signal_handler_ends_the_interrupted_call(cluster):
    for step_count in range(1, 200, 3):
        client = Client(cluster.get_address())
        with interrupt_client(client.disconnect, step_count), suppress(DisconnectedError, CancelledError):
            while True:
                assert len(client.submit(bytes, 10_000).result(timeout=30)) == 10_000
        client.disconnect()
    wait_until_empty(cluster)


def test_a_real_signal_handler_can_disconnect_and_exit(cluster):
    script = """
        import signal, sys
        from scaler import Client

        client = Client()
        signal.signal(signal.SIGALRM, lambda *_: (client.disconnect(), sys.exit()))
        signal.setitimer(signal.ITIMER_REAL, 0.05)
        while True:
            client.submit(bytes, 100_000).result()
    """
    assert run_script(script, cluster) == ""
    wait_until_empty(cluster)


def test_a_finalizer_on_a_session_thread_can_submit_and_disconnect_but_not_wait(client, monkeypatch):
    observations, on_message = SimpleQueue(), ClientStateMachine.on_message

    class Finalizer:
        def __del__(self):
            future = client.submit(int)
            try:
                future.result()
            except RuntimeError as error:
                observations.put(str(error))
            client.disconnect()
            observations.put(future)

    def finalize_under_lock(state, message):
        monkeypatch.undo()
        Finalizer()
        return on_message(state, message)

    monkeypatch.setattr(ClientStateMachine, "on_message", finalize_under_lock)
    with suppress(DisconnectedError):
        client.submit(int)
    assert "finalizer" in observations.get(timeout=30)
    assert not wait([observations.get(timeout=30)], timeout=30).not_done


@pytest.mark.parametrize(
    ("owner", "method_name"),
    [(ClientStateMachine, "on_message"), (ClientStateMachine, "take_messages"), (Session, "get_deferred_work")],
)
def test_a_failed_session_thread_fails_every_future(cluster, client, latch, monkeypatch, owner, method_name):
    def raise_error(*_):
        raise ZeroDivisionError

    wait([finished := client.submit(bytes, LARGE_BYTES)])
    with ThreadPoolExecutor() as pool:
        blocked_map, unfinished = pool.submit(client.map, latch.wait, [1]), client.submit(latch.wait)
        latch.wait_for_starts(2)
        monkeypatch.setattr(owner, method_name, raise_error)
        assert not client.session.sync(30) or wait_until(lambda: client.session.close_reason)
        for future in (unfinished, blocked_map):
            with pytest.raises(DisconnectedError, match="ZeroDivisionError"):
                future.result(timeout=30)
    client.disconnect()
    assert len(finished.result()) == LARGE_BYTES
    wait_until_empty(cluster)


def test_a_callback_can_wait_for_a_task_that_needs_a_later_future(cluster, client, latch):
    results = SimpleQueue()
    with Client(cluster.get_address()) as other:
        first = client.submit(latch.wait, -1)
        dependent = other.submit(abs, client.submit(int, first))
        first.add_done_callback(lambda _: results.put(dependent.result(timeout=30)))
        latch.open()
        assert results.get(timeout=30) == 1


def test_threads_can_wait_on_mixed_futures_in_any_lock_order(client):
    futures = sorted((client.submit(int) for _ in range(200)), key=id)
    standard_futures = [Future() for _ in range(200)]
    standard_futures[0]._condition.acquire()  # as another thread does in `wait`
    with ThreadPoolExecutor() as pool:
        blocked_wait = pool.submit(wait, futures + standard_futures, timeout=0)
        try:
            assert not wait(futures, timeout=30).not_done
            assert client.submit(abs, -1).result(timeout=30) == 1
        finally:
            standard_futures[0]._condition.release()
        assert blocked_wait.result().not_done >= set(standard_futures)


@pytest.mark.parametrize(
    "wait_function", [lambda futures: wait(futures, 30).done, lambda futures: as_completed(futures, 30)]
)
@pytest.mark.filterwarnings("ignore::scaler.TaskWaitingWarning")
def test_wait_counts_each_future_once_if_it_ends_at_any_step(client, wait_function):
    for step_count in range(1, 40):
        futures = [client.options(tags=["absent"]).submit(int) for _ in range(3)]
        timer = threading.Timer(0.01, lambda futures=futures: [future.cancel() for future in futures])
        timer.start()
        with interrupt_client(random.Random(step_count).choice(futures).cancel, step_count):
            completed = list(wait_function(futures))
        assert sorted(completed, key=id) == sorted(futures, key=id)


def test_a_garbage_collected_client_finishes_its_tasks_and_then_stops_its_cluster(latch):
    client = Client()
    supervisor = psutil.Process(client._local_cluster._process.pid)
    reference, unfinished = client.send_object(bytes(LARGE_BYTES)), client.submit(latch.wait, bytes(LARGE_BYTES))
    submitter = client.options(priority=1)
    del client
    gc.collect()
    last = submitter.submit(abs, -1)
    del submitter
    latch.open()
    wait_for_exits([supervisor.pid])
    assert len(unfinished.result()) == len(reference.handle.result()) == LARGE_BYTES
    assert last.result() == 1

import importlib
import signal
import sys
from contextlib import closing

import psutil
import pytest

from scaler import Client, DisconnectedError
from scaler.protocol.messages import ClientHello, ToClient
from scaler.protocol.values import Origin
from scaler.storage.local.directory import PERSISTENT_PREFIX, read_retention_seconds
from scaler.transport.address import Address
from scaler.transport.credentials import load_cluster_id, load_token
from scaler.transport.registration import register_with_scheduler
from tests.recovery.deployment import list_object_files
from tests.support import has_exited, wait_until

LARGE_SIZE = 2**20


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_graph_completes_across_a_restart_without_reruns(deployment, signal_number):
    recorder = deployment.recorder
    deployment.start_scheduler()
    agent = deployment.start_group(workers=2)
    client = deployment.connect_client()
    recorder.block("ends-in-the-outage", "outlasts-it")
    sent = client.send_object(bytes(LARGE_SIZE))
    large = client.submit(lambda data: data * recorder("large", 1), sent)
    small = client.submit(recorder, "small")
    first = client.submit(recorder, "ends-in-the-outage", small)
    second = client.submit(recorder, "outlasts-it", small)
    queued = [client.submit(recorder, f"queued-{index}", small) for index in range(20)]
    last = client.submit(lambda a, b, *inputs: recorder("last", len(a), len(b), *inputs), sent, large, first, second)
    recorder.wait_for_start("ends-in-the-outage", "outlasts-it")

    deployment.scheduler.send_signal(signal_number)
    deployment.scheduler.wait(30)
    recorder.unblock("ends-in-the-outage")
    outage_future = client.submit(recorder, "submitted-in-the-outage", first)
    deployment.start_scheduler()

    assert outage_future.result() == 3
    assert [future.result() for future in queued] == [2] * 20
    recorder.unblock("outlasts-it")
    assert last.result() == 3 * LARGE_SIZE + 5
    assert large.result() == bytes(2 * LARGE_SIZE)
    assert recorder.rerun_counts == {}
    assert agent.poll() is None
    client.disconnect()
    wait_until(lambda: not list_object_files(deployment.store_directory))


def test_parent_and_nested_tasks_survive_a_restart(deployment):
    recorder = deployment.recorder
    deployment.start_scheduler()
    deployment.start_group()

    def run_parent():
        recorder("parent")
        with Client() as client:
            return sum(client.map(recorder, ["before", "during", "after"]))

    recorder.block("during")
    future = deployment.connect_client().submit(run_parent)
    recorder.wait_for_start("during")
    deployment.kill(deployment.scheduler)
    deployment.start_scheduler()
    recorder.unblock("during")
    assert future.result() == 3
    assert recorder.rerun_counts == {}


def test_nested_client_opened_during_an_outage_waits_for_the_scheduler(deployment):
    recorder = deployment.recorder
    deployment.start_scheduler()
    deployment.start_group()

    def run_parent():
        importlib.import_module("scaler.client.transport").CONNECT_TIMEOUT_SECONDS = 0  # so that any outage exceeds it
        recorder("parent")
        recorder("opening")
        with Client() as client:
            return client.submit(recorder, "child").result()

    recorder.block("parent")
    future = deployment.connect_client().submit(run_parent)
    recorder.wait_for_start("parent")
    deployment.kill(deployment.scheduler)
    recorder.unblock("parent")
    recorder.wait_for_start("opening")
    deployment.start_scheduler()
    assert future.result() == 1
    assert recorder.rerun_counts == {}


def test_map_returns_every_result_across_restarts(deployment):
    deployment.start_scheduler()
    deployment.start_group(workers=2)
    results = []
    for result in deployment.connect_client().imap(lambda x: 3 * x, range(60_000)):
        results.append(result)
        if len(results) in (10_000, 40_000):
            deployment.kill(deployment.scheduler)
            deployment.start_scheduler()
    assert results == list(range(0, 180_000, 3))


def test_task_cancelled_in_the_outage_is_stopped(deployment):
    deployment.start_scheduler()
    deployment.start_group()
    client = deployment.connect_client()
    deployment.recorder.block("endless")
    future = client.submit(deployment.recorder, "endless")
    deployment.recorder.wait_for_start("endless")
    deployment.kill(deployment.scheduler)
    assert future.cancel()
    deployment.start_scheduler()
    assert client.submit(abs, -1).result(45) == 1


def test_permanent_outage_raises_a_typed_error(deployment):
    deployment.start_scheduler()
    agent = deployment.start_group("--reconnect-seconds=1")
    client = deployment.connect_client(timeout_seconds=1)
    unread = client.submit(bytes, LARGE_SIZE)
    deployment.recorder.block("endless")
    unfinished = client.submit(deployment.recorder, "endless", client.submit(len, unread))
    deployment.recorder.wait_for_start("endless")
    deployment.kill(deployment.scheduler)

    with pytest.raises(DisconnectedError, match="lost the scheduler"):
        unfinished.result()
    with pytest.raises(DisconnectedError, match=deployment.address):
        client.submit(abs, 1)
    assert unread.result() == bytes(LARGE_SIZE)
    assert agent.wait(30) == 1
    assert "Traceback" not in deployment.log


def test_unexpected_exception_ends_the_scheduler_and_a_restart_recovers(deployment):
    faulty_script = """if True:
        import sys, scaler.cli, scaler.scheduler.core.group_events as module
        module.GroupEvents._on_tasks_finished = lambda *_: 1 / 0
        del sys.argv[1:4]
        scaler.cli.main()
    """
    deployment.start_scheduler(prefix=[sys.executable, "-c", faulty_script])
    deployment.start_group()
    future = deployment.connect_client().submit(lambda: bytes(LARGE_SIZE))
    assert deployment.scheduler.wait(30) == 1
    assert "ZeroDivisionError" in deployment.log
    deployment.start_scheduler()
    assert future.result() == bytes(LARGE_SIZE)


def test_local_cluster_restarts_its_scheduler_after_sigterm():
    previous_processes = set(psutil.Process().children(recursive=True))
    with Client() as client:
        reference = client.send_object(bytes(LARGE_SIZE))
        assert client.submit(len, reference).result() == LARGE_SIZE
        processes = set(psutil.Process().children(recursive=True)) - previous_processes
        [scheduler] = [process for process in processes if process.name().startswith("scaler-schedule")]
        scheduler.terminate()
        wait_until(lambda: has_exited(scheduler))
        assert client.submit(len, reference).result() == LARGE_SIZE


def test_long_client_timeout_extends_the_retention_of_the_embedded_store(deployment):
    deployment.start_scheduler()
    hello = ClientHello(Origin(), timeout_seconds=600)
    with closing(register_with_scheduler(Address.parse(deployment.address), load_token(), hello, ToClient)[0]):
        wait_until(lambda: read_retention_seconds(PERSISTENT_PREFIX + load_cluster_id(deployment.address)) == 600)

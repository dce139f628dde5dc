"""Store crashes and restarts."""

import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from scaler import Client, StorageError, system
from scaler.protocol.messages import ClientHello, ToClient
from scaler.storage import open_store
from scaler.storage.keys import create_object_key
from scaler.transport.address import Address
from scaler.transport.credentials import load_cluster_id, load_token
from scaler.transport.registration import get_process_origin, register_with_scheduler
from tests.recovery.deployment import list_object_files
from tests.servers.stores import STORE_SERVERS
from tests.support import wait_until

LARGE_SIZE = 2**20


def test_embedded_store_is_restarted_with_its_objects(deployment):
    deployment.start_scheduler()
    store = open_store(deployment.address)
    deployment.callback(store.close)
    store.put("kept", b"x" * LARGE_SIZE)
    (process,) = deployment.scheduler.children()
    process.kill()
    wait_until(lambda: set(deployment.scheduler.children()) - {process})
    assert store.get("kept") == b"x" * LARGE_SIZE


def test_acknowledged_writes_survive_a_store_crash(tmp_path):
    values = {f"key-{index}": bytes([index]) * LARGE_SIZE for index in range(8)}
    with STORE_SERVERS["builtin"](tmp_path, "--memory=4MB") as server:  # so that some are on disk
        store = open_store(server.url)
        store.put_many(values)
        store.delete("key-0")
        server.kill()
        server.start()
        assert store.get_many(list(values)) == {key: value for key, value in values.items() if key != "key-0"}
        store.close()


def test_group_obeys_the_memory_limit_of_a_restarted_store(deployment):
    deployment.start_scheduler("--store-memory=3MB")
    deployment.start_group()
    with Client(deployment.address) as client:
        assert client.submit(bytes, LARGE_SIZE).result() == bytes(LARGE_SIZE)
    deployment.scheduler.send_signal(signal.SIGINT)
    deployment.scheduler.wait(30)
    deployment.start_scheduler("--store-memory=20MB")

    held = deployment.connect_client().submit(bytes, 4 * LARGE_SIZE)
    assert held.result() == bytes(4 * LARGE_SIZE)
    assert not list((deployment.store_directory / "disk").iterdir())


def test_process_that_found_the_store_stopped_uses_it_after_a_restart(deployment):
    server = deployment.enter_context(STORE_SERVERS["builtin"](deployment.directory))
    deployment.start_scheduler("--storage", server.url)
    deployment.start_group()
    client = deployment.connect_client()
    server.process.terminate()
    server.process.wait()
    with pytest.raises(StorageError, match="has been stopped"):
        client.submit(bytes, LARGE_SIZE).result()
    server.start()
    open_store(server.url).close()  # it listens before it creates its directory
    assert client.submit(bytes, LARGE_SIZE).result() == bytes(LARGE_SIZE)


def test_nested_client_opened_during_a_store_outage_waits_for_the_store(deployment):
    recorder = deployment.recorder
    server = deployment.enter_context(STORE_SERVERS["builtin"](deployment.directory))
    deployment.start_scheduler("--storage", server.url)
    deployment.start_group()
    other_shared_memory = deployment.directory / "shared-memory"
    other_shared_memory.mkdir()

    def run_parent():
        system.get_shared_memory_directory = lambda: str(other_shared_memory)  # as on another machine
        os.environ["TMPDIR"] = str(other_shared_memory)
        with Client() as client:
            recorder("opened")
            return client.submit(len, client.send_object(bytes(LARGE_SIZE))).result()

    client = deployment.connect_client()
    server.kill()
    future = client.submit(run_parent)
    wait_until(lambda: recorder.runs or future.done())
    server.start()
    assert future.result() == LARGE_SIZE


def test_futures_complete_across_a_restart_of_an_external_store(deployment):
    recorder = deployment.recorder
    server = deployment.enter_context(
        STORE_SERVERS["redis"](deployment.directory, "--appendonly", "yes", "--appendfsync", "always")
    )
    deployment.start_scheduler("--storage", server.url)
    agent = deployment.start_group()
    deployment.callback(lambda: (agent.terminate(), agent.wait(30)))  # it removes the node cache
    client = deployment.connect_client()
    before = client.submit(lambda: bytes(LARGE_SIZE * recorder("before")))
    recorder.block("during")
    outage_future = client.submit(lambda data: data * recorder("during", 1), before)
    recorder.wait_for_start("during")

    server.kill()
    recorder.unblock("during")
    server.start()

    assert (outage_future.result(), before.result()) == (bytes(2 * LARGE_SIZE), bytes(LARGE_SIZE))
    assert recorder.rerun_counts == {}


def test_killed_client_leaves_no_task_and_no_object(deployment):
    deployment.start_scheduler()
    deployment.start_group()
    script = """if True:
        import sys, time, scaler
        client = scaler.Client(sys.argv[1])
        held = client.send_object(bytes(2**20)), client.submit(bytes, 2**20), client.submit(time.sleep, 600)
        time.sleep(600)
    """
    with subprocess.Popen([sys.executable, "-c", script, deployment.address]) as program:
        try:
            wait_until(
                lambda: len(list_object_files(deployment.store_directory)) == 2 and deployment.status.tasks.running
            )
        finally:
            program.kill()
    wait_until(lambda: not list_object_files(deployment.store_directory))
    assert deployment.connect_client().submit(abs, -1).result() == 1


def test_object_leaked_by_a_restart_is_deleted_while_its_nested_client_is_connected(deployment):
    short_timeout_script = """if True:
        import sys, scaler.cli, scaler.scheduler.garbage_collector as collector
        import scaler.scheduler.core.recovery as recovery
        recovery.RECONNECT_SECONDS, collector.FIRST_SWEEP_DELAY_SECONDS = 0, 1.5
        collector.SWEEP_INTERVAL_SECONDS = collector.RENEW_INTERVAL_SECONDS = 0.2
        del sys.argv[1:4]
        scaler.cli.main()
    """
    deployment.start_scheduler()
    with closing(open_store(deployment.address)) as store:
        store.put(
            create_object_key(load_cluster_id(deployment.address), 100), b"its deletion was lost with the scheduler"
        )
    deployment.kill(deployment.scheduler)
    deployment.start_scheduler(prefix=[sys.executable, "-c", short_timeout_script])
    hello = ClientHello(get_process_origin(), nested=True, session=100)
    with closing(
        register_with_scheduler(Address.parse(deployment.address), load_token(), hello, ToClient, lambda _: None)[0]
    ):
        wait_until(lambda: not list_object_files(deployment.store_directory))

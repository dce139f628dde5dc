"""End-to-end tests on each store. With `private_shared_memory`, every object is uploaded and downloaded."""

import os
import subprocess
import sys
import time
from pathlib import Path

import numpy
import psutil
import pytest
import redis

from scaler import Client, SchedulerClusterCombo
from scaler.errors import ConfigurationError, MissingObjects, StorageError
from scaler.storage import open_store
from tests.servers.slow_link import SlowLink
from tests.servers.stores import STORE_SERVERS, Redis
from tests.storage.helpers import add_url_options
from tests.support import get_free_address, get_status, run_scaler, run_scheduler_command, wait_until

PASSWORD = "hunter2"


def list_cached_files(directory):
    return list(directory.glob("*/oscaler.*"))


def list_object_keys(store):
    return [key for key in store.list("scaler.") if not key.startswith("scaler.leases.")]


def run_failing_command(*arguments, **options):
    """Run `scaler *arguments` with the process `options`, assert that it fails cleanly without revealing PASSWORD,
    and return its stderr.
    """
    command = [sys.executable, "-m", "scaler", *arguments]
    process = subprocess.run(command, capture_output=True, text=True, **options)
    assert process.returncode == 1
    assert PASSWORD not in process.stdout + process.stderr
    assert "Traceback" not in process.stderr
    return process.stderr


def get_url_with_password(server, password=PASSWORD):
    return server.url.replace("://", f"://:{password}@")


@pytest.mark.parametrize("store_type", STORE_SERVERS)
def test_cluster_runs_on_the_store_and_leaks_no_objects(store_type, tmp_path, private_shared_memory):
    def raise_error(data):
        raise ValueError(data)

    def submit_nested_task(data):
        with Client() as nested_client:
            return nested_client.submit(bytes.upper, data)

    array, small_values = numpy.arange(400_000.0), [os.urandom(5000) for _ in range(40)]
    with STORE_SERVERS[store_type](tmp_path) as server, open_store(server.url) as store:
        with SchedulerClusterCombo(2, storage=server.url) as cluster, Client(cluster.get_address()) as client:
            reference = client.send_object(array)
            doubled = client.submit(numpy.add, reference, reference)
            assert client.submit(numpy.sum, doubled).result() == 2 * array.sum()
            assert numpy.array_equal(doubled.result(), 2 * array)
            assert client.map(lambda data: data[::-1], small_values) == [data[::-1] for data in small_values]
            assert client.submit(submit_nested_task, b"a" * 9000).result().result() == b"A" * 9000
            assert client.submit(raise_error, small_values[0]).exception().args == (small_values[0],)
            assert list_object_keys(store)
            assert list_cached_files(private_shared_memory)

            del reference, doubled
            wait_until(lambda: not list_object_keys(store) and not list_cached_files(private_shared_memory))
            unread_future = client.submit(bytes, 9000)
            wait_until(unread_future.done)
        assert unread_future.result() == bytes(9000)
        assert store.list() == []
    assert list(private_shared_memory.iterdir()) == []


def test_transfers_to_a_high_latency_store_are_batched(tmp_path, private_shared_memory):
    arguments = [os.urandom(5000) for _ in range(1000)]
    with (
        Redis(tmp_path) as server,
        redis.Redis("127.0.0.1", server.port) as native_client,
        SlowLink(server.port, latency_seconds=0.05) as link,
        SchedulerClusterCombo(2, storage=server.get_proxy_url(link.port)) as cluster,
        Client(cluster.get_address()) as client,
    ):
        futures = [client.submit(bytes.upper, argument) for argument in arguments]
        assert [future.result() for future in futures] == [argument.upper() for argument in arguments]
        statistics = native_client.info("commandstats")
    # 2,000 objects are transferred in each direction, typically in 100 requests. The margin allows for load.
    assert statistics["cmdstat_mget"]["calls"] < 500
    assert statistics["cmdstat_exec"]["calls"] < 500


def test_next_input_is_prefetched_while_a_task_runs(tmp_path, private_shared_memory):
    def wait_for_cached_inputs(_, count):
        """Wait until `count` inputs are cached. A second one must have been prefetched by the agent."""
        cache = Path("/dev/shm", f"scaler-{os.getuid()}-cache-{cluster_id}")
        while len([path for path in cache.glob("oscaler.*") if not path.name.endswith(".lock")]) < count:
            time.sleep(0.01)
        return count

    with run_scheduler_command("--storage", (tmp_path / "store").as_uri()) as address, Client(address) as client:
        cluster_id = next(private_shared_memory.iterdir()).name.rpartition("-")[2]
        futures = [client.submit(wait_for_cached_inputs, os.urandom(9000), count) for count in (2, 1)]
        wait_until(lambda: get_status(address).tasks.queued == 2)
        with run_scaler("worker", address, "--workers", 1):
            assert [future.result(60) for future in futures] == [2, 1]


def test_altered_lost_and_rejected_objects_fail_only_their_own_tasks(tmp_path, private_shared_memory):
    with (
        Redis(tmp_path) as server,
        open_store(server.url) as store,
        SchedulerClusterCombo(1, storage=server.url) as cluster,
        Client(cluster.get_address()) as client,
    ):
        references = [client.send_object(os.urandom(size)) for size in (10_000, 20_000, 30_000)]
        wait_until(lambda: client.submit(int).result() == 0 and len(list_object_keys(store)) == 3)
        altered, lost, _ = sorted(list_object_keys(store), key=lambda key: len(store.get(key)))
        store.put(altered, store.get(altered)[:-8] + bytes(8))
        store.delete(lost)
        futures = [client.submit(len, reference) for reference in references * 20]
        assert {type(future.exception()) for future in futures[0::3] + futures[1::3]} == {MissingObjects}
        assert {future.result() for future in futures[2::3]} == {30_000}

        with redis.Redis("127.0.0.1", server.port) as native_client:
            native_client.config_set("maxmemory", 1)
        for rejected_future in (client.submit(len, bytes(9000)), client.submit(bytes, 9000)):
            with pytest.raises(StorageError, match="maxmemory"):
                rejected_future.result()
        assert client.submit(len, references[2]).result() == 30_000


def test_scheduler_reports_an_unusable_store(tmp_path):
    with Redis(tmp_path, "--requirepass", "another") as server:
        for url, expected_text in [
            (get_url_with_password(server), "USER:PASSWORD@HOST"),
            (get_free_address(), "`scaler store` runs"),
        ]:
            assert expected_text in run_failing_command("scheduler", get_free_address(), "--storage", url)
    with pytest.raises(ConfigurationError, match="start it with one of") as error_info:
        SchedulerClusterCombo(1, storage=f"redi://:{PASSWORD}@127.0.0.1:1")
    assert PASSWORD not in str(error_info.value)


def test_worker_and_client_report_an_unusable_store(tmp_path):
    (tmp_path / "redis.py").write_text("raise ModuleNotFoundError(name='redis')")
    with Redis(tmp_path, "--requirepass", PASSWORD) as server:
        url = add_url_options(get_url_with_password(server), retry_seconds=0.1)
        with run_scheduler_command("--storage", url) as address:
            environment_without_redis = {**os.environ, "PYTHONPATH": str(tmp_path)}
            assert "scaler-engine[redis]" in run_failing_command(
                "worker", address, "--workers=1", env=environment_without_redis
            )
            server.kill()
            assert "on every machine" in run_failing_command("worker", address, "--workers=1")
            with pytest.raises(StorageError, match="on every machine") as error_info:
                Client(address)
            assert PASSWORD not in str(error_info.value)


def test_worker_and_client_detect_a_different_directory_at_the_same_url(tmp_path, monkeypatch):
    for name in ("scheduler", "other"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "scheduler")
    with run_scheduler_command("--storage", "file:///proc/self/cwd/objects") as address:
        monkeypatch.chdir(tmp_path / "other")
        assert "not the same store here" in run_failing_command("worker", address, "--workers=1")
        with pytest.raises(ConfigurationError, match="not the same store here"):
            Client(address)


def test_password_is_in_no_command_line_log_or_status(tmp_path):
    address, log_path = get_free_address(), tmp_path / "log"
    with Redis(tmp_path, "--requirepass", PASSWORD) as server, log_path.open("wb") as output:
        (configuration_path := tmp_path / "cluster.toml").write_text(
            f'[scheduler]\naddress = "{address}"\nstorage = "{get_url_with_password(server)}"\n'
            '[[pool]]\nname = "here"\nbackend = "local"\nworkers = 1\nmax_groups = 1\n'
        )
        with (
            run_scaler("up", configuration_path, stdout=output, stderr=output) as supervisor,
            open_store(get_url_with_password(server)) as store,
        ):
            wait_until(lambda: get_status(address))
            with Client(address) as client:
                assert (result := client.submit(bytes, 9000)).result() == bytes(9000)
                assert list_object_keys(store), result
            command_lines = [process.cmdline() for process in psutil.Process(supervisor.pid).children(recursive=True)]
            assert any("scheduler" in command_line for command_line in command_lines)
            assert PASSWORD not in repr(command_lines) + repr(get_status(address))
    assert PASSWORD not in log_path.read_text()


def test_orphan_objects_are_collected_only_for_a_dead_client():
    script = (
        "import scaler, sys; client = scaler.Client(sys.argv[1]); reference = client.send_object(bytes(9000)); input()"
    )
    with run_scheduler_command() as address, open_store(address) as store, Client(address) as live_client:
        reference = live_client.send_object(bytes(9000))
        (live_key,) = store.list()
        with subprocess.Popen([sys.executable, "-c", script, address], stdin=subprocess.PIPE) as program:
            (killed_client_key,) = wait_until(lambda: set(store.list()) - {live_key})
            store.put_many({f"{key}0": b"not reported to the scheduler" for key in (live_key, killed_client_key)})
            program.kill()
        wait_until(lambda: store.list() == [live_key, f"{live_key}0"])
        del reference

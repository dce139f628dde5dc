"""A local cluster starts from any program, is sized for its machine, and leaks nothing however it is stopped."""

import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from scaler import (
    AuthenticationError,
    Client,
    ConfigurationError,
    DisconnectedError,
    ProtocolError,
    SchedulerClusterCombo,
)
from scaler.storage.local.directory import get_directory_path
from scaler.transport.address import Address
from tests.client.helpers import LARGE_BYTES, get_cluster_processes, run_python, run_script, wait_for_exits
from tests.support import get_free_address, wait_until

MINIMAL_SCRIPT = "from scaler import Client\nclient = Client()\nprint(client.submit(lambda n: n + 1, 1).result())\n"


class ClusterResources:
    """The processes, directories and port of the local cluster that `supervisor` runs at `address`."""

    def __init__(self, supervisor, address):
        self.processes = [supervisor, *supervisor.children(recursive=True)]
        self.address = Address.parse(address)
        with Client(address) as client:
            store_directory = Path(get_directory_path(client.session.welcome.store.directory_name))
        self.directories = [store_directory, (store_directory / "disk").resolve()]
        assert all(directory.exists() for directory in self.directories)

    def wait_until_released(self):
        wait_for_exits([process.pid for process in self.processes])
        wait_until(lambda: not any(directory.exists() for directory in self.directories))
        assert self.address not in get_listening_addresses(psutil.net_connections("tcp"))


def get_listening_addresses(connections):
    return {tuple(connection.laddr) for connection in connections if connection.status == psutil.CONN_LISTEN}


def start_subprocess_and_wait(latch):
    latch.record_start(subprocess.Popen(["sleep", "100"], start_new_session=True).pid)
    return latch.wait(1)


@pytest.mark.parametrize("script_source", ["file", "command", "prompt"])
def test_a_script_needs_no_main_guard(tmp_path, script_source):
    (script := tmp_path / "script.py").write_text(MINIMAL_SCRIPT)
    arguments = {"file": [script], "command": ["-c", MINIMAL_SCRIPT], "prompt": ["-"]}[script_source]
    assert run_python(*arguments, input=MINIMAL_SCRIPT) == "2\n"


def test_the_client_works_inside_a_running_event_loop():
    script = """
        import asyncio
        from scaler import Client

        async def run_cell():
            with Client() as client:
                print(await client.submit(abs, -1), client.submit(abs, -2).result())

        asyncio.run(run_cell())
    """
    assert run_script(script) == "1 2\n"


def test_a_module_in_the_scripts_directory_is_importable_and_the_script_runs_once(tmp_path):
    (tmp_path / "pricing.py").write_text("def get_price(): return 42")
    (tmp_path / "main.py").write_text(
        "import pricing, scaler\nprint('started')\nprint(scaler.Client().submit(pricing.get_price).result())"
    )
    assert run_python(tmp_path / "main.py") == "started\n42\n"


def test_one_allowed_cpu_gives_one_worker_with_one_thread():
    script = """
        import os
        from scaler import Client

        def count_threads():
            import numpy
            numpy.ones((300, 300)) @ numpy.ones((300, 300))
            return len(os.listdir("/proc/self/task")), os.environ["OPENBLAS_NUM_THREADS"]

        for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
            del os.environ[name]
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with Client() as client:
            print(*client.submit(count_threads).result(), "1 workers" in repr(client))
    """
    assert run_script(script) == "1 1 True\n"


def test_a_local_cluster_listens_only_on_loopback_and_leaks_nothing_at_shutdown(latch):
    with SchedulerClusterCombo(1) as cluster:
        client = Client(cluster.get_address())
        unfinished, _ = client.submit(start_subprocess_and_wait, latch), client.send_object(bytes(LARGE_BYTES))
        latch.wait_for_starts(2)
        resources = ClusterResources(get_cluster_processes(cluster)["supervisor"], cluster.get_address())
        connections = [each for process in resources.processes for each in process.net_connections("inet")]
        assert get_listening_addresses(connections) == {("127.0.0.1", resources.address.port)}
    resources.wait_until_released()
    cluster.shutdown()
    assert isinstance(unfinished.exception(), DisconnectedError)


@pytest.mark.parametrize("process_name", ["worker", "forksrv", "agent", "store", "schedule"])
def test_tasks_complete_when_any_one_process_is_killed(latch, process_name):
    with SchedulerClusterCombo(1) as cluster, Client(cluster.get_address()) as client:
        table, finished = client.send_object(bytes(LARGE_BYTES)), client.submit(bytes, LARGE_BYTES)
        running = client.submit(start_subprocess_and_wait, latch)
        first_attempt = latch.wait_for_starts(2)
        resources = ClusterResources(get_cluster_processes(cluster)["supervisor"], cluster.get_address())
        get_cluster_processes(cluster)[f"scaler-{process_name}"].kill()
        if process_name in ("worker", "forksrv", "agent"):
            wait_for_exits(first_attempt)
        latch.open()
        assert running.result() == 1
        assert client.map(len, [table, finished]) == [LARGE_BYTES, LARGE_BYTES]
    resources.wait_until_released()
    wait_for_exits(latch.read_starts())


def test_resources_are_released_when_the_supervisor_is_killed(latch):
    with SchedulerClusterCombo(1) as cluster, Client(cluster.get_address()) as client:
        finished, running = client.submit(bytes, LARGE_BYTES), client.submit(start_subprocess_and_wait, latch)
        latch.wait_for_starts(2)
        resources = ClusterResources(get_cluster_processes(cluster)["supervisor"], cluster.get_address())
        resources.processes[0].kill()
        assert isinstance(running.exception(), DisconnectedError)
        resources.wait_until_released()
        assert len(finished.result()) == LARGE_BYTES


@pytest.mark.parametrize("killed_processes", ["owner", "all"])
def test_resources_are_released_when_the_script_is_killed(killed_processes):
    script = (
        "import subprocess, sys, scaler\n"
        "client = scaler.Client()\n"
        "table = client.send_object(bytes(2**20))\n"
        "client.submit(lambda: subprocess.Popen(['sleep', '100']).pid).result()\n"
        "print(client.address, flush=True)\n"
        "sys.stdin.read()"
    )
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as owner:
        address = owner.stdout.readline().decode().strip()
        resources = ClusterResources(*psutil.Process(owner.pid).children(), address)
        cluster_processes = [process for process in resources.processes if process.name() != "sleep"]
        if killed_processes == "all":
            for send_signal in (psutil.Process.suspend, psutil.Process.kill):
                for process in cluster_processes:
                    with suppress(psutil.NoSuchProcess):
                        send_signal(process)
        owner.kill()
    if killed_processes == "all":
        wait_for_exits([process.pid for process in cluster_processes])
        with SchedulerClusterCombo(0):
            resources.wait_until_released()
    resources.wait_until_released()


def test_the_address_may_come_from_the_environment(cluster, monkeypatch):
    monkeypatch.setenv("SCALER_ADDRESS", cluster.get_address())
    with Client() as client:
        assert client.address == cluster.get_address()


@pytest.mark.parametrize("address", ["localhost:2345", "tcp://host", "tcp://127.0.0.1:99999", "http://a:1", "", 2345])
def test_a_malformed_address_raises_an_error_with_the_expected_format(address):
    for constructor in (Client, lambda address: SchedulerClusterCombo(1, address)):
        with pytest.raises(ConfigurationError, match="tcp://HOST:PORT"):
            constructor(address)


def test_a_port_in_use_raises_a_configuration_error(cluster):
    with pytest.raises(ConfigurationError, match=f"{cluster.get_address()}.*in use"):
        SchedulerClusterCombo(1, cluster.get_address())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"n_workers": -1}, "n_workers"),
        ({"n_workers": "2"}, "n_workers"),
        ({"n_workers": 5000}, "n_workers"),
        ({"task_timeout_seconds": -1}, "task_timeout_seconds"),
        ({"storage": "ftp://127.0.0.1"}, "ftp"),
        ({"logging_level": "LOUD"}, "LOUD"),
    ],
)
def test_an_invalid_setting_raises_an_error_that_names_it(settings, message):
    with pytest.raises(ConfigurationError, match=message):
        SchedulerClusterCombo(**settings)


def test_connecting_without_a_scheduler_raises_an_error_with_the_address():
    with pytest.raises(DisconnectedError, match=(address := get_free_address())):
        Client(address)


def test_a_client_waits_for_a_scheduler_that_is_starting(monkeypatch):
    monkeypatch.setattr("scaler.client.transport.CONNECT_TIMEOUT_SECONDS", 60)
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor() as pool:
        connecting = pool.submit(Client, address := f"tcp://127.0.0.1:{listener.getsockname()[1]}")
        listener.accept()[0].close()
        listener.close()
        with SchedulerClusterCombo(1, address), connecting.result() as client:
            assert client.submit(abs, -1).result() == 1


def test_connecting_to_an_http_server_raises_a_protocol_error():
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor() as pool:
        connecting = pool.submit(Client, f"tcp://127.0.0.1:{server.getsockname()[1]}")
        with server.accept()[0] as stream:
            stream.sendall(b"HTTP/1.1 400 Bad Request\r\n\r\n" * 10)
            assert isinstance(connecting.exception(), ProtocolError)


def test_a_wrong_token_raises_an_authentication_error_and_does_not_affect_the_cluster(cluster, client, monkeypatch):
    monkeypatch.setenv("SCALER_TOKEN", os.urandom(16).hex())
    with pytest.raises(AuthenticationError, match="token"):
        Client(cluster.get_address())
    assert client.submit(int).result() == 0

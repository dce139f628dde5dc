"""Object transfers between machines, emulated with namespaces."""

import os
import socket
import subprocess
import sys
from concurrent.futures import wait

import numpy
import pytest

from scaler import Client
from scaler.errors import StorageError
from scaler.storage import open_store
from tests.servers.machines import Network
from tests.servers.stores import Redis
from tests.support import get_status, run_scheduler_command, wait_until

pytestmark = pytest.mark.servers


def test_emulated_machine_is_isolated(tmp_path):
    with Network(tmp_path) as network, run_scheduler_command(address=f"tcp://{network.host}:2345") as address:
        remote = network.add_machine("remote", shared_memory_bytes=2**26, disk_bytes=2**27)
        worker = remote.start_scaler("worker", address, "--workers", 1)
        with Client(address) as client:
            assert client.submit(lambda _: socket.gethostname(), os.urandom(10**7)).result() == "remote"
        assert remote.received_bytes > 10**7 > remote.sent_bytes
        assert [os.statvfs(directory).f_blocks * 4096 for directory in (remote.shared_memory, remote.disk)] == [
            2**26,
            2**27,
        ]
        assert worker.get_command_process() in remote.list_processes()

        remote.limit_bandwidth(10**8)
        with remote.partition(), pytest.raises(TimeoutError):
            socket.create_connection((remote.host, 1), timeout=0.2)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection((remote.host, 1))
        worker.terminate()
        assert worker.wait() == 0


@pytest.fixture
def network(tmp_path):
    with Network(tmp_path) as network:
        network.address = f"tcp://{network.host}:2345"
        yield network


def list_object_files(machine):
    return [*machine.shared_memory.glob("*/oscaler.*"), *machine.disk.glob("*/oscaler.*")]


def is_mapped(array):
    """Return whether the buffer of `array` maps a file in the node cache."""
    with open("/proc/self/maps") as maps:
        regions = [line.split()[0].split("-") for line in maps if "oscaler." in line]
    return any(int(start, 16) <= array.ctypes.data < int(end, 16) for start, end in regions)


@pytest.mark.parametrize("shared_memory_bytes", [2**30, 2**26], ids=["1-GB", "64-MB"])
@pytest.mark.parametrize("is_built_in", [True, False], ids=["built-in", "redis"])
def test_array_is_downloaded_once_and_memory_mapped(network, tmp_path, shared_memory_bytes, is_built_in):
    def increment_and_sum(array):
        was_mapped = is_mapped(array)
        array[0] += 1
        return was_mapped, array.sum()

    array = numpy.random.default_rng(0).integers(0, 2**63, 25_000_000)
    remote = network.add_machine("remote", shared_memory_bytes)
    with Redis(tmp_path, host=network.host) as server:
        storage = [] if is_built_in else ["--storage", server.url]
        with run_scheduler_command(*storage, address=network.address), Client(network.address) as client:
            for _ in range(2):
                remote.start_scaler("worker", network.address, "--workers", 2)
            wait_until(lambda: len(get_status(network.address).groups) == 2)
            reference = client.send_object(array)
            assert client.map(increment_and_sum, [reference] * 8) == [(True, array.sum() + 1)] * 8
            assert 200e6 < remote.received_bytes < 210e6
            del reference
            wait_until(lambda: not list_object_files(remote))


def test_job_three_times_larger_than_the_limits_completes(network):
    """The store and the cache each have 32 MB of shared memory, and the cache may use half of a 64 MB disk."""
    head, remote = network.add_machine("head", 2**26), network.add_machine("remote", 2**26, disk_bytes=2**26)
    address = f"tcp://{head.host}:2345"
    head.start_scaler("scheduler", address)
    wait_until(lambda: get_status(address))
    remote.start_scaler("worker", address, "--workers", 2)
    with Client(address) as client:
        chunks = [client.submit(numpy.full, 2**19, index) for index in range(48)]  # 4 MB each
        wait(chunks)
        assert len(list_object_files(head)) == 48 > 2 * len(list_object_files(remote))
        for _ in range(2):
            assert client.map(numpy.sum, chunks) == [index * 2**19 for index in range(48)]


@pytest.mark.parametrize("full_host", ["head", "remote"])
def test_full_disk_raises_storage_error_and_later_tasks_succeed(network, full_host):
    head, remote = (
        network.add_machine(name, 2**24, 2**24 if name == full_host else None) for name in ("head", "remote")
    )
    address = f"tcp://{head.host}:2345"
    head.start_scaler("scheduler", address)
    wait_until(lambda: get_status(address))
    remote.start_scaler("worker", address, "--workers", 1)
    with Client(address) as client:
        for future in (client.submit(len, bytes(2**25)), client.submit(bytes, 2**25)):
            with pytest.raises(StorageError, match=f"on {full_host}: No space left.*TMPDIR"):
                future.result()
        assert client.submit(bytes.upper, b"a" * 2**20).result() == b"A" * 2**20


def test_next_client_removes_the_cache_of_a_killed_client(network):
    remote = network.add_machine("remote")
    script = "import scaler, sys; c = scaler.Client(sys.argv[1]); reference = c.send_object(bytes(10**6)); input()"
    with run_scheduler_command(address=network.address), open_store(network.address) as store:
        program = remote.start(sys.executable, "-c", script, network.address, stdin=subprocess.PIPE)
        wait_until(store.list)
        program.kill()
        program.wait()
        with Client(network.address):
            assert store.list(), "the client may only be partitioned, and reconnect"
        remote.run_python("import scaler, sys; scaler.Client(sys.argv[1]).disconnect()", network.address)
        assert list(remote.shared_memory.iterdir()) == []


@pytest.mark.timeout(600)
def test_object_larger_than_four_gibibytes_is_transferred_over_tls(network):
    offsets = [*range(0, 2**32, 99_999_989), 2**31, 2**32 + 1]
    array = numpy.zeros(2**32 + 2**20, numpy.uint8)
    array[offsets] = 1
    with (
        run_scheduler_command("--store-memory=1MB", "--compression=off", address=network.address),
        Client(network.address) as client,
    ):
        network.add_machine("remote", 2**26).start_scaler("worker", network.address, "--workers", 1)
        assert numpy.array_equal(client.submit(numpy.flatnonzero, array).result(), sorted(offsets))

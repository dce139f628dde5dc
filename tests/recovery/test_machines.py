"""The loss of any process or machine leaks no resources on any machine."""

import os
import subprocess
import sys
import time
from concurrent.futures import wait
from contextlib import contextmanager, suppress
from itertools import count

import psutil
import pytest

from scaler import DisconnectedError
from scaler.storage.adapters.builtin import TIMEOUT_SECONDS
from tests.recovery.concurrent_tests import create_concurrent_tests
from tests.recovery.deployment import PROJECT_DIRECTORY, Deployment, list_object_files, start_daemon
from tests.servers.machines import Network
from tests.support import has_exited, wait_until

pytestmark = [pytest.mark.servers, pytest.mark.filterwarnings("ignore::scaler.errors.TaskWaitingWarning")]

LARGE_SIZE = 2**22
PORTS = count(2345)  # the address names the store's directory, which these networks share
CLIENT = """if True:
    import sys, time, scaler
    client = scaler.Client(sys.argv[1])
    held = client.send_object(bytes(2**22)), client.submit(bytes, 2**22), client.submit(time.sleep, 600)
    time.sleep(600)
"""


@contextmanager
def start_two_machines(directory):
    """Yield a deployment in `directory` with the scheduler on this machine, and a remote machine."""
    with Network(directory) as network, Deployment(directory, f"tcp://{network.host}:{next(PORTS)}") as deployment:
        deployment.start_scheduler()
        yield deployment, network.add_machine("remote", shared_memory_bytes=4 * LARGE_SIZE)


def poll_slowly_until(condition):
    """Wait for up to 150 seconds for `condition`, which is expensive to evaluate."""
    wait_until(lambda: time.sleep(0.5) or condition(), 150)


def is_clean(machine):
    return not (machine.list_processes() or os.listdir(machine.shared_memory) or os.listdir(machine.disk))


def fill_cache(deployment, machine, *options):
    """Start a group of `deployment` with `options` on `machine`, with a daemon and objects in memory and on disk.

    Return its agent and results.
    """
    agent = machine.start_scaler("worker", deployment.address, "--workers=1", *options, cwd=PROJECT_DIRECTORY)
    client = deployment.connect_client(timeout_seconds=1)
    client.submit(start_daemon).result()
    results = [client.submit(bytes, size) for size in (LARGE_SIZE, 5 * LARGE_SIZE)]
    wait(results)
    assert os.listdir(machine.shared_memory)
    return agent, results


def check_killed_agent(directory):
    with start_two_machines(directory) as (deployment, remote):
        agent, results = fill_cache(deployment, remote)
        agent.kill()
        agent.wait()
        wait_until(lambda: is_clean(remote))
        assert [len(future.result()) for future in results] == [LARGE_SIZE, 5 * LARGE_SIZE]


def check_cleanup_after_whole_group_is_killed(directory):
    with start_two_machines(directory) as (deployment, remote):
        agent, _ = fill_cache(deployment, remote)
        processes = remote.list_processes()
        for signal_one in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with suppress(psutil.NoSuchProcess):
                    signal_one(process)
        agent.kill()
        wait_until(lambda: all(map(has_exited, processes)))
        assert not is_clean(remote)
        remote.run_python("import scaler; scaler.Client().disconnect()")
        wait_until(lambda: is_clean(remote))


def check_permanent_scheduler_loss(directory):
    with start_two_machines(directory) as (deployment, remote):
        agent, _ = fill_cache(deployment, remote, "--reconnect-seconds=5")
        endless = deployment.connect_client(timeout_seconds=1).submit(time.sleep, 600)
        (store,) = deployment.kill(deployment.scheduler)
        with pytest.raises(DisconnectedError):
            endless.result()
        assert agent.wait(60) == 1
        wait_until(lambda: is_clean(remote))
        wait_until(lambda: has_exited(store), 120)
        assert not deployment.store_directory.exists()


def check_killed_client(directory):
    with start_two_machines(directory) as (deployment, remote):
        deployment.start_group()
        program = remote.start(sys.executable, "-c", CLIENT, deployment.address)
        wait_until(lambda: len(list_object_files(deployment.store_directory)) == 2 and deployment.status.tasks.running)
        program.kill()
        wait_until(lambda: not list_object_files(deployment.store_directory), 150)
        wait_until(lambda: not deployment.status.tasks.running)


def check_client_machine_loss(directory):
    with start_two_machines(directory) as (deployment, remote):
        deployment.start_group()
        remote.start(sys.executable, "-c", CLIENT, deployment.address)
        wait_until(lambda: len(list_object_files(deployment.store_directory)) == 2 and deployment.status.tasks.running)

        def is_connected():
            return f"pid={deployment.scheduler.pid}," in subprocess.check_output(
                ["ss", "-Htnp", "dst", remote.host], text=True
            )

        assert is_connected()
        remote.disconnect()
        remote.power_off()
        poll_slowly_until(lambda: not is_connected())  # it is then handled as a killed client


def check_partition_longer_than_store_timeout(directory):
    with start_two_machines(directory) as (deployment, remote):
        recorder = deployment.recorder
        remote.start_scaler("worker", deployment.address, "--workers=1", cwd=PROJECT_DIRECTORY)
        client = deployment.connect_client()
        client.submit(bytes, LARGE_SIZE).result()
        recorder.block("running")
        future = client.submit(lambda: bytes(LARGE_SIZE * recorder("running")))
        recorder.wait_for_start("running")
        with remote.partition():
            recorder.unblock("running")
            time.sleep(TIMEOUT_SECONDS + 2)  # the partition's duration
        assert future.result() == bytes(LARGE_SIZE)


outcomes, test_loss = create_concurrent_tests(
    check_killed_agent,
    check_cleanup_after_whole_group_is_killed,
    check_permanent_scheduler_loss,
    check_killed_client,
    check_client_machine_loss,
    check_partition_longer_than_store_timeout,
)

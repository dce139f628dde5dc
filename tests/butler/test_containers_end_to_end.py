"""Real tasks in containers, with the real scheduler, Butler and worker."""

import os
import time
import warnings
from contextlib import contextmanager

import numpy
import pytest

from scaler import Client
from scaler.errors import TaskWaitingWarning
from tests.butler import test_containers
from tests.butler.support import write_file
from tests.servers.podman import PROJECT_MOUNTS
from tests.support import get_free_address, get_status, run_scaler, run_scheduler_command, wait_until

pytestmark = pytest.mark.servers
provider, testbed = test_containers.provider, test_containers.testbed

TIMEOUT_SECONDS = 60


@contextmanager
def run_cluster_with_pool(testbed, **settings):
    address = get_free_address()
    pool = {"name": "pool", "max_groups": 1, "listing_interval_seconds": 0.2, "scheduler_address": address}
    pool |= testbed.harness.get_pool_settings() | settings
    with run_scaler("up", write_file(testbed.harness.directory / "site.toml", pool, scheduler={"address": address})):
        wait_until(lambda: get_status(address), TIMEOUT_SECONDS)
        with Client(address) as client:
            yield client


def test_tagged_task_starts_group_that_is_released_when_idle(testbed):
    def run_task(array):
        return array + 1, os.readlink("/proc/self/ns/pid")

    array = numpy.arange(2**21)  # larger than the container's /dev/shm
    with run_cluster_with_pool(testbed, tags=["kind:container"], shared_memory="8mb") as client:
        assert not testbed.harness.list_resources()
        future = client.options(tags=["kind:container"]).submit(run_task, array)
        testbed.wait_until(future.done)
        testbed.wait_until_no_resources_remain()
        result, namespace = future.result()
    assert numpy.array_equal(result, array + 1)
    assert namespace != os.readlink("/proc/self/ns/pid")


def test_groups_drain_before_their_time_limit_and_no_task_runs_twice(testbed, tmp_path):
    def run_task(index):
        with open("/shared/runs", "a") as runs:
            runs.write(f"{index}\n")
        time.sleep(0.2)
        return os.environ["GROUP"]

    settings = {
        "time_limit_seconds": 60,
        "drain_seconds": 57,
        "mounts": [*PROJECT_MOUNTS, f"{tmp_path}:/shared"],
        "setup": ["export GROUP=$(cat /proc/sys/kernel/random/uuid)"],
    }
    with run_cluster_with_pool(testbed, **settings) as client:
        assert len(set(client.map(run_task, range(20)))) > 1
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == list(range(20))


@pytest.mark.parametrize("provider", ["podman"], indirect=True)  # the conformance suite reads every back end's log
def test_failed_group_log_reaches_client_warning(testbed):
    with (
        run_cluster_with_pool(testbed, setup=["python3 -c 'import absent'"]) as client,
        warnings.catch_warnings(record=True, action="always", category=TaskWaitingWarning) as caught,
    ):
        future = client.submit(abs, -1)
        testbed.wait_until(lambda: any("No module named 'absent'" in str(warning.message) for warning in caught))
        assert not future.done()


def test_real_worker_joins_by_ticket_and_exits_without_scheduler_and_butler(testbed):
    with run_scheduler_command() as address, Client(address) as client:
        butler = testbed.start_butler(command=None, scheduler_address=address, reconnect_seconds=1)
        butler.start_group()
        assert client.submit(abs, -1).result(TIMEOUT_SECONDS) == 1
        butler.stop()
    (provisioner,) = butler.provisioners
    testbed.wait_until(lambda: {sighting.state for sighting in provisioner.list_groups()} <= {"ended", "failed"})
    testbed.start_butler()  # deletes the exited container
    testbed.wait_until_no_resources_remain()

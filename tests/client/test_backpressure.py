"""A client stays within its quota of the scheduler's memory, without hiding demand or blocking other tasks."""

import os

import pytest

from scaler import Client, SchedulerClusterCombo
from scaler.client.core import backlog, state_machine
from scaler.storage.local.directory import get_directory_path
from tests.client.helpers import clear_code_caches
from tests.support import get_status, run_scaler, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::scaler.TaskWaitingWarning")

TASK_COUNT = 2000


@pytest.fixture
def client(monkeypatch):
    monkeypatch.setattr(backlog, "QUOTA_BYTES", 100_000)
    monkeypatch.setattr(state_machine, "QUOTA_BYTES", 100_000)
    with SchedulerClusterCombo(1) as cluster, Client(cluster.get_address()) as client:
        yield client


def list_stored_objects(client):
    return [
        name for name in os.listdir(get_directory_path(client.session.welcome.store.directory_name)) if name[0] == "o"
    ]


def count_held_back_tasks(state):
    return sum(each.held_count for each in state.backlogs.by_task_options.values())


@pytest.mark.parametrize("argument_bytes", [1000, 5000])
def test_held_back_tasks_count_as_demand_and_block_no_others(client, argument_bytes):
    unschedulable = [client.options(tags="late").submit(len, bytes(argument_bytes)) for _ in range(TASK_COUNT)]
    wait_until(lambda: get_status(client.address).tasks.queued == TASK_COUNT)
    assert client.session.read_state(count_held_back_tasks) > TASK_COUNT / 2
    assert client.map(abs, range(-3000, 0)) == list(range(3000, 0, -1))

    dependent = client.submit(lambda length: length + 1, unschedulable[-1])
    assert unschedulable[-2].cancel()
    with run_scaler("worker", client.address, "--workers=1", "--tags=late"):
        assert dependent.result() == argument_bytes + 1
        assert [future.result() for future in unschedulable[:-2]] == [argument_bytes] * (TASK_COUNT - 2)
    clear_code_caches()
    wait_until(lambda: not list_stored_objects(client))


@pytest.mark.parametrize("method_name", ["clear", "disconnect"])
def test_arguments_that_were_never_sent_are_deleted(client, method_name):
    for _ in range(TASK_COUNT):
        client.options(tags="never").submit(len, bytes(5000))
    assert len(list_stored_objects(client)) == TASK_COUNT
    getattr(client, method_name)()
    wait_until(lambda: not list_stored_objects(client))
    wait_until(lambda: not get_status(client.address).queues)

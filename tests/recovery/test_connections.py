"""Port forwarding, connection resets, and workers with another Python version."""

import sys
from queue import SimpleQueue

import pytest

from scaler import Client, TaskWaitingWarning
from scaler.protocol.values import PYTHON_RUNTIME
from tests.recovery.relay import Relay
from tests.support import wait_until


@pytest.mark.parametrize("peer", ["client", "group"])
def test_lost_connection_loses_and_reruns_nothing(deployment, peer):
    recorder = deployment.recorder
    deployment.start_scheduler()
    relay = deployment.enter_context(Relay(deployment.address))
    deployment.start_group(workers=2, address=relay.address if peer == "group" else None)
    client = deployment.connect_client(relay.address if peer == "client" else None)
    recorder.block("ends-in-the-cut", "outlasts-it")
    first, second = client.submit(recorder, "ends-in-the-cut"), client.submit(recorder, "outlasts-it")
    recorder.wait_for_start("ends-in-the-cut", "outlasts-it")

    relay.disconnect()
    recorder.unblock("ends-in-the-cut")
    outage_future = client.submit(recorder, "submitted-in-the-cut", first)
    wait_until(lambda: relay.refusal_count >= 8)  # two seconds of retries
    relay.restore()

    assert outage_future.result() == 2
    recorder.unblock("outlasts-it")
    assert second.result() == 1
    assert recorder.rerun_counts == {}


def test_callback_may_wait_for_a_result_across_a_reconnection(deployment):
    recorder, results = deployment.recorder, SimpleQueue()
    deployment.start_scheduler()
    relay = deployment.enter_context(Relay(deployment.address))
    deployment.start_group()
    client = deployment.connect_client(relay.address)

    def disconnect_and_wait(future):
        relay.disconnect()
        relay.restore()
        results.put(client.submit(recorder, "after-the-cut", future).result())

    recorder.block("first")
    client.submit(recorder, "first").add_done_callback(disconnect_and_wait)
    recorder.unblock("first")
    assert results.get(timeout=30) == 2


def test_messages_lost_with_a_connection_are_resent(deployment):
    recorder = deployment.recorder
    deployment.start_scheduler()
    relay = deployment.enter_context(Relay(deployment.address))
    deployment.start_group()
    client = deployment.connect_client(relay.address)
    recorder.block("result-is-lost")
    first = client.submit(recorder, "result-is-lost")
    recorder.wait_for_start("result-is-lost")

    relay.stall()
    recorder.unblock("result-is-lost")
    second = client.submit(recorder, "submit-is-lost", first)
    wait_until(lambda: deployment.status.tasks.done == 1)
    relay.disconnect()
    relay.restore()

    assert (first.result(), second.result()) == (1, 2)
    assert recorder.rerun_counts == {}


def test_client_and_group_use_different_forwarded_ports(deployment):
    deployment.start_scheduler()
    group_relay, client_relay = (deployment.enter_context(Relay(deployment.address)) for _ in range(2))
    agent = deployment.start_group(address=group_relay.address)
    client = deployment.connect_client(client_relay.address)

    def run_parent(passed):
        with Client() as own:
            return passed.address, own.address, len(passed.submit(bytes, 2**20).result())

    assert client.submit(run_parent, client).result() == (group_relay.address, group_relay.address, 2**20)
    for process in (agent, *agent.children(recursive=True)):
        assert not [link for link in process.net_connections() if link.status == "LISTEN"]


def test_worker_with_another_python_version_gets_no_task_and_causes_a_warning(deployment):
    """A group derives its runtime from `sys.version_info`, so patching it emulates another Python version."""
    deployment.start_scheduler()
    other = "import sys, scaler.protocol.values as v; v.PYTHON_RUNTIME = 'python:3.99'; del sys.argv[1:4]"
    deployment.start_group(prefix=[sys.executable, "-c", f"{other}; import scaler.cli; scaler.cli.main()"])
    with pytest.warns(TaskWaitingWarning, match=f"{PYTHON_RUNTIME}.*python:3.99") as warned:  # noqa: PT031
        future = deployment.connect_client().submit(abs, -1)
        wait_until(lambda: len(warned))
    assert not future.done()
    deployment.start_group()
    assert future.result() == 1

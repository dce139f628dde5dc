"""Behavior that needs a real timeout: unresponsive peers, and a Butler's idle group."""

import os
import select
from contextlib import suppress

import pytest

from scaler.transport.handshake import GREETING, MAGIC, PREFIX, VERSION, Service
from tests.butler.support import WebhookClient, is_listening, write_file
from tests.recovery.concurrent_tests import create_concurrent_tests
from tests.recovery.deployment import Deployment, resume_process_tree, suspend_process_tree
from tests.recovery.relay import Relay
from tests.support import get_free_port, has_exited, wait_until
from tests.trust.peers import connect, read_until_closed

pytestmark = pytest.mark.filterwarnings("ignore::scaler.errors.TaskWaitingWarning")


def check_suspended_group_is_replaced(directory):
    with Deployment(directory) as deployment:
        recorder = deployment.recorder
        deployment.start_scheduler()
        suspended_agent = deployment.start_group("--tags=sleeper", env=os.environ | {"GROUP": "sleeper"})
        client = deployment.connect_client()
        recorder.block("sleeper")
        future = client.submit(lambda: (recorder(os.environ["GROUP"]), os.environ["GROUP"], bytes(2**20)))
        recorder.wait_for_start("sleeper")
        suspend_process_tree(suspended_agent)
        recorder.unblock("sleeper")
        recorder.block("replacement")
        deployment.start_group(env=os.environ | {"GROUP": "replacement"})
        wait_until(lambda: "replacement" in recorder.runs, 90)

        resume_process_tree(suspended_agent)
        assert client.options(tags=["sleeper"]).submit(abs, -1).result() == 1  # so the group has reported a result
        assert not future.done()
        recorder.unblock("replacement")
        assert future.result()[1] == "replacement"


def check_suspended_scheduler_reruns_nothing(directory):
    with Deployment(directory) as deployment:
        deployment.start_scheduler()
        deployment.start_group()
        relay = deployment.enter_context(Relay(deployment.address, recording=True))
        deployment.recorder.block("running")
        future = deployment.connect_client(relay.address).submit(deployment.recorder, "running")
        deployment.recorder.wait_for_start("running")
        deployment.scheduler.suspend()
        wait_until(lambda: len(relay.sent) > 1, 90)  # the client has timed out and is reconnecting
        deployment.scheduler.resume()
        deployment.recorder.unblock("running")
        assert future.result() == 1
        assert deployment.recorder.rerun_counts == {}


def check_slow_handshakes_time_out(directory):
    with Deployment(directory) as deployment:
        deployment.start_scheduler()
        silent, store_peer = (deployment.enter_context(connect(deployment.address)) for _ in range(2))
        store_peer.sendall(PREFIX.pack(MAGIC, VERSION) + bytes([Service.STORE]))
        sent_byte_count = 0
        with suppress(ConnectionError):
            while not select.select([store_peer], [], [], 1)[0]:
                sent_byte_count += store_peer.send(b"\0")
        assert sent_byte_count < GREETING.size // 2
        assert read_until_closed(store_peer) == read_until_closed(silent) == b""


def check_group_survives_scheduler_and_butler_restarts(directory):
    with Deployment(directory) as deployment:
        recorder, port = deployment.recorder, get_free_port()
        url = f"http://127.0.0.1:{port}"
        pool = {"name": "plain", "backend": "local", "workers": 1, "max_groups": 4, "credential": "ticket"}
        file = write_file(
            deployment.directory / "site.toml", pool, scheduler={"address": deployment.address}, butler={"address": url}
        )

        def start_butler():
            butler = deployment.start_command("butler", file)
            wait_until(lambda: is_listening(port))
            return butler

        butler = start_butler()
        deployment.start_scheduler("--butler", url, "--responsiveness=1")
        client = deployment.connect_client()
        recorder.block("running")
        running = client.submit(recorder, "running")
        after = client.submit(recorder, "after", running)
        recorder.wait_for_start("running")
        (group,) = deployment.status.groups

        deployment.kill(deployment.scheduler)
        deployment.start_scheduler()
        wait_until(lambda: deployment.status.groups and deployment.status.tasks.blocked)
        group_processes = deployment.kill(butler)
        start_butler()
        wait_until(lambda: WebhookClient(url).get_state(group.id) == "running")
        recorder.unblock("running")

        assert after.result() == 2
        assert recorder.rerun_counts == {}
        assert group_processes
        wait_until(lambda: all(map(has_exited, group_processes)), 60)
        assert "/request" not in [call.path for call in deployment.status.butler_calls]


outcomes, test_timeout = create_concurrent_tests(
    check_suspended_group_is_replaced,
    check_suspended_scheduler_reruns_nothing,
    check_slow_handshakes_time_out,
    check_group_survives_scheduler_and_butler_restarts,
)

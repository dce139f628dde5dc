"""The scheduler, worker, store and status commands, as separate processes over TCP."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, closing

import psutil
import pytest

from scaler import Client
from scaler.storage import open_store
from tests.client.helpers import LARGE_BYTES, Latch
from tests.support import get_free_address, get_status, run_scaler, run_scheduler_command, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::scaler.TaskWaitingWarning")


def run_cli(*arguments, **variables):
    command = [sys.executable, "-m", "scaler", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)


@pytest.fixture(scope="module")
def address():
    """Yield the address of a scheduler that uses a standalone store."""
    store_address = get_free_address()
    with run_scaler("store", store_address, stderr=subprocess.PIPE) as process:
        assert b"listen" in process.stderr.readline()
        with run_scheduler_command("--storage", store_address) as address:
            yield address


def test_no_task_or_object_is_lost_when_groups_are_killed_or_drained(address, tmp_path):
    latch = Latch(tmp_path)
    with Client(address) as client, ExitStack() as stack:
        table, finished = client.send_object(bytes(LARGE_BYTES)), client.submit(bytes, LARGE_BYTES)
        blocked = client.submit(lambda _: latch.wait(1), finished)
        first_group = stack.enter_context(run_scaler("worker", address, "--workers", 1))
        latch.wait_for_starts()
        first_group.kill()
        second_group = stack.enter_context(run_scaler("worker", address, "--workers", 1))
        latch.wait_for_starts(2)
        assert len(finished.result()) == LARGE_BYTES
        size = client.submit(len, table)
        second_group.terminate()
        wait_until(lambda: [group.state for group in get_status(address).groups] == ["draining"])
        latch.open()
        assert (blocked.result(), second_group.wait(), size.done()) == (1, 0, False)
        stack.enter_context(run_scaler("worker", address, "--workers", 1))
        assert size.result() == LARGE_BYTES


def test_tags_and_reservations_route_tasks_and_status_explains_queued_tasks(address):
    options = ["--tags", "Site:Zürich, ssd", "--reserved-for", "user:albert", "--worker-ids", "w1"]
    with run_scaler("worker", address, *options), Client(address) as client:
        untagged, misspelled = client.submit(int), client.options(tags="sdd").submit(int)
        albert = client.options(tags=["user:albert", "site:zürich"])
        assert albert.submit(lambda: Client().submit(abs, -1).result()).result() == 1
        assert not untagged.done()
        assert not misspelled.done()
        text = run_cli("status", address).stdout
        assert "no worker has the tag 'sdd' (the nearest known is 'ssd')" in text
        assert "reserved for 'user:albert'" in text
        status_json = json.loads(run_cli("status", address, "--json").stdout)
    assert (status_json["clients"], status_json["tasks"]["queued"], status_json["groups"][-1]["workers"][0]["id"]) == (
        1,
        2,
        "w1",
    )


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("scheduler 127.0.0.1:2345", "tcp://HOST:PORT"),
        ("scheduler {address}", "in use"),
        ("scheduler {unused} --storage ftp://127.0.0.1", "ftp"),
        ("store {address}", "in use"),
        ("store {unused} --memory lots", "'lots' is not a size"),
        ("store {unused} --memory 8", "with a unit"),
        ("scheduler {unused} --storage file:///objects --store-memory 1GB", "cannot be combined with --storage"),
        ("worker {address} --drain-seconds 5", "needs --lifetime"),
        ("worker {address} --lifetime 5 --drain-seconds 50", "less than --lifetime"),
        ("worker {unused} --reconnect-seconds 0", "{unused}"),
        ("worker {address} --workers 0", "--workers"),
        ("worker {address} --workers 2 --worker-ids a", "--worker-ids"),
        ("status {unused}", "{unused}"),
    ],
)
def test_invalid_input_is_reported_without_a_traceback(address, arguments, expected_message):
    addresses = {"address": address, "unused": get_free_address()}
    result = run_cli(*arguments.format(**addresses).split())
    assert result.returncode != 0
    assert expected_message.format(**addresses) in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("token", "expected_message"), [(os.urandom(16).hex(), "token"), ("", "no token")], ids=["wrong", "none"]
)
def test_worker_reports_a_wrong_or_missing_token(address, token, expected_message):
    result = run_cli("worker", address, SCALER_TOKEN=token)
    assert (result.returncode, expected_message in result.stderr, "Traceback" in result.stderr) == (1, True, False)
    assert get_status(address)


def test_a_worker_in_a_slurm_job_drains_before_the_job_ends(address):
    end_time = str(int(time.time()) + 3600)
    result = run_cli("worker", address, "--workers=1", "--drain-seconds=3600", SLURM_JOB_END_TIME=end_time)
    assert (result.returncode, "its time limit is near" in result.stderr) == (0, True)


def test_closed_stdout_pipe_causes_no_traceback(address):
    with run_scaler("status", address, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


def test_sigint_while_waiting_for_a_response_causes_no_traceback():
    with socket.create_server(("127.0.0.1", 0)) as unresponsive_server:
        address = f"tcp://127.0.0.1:{unresponsive_server.getsockname()[1]}"
        with run_scaler("status", address, stderr=subprocess.PIPE) as process, unresponsive_server.accept()[0]:
            process.send_signal(signal.SIGINT)
            assert (process.stderr.read(), process.wait()) == (b"", 130)


def test_scheduler_survives_invalid_data_on_its_port(address):
    with socket.create_connection(("127.0.0.1", int(address.rpartition(":")[2]))) as stream:
        stream.sendall(b"GET / HTTP/1.1\r\n\r\n" * 10)
        assert get_status(address)


def test_the_demo_agrees_with_the_closed_form():
    result = run_cli("demo", "--options", 5, "--tasks-per-option", 20)
    assert (result.returncode, result.stderr) == (0, "")
    assert "100 tasks and 50,000 paths" in result.stdout
    assert "Every price agrees" in result.stdout


def test_scheduler_restarts_a_killed_store_and_logs_the_cause():
    address = get_free_address()
    with run_scaler("scheduler", address, stderr=subprocess.PIPE, text=True) as process:
        assert address in process.stderr.readline()
        (store_process,) = psutil.Process(process.pid).children()
        store_process.kill()
        assert "restarting the store, which was killed by SIGKILL" in process.stderr.readline()
        with closing(open_store(address)) as store:
            assert store.list("absent") == []

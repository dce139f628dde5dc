"""Real clusters, observed through the commands and the dashboard's port."""

import io
import json
import os
import pty
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from scaler import Client, SchedulerClusterCombo
from scaler.errors import ConfigurationError
from scaler.system.processes import wait_until_readable
from tests.monitor.support import send_request
from tests.support import get_free_address, get_status, run_scaler, wait_until


def look_up_rate(currency):
    return {"USD": 1}[currency]


def run_cli(*arguments):
    return subprocess.run([sys.executable, "-m", "scaler", *arguments], capture_output=True, text=True)


@pytest.fixture(scope="module")
def cluster():
    with SchedulerClusterCombo(n_workers=1, dashboard=True) as cluster:
        with Client(cluster.get_address()) as client:
            client.map(look_up_rate, ["USD"] * 500)
            client.submit(look_up_rate, "CHF").exception()
        yield cluster


def test_status_as_json_has_functions_failures_and_memory(cluster):
    wait_until(lambda: get_status(cluster.get_address()).groups[0].memory_bytes)
    report = json.loads(run_cli("status", cluster.get_address(), "--json").stdout)
    (function,), (failure,), (group,) = report["functions"], report["failures"], report["groups"]
    assert (function["name"], function["done"], function["failed"]) == ("look_up_rate", 500, 1)
    assert failure["message"] == "KeyError: 'CHF'"
    assert failure["traceback"].endswith('in look_up_rate\n    return {"USD": 1}[currency]\n')
    assert 0 < group["memory_bytes"] <= group["memory_limit_bytes"]
    assert report["scheduler_memory_bytes"] > 2**20


def test_a_local_clusters_timeline_has_every_task(cluster):
    spans = json.loads(send_request(cluster.dashboard_link, "/update").text)["spans"]
    assert (sum(tasks for *_, tasks, _ in spans), sum(failed for *_, failed in spans)) == (501, 1)


def test_top_prints_one_screen_into_a_pipe(cluster):
    assert re.search(r"look_up_rate +#+ +0 +0 +500 +1", run_cli("top", cluster.get_address()).stdout)


def test_top_refreshes_in_a_terminal_until_it_is_interrupted(cluster):
    master_descriptor, terminal_descriptor = pty.openpty()
    master = io.FileIO(master_descriptor)
    output = bytearray()

    def has_printed_throughput():
        if wait_until_readable([master], 0):
            output.extend(master.read(65536))
        return b"0 tasks/s" in output

    process_options = {"stdout": terminal_descriptor, "stderr": subprocess.PIPE, "env": {**os.environ, "TERM": "xterm"}}
    with run_scaler("top", cluster.get_address(), "--interval=0.2", **process_options) as top:
        wait_until(has_printed_throughput, 60)
        top.send_signal(signal.SIGINT)
        wait_until(lambda: has_printed_throughput() and top.poll() is not None, 60)
        assert (top.returncode, top.stderr.read()) == (0, b"")
    master.close()
    os.close(terminal_descriptor)


def test_top_rejects_an_invalid_interval():
    result = run_cli("top", get_free_address(), "--interval=nan")
    assert (result.returncode, result.stderr.startswith("scaler: --interval must be from")) == (1, True)


def test_scheduler_logs_a_working_dashboard_url(tmp_path):
    log = tmp_path / "log"
    with (
        log.open("w") as stream,
        run_scaler("scheduler", "tcp://127.0.0.1:0", "--dashboard=127.0.0.1:0", stderr=stream),
    ):
        url = wait_until(lambda: re.search(r"the dashboard is at (\S+)\n", log.read_text()), 60)[1]
        assert "scaler_clients 0" in send_request(url, "/metrics").text
    assert os.environ["SCALER_TOKEN"] not in log.read_text()


def test_local_dashboard_url_survives_a_scheduler_restart():
    with SchedulerClusterCombo(n_workers=0, dashboard=True) as cluster:
        before = send_request(cluster.dashboard_link, "/update").getheader("Scaler-Started-At")
        children = psutil.Process(cluster._process.pid).children()
        next(child for child in children if child.name().startswith("scaler-sched")).kill()
        wait_until(lambda: not {child.pid for child in children} <= set(psutil.pids()))
        assert send_request(cluster.dashboard_link, "/update").getheader("Scaler-Started-At") != before


def test_unavailable_dashboard_raises_configuration_error(cluster):
    with (
        socket.create_server(("127.0.0.1", 0)) as occupied_port,
        pytest.raises(ConfigurationError, match="cannot listen on"),
    ):
        Client(dashboard=occupied_port.getsockname()[1])
    with pytest.raises(ConfigurationError, match="start its scheduler with --dashboard"):
        Client(cluster.get_address(), dashboard=True)


DEFAULT_LOGGING_PROGRAM = """
import logging, sys
from scaler import Client
import scaler.cluster.main

def get_root_logger_state():
    return logging.root.level, len(logging.root.handlers)

before = get_root_logger_state()
with Client() as client:
    assert client.dashboard_link is None
    assert client.submit(get_root_logger_state).result() == before
    assert client.submit(int, "x").exception()
assert get_root_logger_state() == before
assert not [name for name in sys.modules if name.startswith(("scaler.monitor", "aiohttp", "prometheus_client"))]
"""


def test_default_client_logs_nothing_imports_no_monitor_and_keeps_the_root_logger():
    result = subprocess.run([sys.executable, "-c", DEFAULT_LOGGING_PROGRAM], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")

"""`scaler up`, with the real Butler and a fake scheduler that only listens."""

import signal
import socket
import subprocess
import sys
from contextlib import closing, suppress

import psutil
import pytest

from tests.butler.support import (
    FAKE_WORKER_CODE,
    FakeScheduler,
    WebhookClient,
    is_listening,
    write_file,
)
from tests.support import get_free_port, wait_until

# The `scaler` command with a fake `scheduler` subcommand. The children of `scaler up` run it too.
SCALER_CODE = """\
import os, signal, sys
from scaler.transport.address import Address

if sys.argv[1] == "scheduler":
    if os.environ.get("SCALER_STORAGE") == "absent://":
        sys.exit("no such store")
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with Address.parse(sys.argv[2]).listen():
        signal.pause()

import scaler.cli.up
scaler.cli.up._SCALER = [sys.executable, __file__]
scaler.cli.main()
"""


class Cluster:
    def __init__(self, directory, fake_scheduler):
        self.directory, self.fake_scheduler, self.port = directory, fake_scheduler, get_free_port()
        self.process = None

    def spawn(self, **scheduler):
        pool = {
            "name": "plain",
            "backend": "local",
            "min_groups": 1,
            "scheduler_address": self.fake_scheduler.address,
            "command": [sys.executable, "-c", FAKE_WORKER_CODE],
        }
        scheduler["address"] = f"tcp://127.0.0.1:{self.port}"
        file = write_file(self.directory / "site.toml", pool, scheduler=scheduler)
        (self.directory / "command.py").write_text(SCALER_CODE)
        with (self.directory / "log").open("w") as log:
            self.process = subprocess.Popen([sys.executable, self.directory / "command.py", "up", file], stderr=log)

    def start(self, **scheduler):
        self.spawn(**scheduler)
        wait_until(lambda: is_listening(self.port) and self.fake_scheduler.workers)

    def find_child(self, subcommand):
        for child in psutil.Process(self.process.pid).children():
            with suppress(psutil.NoSuchProcess):
                if child.cmdline()[2:3] == [subcommand]:
                    return child
        return None

    @property
    def log(self):
        return (self.directory / "log").read_text()

    @property
    def is_stopped(self):
        return not is_listening(self.port) and all(worker.has_exited for worker in self.fake_scheduler.workers)


@pytest.fixture
def cluster(tmp_path):
    with closing(FakeScheduler()) as fake_scheduler:
        cluster = Cluster(tmp_path, fake_scheduler)
        yield cluster
        cluster.process.terminate()
        cluster.process.wait()
    assert "Traceback" not in cluster.log


def test_restarts_dead_children_and_releases_groups_on_sigint(cluster):
    cluster.start(responsiveness=0, compression="off", butlers=["http://127.0.0.1:9"])
    builtin_butler_option, *options = cluster.find_child("scheduler").cmdline()[4:]
    assert options == ["--butler=http://127.0.0.1:9", "--responsiveness=0.0", "--compression=off"]
    butler = WebhookClient(builtin_butler_option.removeprefix("--butler="))
    groups = butler.get_groups()

    killed = [cluster.find_child("scheduler"), cluster.find_child("butler")]
    for child in killed:
        child.kill()
    wait_until(lambda: not any(child.is_running() for child in killed))
    wait_until(lambda: is_listening(cluster.port) and is_listening(int(butler.url.rpartition(":")[2])))
    assert butler.get_groups().keys() == groups.keys()

    cluster.process.send_signal(signal.SIGINT)
    assert cluster.process.wait() == 0
    assert cluster.is_stopped


def test_releases_groups_on_sigint_while_butler_is_down(cluster):
    cluster.start()
    cluster.find_child("butler").kill()
    cluster.process.send_signal(signal.SIGINT)
    assert cluster.process.wait() == 0
    assert cluster.is_stopped


def test_sigkill_stops_children_and_groups(cluster):
    cluster.start()
    assert not cluster.is_stopped
    cluster.process.kill()
    wait_until(lambda: cluster.is_stopped)


def test_exits_when_scheduler_fails_to_start(cluster):
    cluster.spawn(storage="absent://")
    assert cluster.process.wait() == 1
    assert "no such store" in cluster.log
    assert "the scheduler could not start" in cluster.log
    assert cluster.is_stopped


def test_starts_nothing_when_address_is_in_use(cluster):
    with socket.create_server(("127.0.0.1", cluster.port)):
        cluster.spawn()
        assert cluster.process.wait() == 1
    assert "cannot listen on" in cluster.log
    assert not cluster.fake_scheduler.workers

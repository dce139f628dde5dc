"""Scaling from zero workers and back to zero, with real processes."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from scaler import Client, NoWorkerError
from tests.support import get_free_address, get_free_port, get_status, run_scaler, run_scheduler_command, wait_until

MINIMAL_BUTLER = Path(__file__).parents[2] / "examples" / "minimal_butler.py"
POOLS = """
[scheduler]
address = "{address}"

[[pool]]
name = "plain"
backend = "local"
max_groups = 2

[[pool]]
name = "gpu"
backend = "local"
tags = ["gpu:nvidia"]
workers = 2
max_groups = 1
"""

pytestmark = pytest.mark.filterwarnings("ignore::scaler.errors.TaskWaitingWarning")


@contextmanager
def run_minimal_butler(address):
    port = get_free_port()
    with subprocess.Popen([sys.executable, MINIMAL_BUTLER, address, str(port)]) as butler:
        try:
            yield f"http://127.0.0.1:{port}", psutil.Process(butler.pid)
        finally:
            butler.kill()


def test_minimal_butler_scales_from_and_to_zero_and_results_stay_readable():
    address = get_free_address()
    with run_minimal_butler(address) as (url, butler), run_scheduler_command("--butler", url, address=address):
        with Client(address) as client:
            futures = [client.submit(lambda number: bytes([number]) * 10_000, number) for number in range(100)]
            wait_until(lambda: (now := get_status(address)).tasks.done == 100 and not now.groups, 90)
            assert not butler.children()
            assert [future.result() for future in futures] == [bytes([number]) * 10_000 for number in range(100)]
        assert {call.path for call in get_status(address).butler_calls if call.ok} == {"/request", "/release"}


def test_scaler_up_scales_from_and_to_zero(tmp_path):
    address = get_free_address()
    (file := tmp_path / "cluster.toml").write_text(POOLS.format(address=address))
    with run_scaler("up", file):
        wait_until(lambda: get_status(address))
        with Client(address) as client:
            assert client.options(tags=["gpu:nvidia"]).map(abs, [-1, -2, -3]) == [1, 2, 3]
            with pytest.raises(NoWorkerError, match=r"gpu:nvidai.*pool plain"):
                client.options(tags=["gpu:nvidai"]).submit(abs, -1).result(60)
        wait_until(lambda: not get_status(address).groups, 90)
        assert [call.path for call in get_status(address).butler_calls] == ["/request", "/request", "/release"]


def test_scheduler_shutdown_releases_its_groups():
    address = get_free_address()
    with run_minimal_butler(address) as (url, butler):
        options = "--butler", url, "--responsiveness", "1"
        with run_scheduler_command(*options, address=address), Client(address) as client:
            assert client.submit(abs, -1).result(60) == 1
            assert butler.children()
        assert not butler.children()

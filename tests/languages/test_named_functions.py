"""`client.call`, on Python workers and on a program under the agent."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from scaler import Client, NoWorkerError, SchedulerClusterCombo, SerializationError
from scaler.serialization.named import decode
from tests.butler.support import write_file
from tests.languages.cases import *  # noqa: F403
from tests.support import get_free_address, get_status, run_scaler, wait_until

TEST_DIRECTORY = Path(__file__).parent
WORKER_OPTIONS = {
    "python": "--functions=named_functions",
    "program": f"--command={shlex.join([sys.executable, str(TEST_DIRECTORY / 'minimal_program.py')])}",
}


@pytest.fixture(scope="module", params=WORKER_OPTIONS)
def cluster(request):
    with SchedulerClusterCombo(1) as cluster:
        address = cluster.get_address()
        with run_scaler(
            "worker", address, "--workers=2", "--tags=named", WORKER_OPTIONS[request.param], cwd=TEST_DIRECTORY
        ):
            wait_until(lambda: get_status(address).workers == 3)
            yield cluster


@pytest.fixture
def named_client(client):
    return client.options(tags="named")


def test_a_butler_starts_the_workers_that_offer_a_function(tmp_path):
    address = get_free_address()
    pool = {
        "name": "named",
        "backend": "local",
        "runtimes": ["function:add"],
        "worker_arguments": [WORKER_OPTIONS["program"]],
    }
    with run_scaler(
        "up", write_file(tmp_path / "named.toml", pool, scheduler={"address": address}), cwd=TEST_DIRECTORY
    ):
        wait_until(lambda: get_status(address))
        with Client(address) as client:
            assert client.call("add", 1, 2).result() == 3
            with pytest.raises(NoWorkerError, match="function:subtract"):
                client.call("subtract", 1, 2).result()


@pytest.mark.parametrize(
    ("option", "expected_error"),
    [
        ("--functions=no_such_module", "No module named 'no_such_module'"),
        ("--command=no-such-program", "a program that can be run"),
        ("--command=sh -c 'exit 3'", "exited with status 3 before it was ready"),
        (
            r"""--command=sh -c 'printf "\0\0\0\011\223\245Offer\001\220" >&3; sleep 100'""",
            "version 1 of the protocol, and this agent version 2",
        ),
    ],
)
def test_group_that_cannot_offer_functions_exits_with_the_cause(option, expected_error):
    command = [sys.executable, "-m", "scaler", "worker", "tcp://127.0.0.1:1", "--workers=1", option]
    completed = subprocess.run(command, capture_output=True, text=True)
    assert completed.returncode == 1
    assert expected_error in completed.stderr
    assert "Traceback" not in completed.stderr


def test_undecodable_result_raises_with_the_cause():
    with pytest.raises(SerializationError, match="UTF-8"):
        decode(b"\xa4caf\xe9")

"""Compares the answers of each case in `programs/`, between local calls and tasks on a worker without their files.

A case is a function whose name starts with `case_`. One without parameters is itself the task. One with the parameter
`call` runs on the client, and uses `call(function, *arguments)` for each task. Its answer is the `repr` of what it
returns or yields. A program runs in each of `driver.VARIANTS`, unless it lists its own `VARIANTS`.
"""

import ast
import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

from scaler import Client, SchedulerClusterCombo

DIRECTORY = Path(__file__).parent
CASES = [
    pytest.param(path, node.name, id=f"{path.stem}-{node.name.removeprefix('case_')}")
    for path in sorted(DIRECTORY.glob("programs/*.py"))
    for node in ast.parse(path.read_text()).body
    if isinstance(node, ast.FunctionDef) and node.name.startswith("case_")
]
MASK_SCRIPT = 'mount -t tmpfs tmpfs "$1" && mount -t tmpfs tmpfs "$2" && shift 2 && exec "$@"'


@pytest.fixture(scope="module")
def client_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("client")


@pytest.fixture(scope="module")
def address(client_directory, tmp_path_factory):
    """Start a cluster with one worker, in whose mount namespace `DIRECTORY` and `client_directory` are empty."""
    unshare = ["unshare", "--map-root-user", "--mount", "sh", "-c", MASK_SCRIPT, "sh", DIRECTORY, client_directory]
    subprocess.run([*unshare, "true"], check=True)
    with SchedulerClusterCombo(n_workers=0) as cluster:
        command = [*unshare, sys.executable, "-m", "scaler", "worker", cluster.get_address(), "--workers", "1"]
        with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("worker")) as worker:
            try:
                yield cluster.get_address()
            finally:
                worker.terminate()


@cache
def run_program(path, address, client_directory):
    """Return {variant: {"local" or "task": {case name: outcome}}} for the program at `path`."""
    output_directory = client_directory / path.stem
    command = [sys.executable, DIRECTORY / "driver.py", path, address, output_directory]
    process = subprocess.run(command, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return json.loads((output_directory / "outcomes.json").read_text())


def test_worker_cannot_read_client_files(address, client_directory):
    data_file = client_directory / "data.txt"
    data_file.write_text("data")
    with Client(address) as client:
        assert client.map(Path.exists, [data_file, Path(__file__), Path(sys.executable)]) == [False, False, True]


@pytest.mark.parametrize(("path", "case_name"), CASES)
def test_task_matches_local_call(path, case_name, address, client_directory):
    differences = []
    for variant, outcomes in run_program(path, address, client_directory).items():
        expected, actual = outcomes["local"][case_name], outcomes["task"][case_name]
        assert "answer" in expected, f"the local call failed in {variant}:\n{expected['error']}"
        if actual != expected:
            actual_text = actual.get("answer") or actual["error"]
            differences.append(f"[{variant}]\n  local: {expected['answer']}\n  task:  {actual_text}")
    if differences:
        pytest.fail("\n".join([f"{case_name} of {path.name} differs:", *differences]), pytrace=False)

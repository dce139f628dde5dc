"""Real tasks in batch jobs, with the real scheduler, Butler and worker."""

import os
import subprocess
import sys
import time
import warnings
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from scaler import Client, TaskWaitingWarning
from tests.butler.harnesses.lsf import LsfHarness
from tests.butler.harnesses.pbs import PbsHarness
from tests.butler.harnesses.slurm import SlurmHarness
from tests.butler.harnesses.symphony import SymphonyHarness
from tests.butler.harnesses.torque import TorqueHarness
from tests.butler.support import write_file
from tests.support import get_free_address, get_status, run_scaler, wait_until

pytestmark = pytest.mark.servers

JOB_SCRIPTS = Path(__file__).parents[2] / "examples" / "jobs"
TIMEOUT_SECONDS = 60
SLURM = {"name": "batch", "backend": "slurm", "max_groups": 1, "listing_interval_seconds": 0.2}
LOCAL = {"name": "fast", "backend": "local", "max_groups": 1}


class ClusterLauncher:
    """Starts a scheduler on a free port, with or without a Butler, and connects a client to it."""

    def __init__(self, directory, cleanup):
        self.address = get_free_address()
        self._directory, self._cleanup = directory, cleanup

    def start(self, *arguments):
        self._cleanup.enter_context(run_scaler(*arguments))
        wait_until(lambda: get_status(self.address), TIMEOUT_SECONDS)
        return self._cleanup.enter_context(Client(self.address))

    def start_pools(self, *pools):
        scheduler = {"address": self.address, "responsiveness": 1}
        return self.start("up", write_file(self._directory / "site.toml", *pools, scheduler=scheduler))


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with SlurmHarness.run_provider(tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


@pytest.fixture
def harness(request, slurm, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with closing(getattr(request, "param", SlurmHarness)(slurm, tmp_path, monkeypatch)) as harness:
        yield harness


@pytest.fixture
def launcher(harness, tmp_path):
    with ExitStack() as cleanup:
        yield ClusterLauncher(tmp_path, cleanup)


def test_slurm_pool_requires_only_four_keys(launcher, harness):
    client = launcher.start_pools({"name": "batch", "backend": "slurm", "workers": 2, "max_groups": 1})
    job_id = client.submit(os.getenv, "SLURM_JOB_ID").result(TIMEOUT_SECONDS)
    assert set(harness.list_resources()) <= {job_id}
    assert job_id.isdigit()
    wait_until(lambda: not harness.list_resources(), TIMEOUT_SECONDS)


@pytest.mark.parametrize("harness", [PbsHarness, TorqueHarness, LsfHarness, SymphonyHarness], indirect=True)
def test_tagged_task_starts_group_that_is_released_when_idle(launcher, harness):
    pool = {"tags": ["kind:batch"], "environment": {"LOCATION": "job"}, "python": sys.executable}
    client = launcher.start_pools(
        LOCAL, SLURM | harness.get_pool_settings() | pool | {"scheduler_address": launcher.address}
    )
    assert client.options(tags=["kind:batch"]).submit(os.getenv, "LOCATION").result(TIMEOUT_SECONDS) == "job"
    wait_until(lambda: not harness.list_resources(), TIMEOUT_SECONDS)


def test_jobs_drain_before_their_time_limit_and_are_replaced(launcher, tmp_path):
    def run_task(index):
        with (tmp_path / "runs").open("a") as runs:
            runs.write(f"{index}\n")
        time.sleep(0.2)
        return os.environ["SLURM_JOB_ID"]

    client = launcher.start_pools(SLURM | {"time_limit_seconds": 60, "drain_seconds": 57})
    assert len(set(client.map(run_task, range(30)))) > 1
    assert sorted(map(int, (tmp_path / "runs").read_text().split())) == list(range(30))


def test_job_termination_does_not_count_as_task_attempt(launcher, slurm, tmp_path, monkeypatch):
    """At a time limit Slurm sends the same signals as scancel does. Three counted attempts would fail the task."""

    def run_task():
        (tmp_path / os.environ["SLURM_JOB_ID"]).touch()
        while not (tmp_path / "finish").exists():
            time.sleep(0.05)
        return "finished"

    future = launcher.start("scheduler", launcher.address).submit(run_task)
    submit = ["sbatch", "--parsable", f"--wrap=exec {sys.executable} -m scaler worker {launcher.address} --workers=1"]
    for _ in range(3):
        job_id = subprocess.check_output(submit, text=True).strip()
        wait_until((tmp_path / job_id).exists, TIMEOUT_SECONDS)
        slurm.cancel_all()
    (tmp_path / "finish").touch()
    subprocess.check_output(submit)
    assert future.result(TIMEOUT_SECONDS) == "finished"


FAILURE_CASES = [
    pytest.param({"partition": "absent"}, "invalid partition specified: absent", id="rejected"),
    pytest.param(
        {"setup": ["echo 'Lmod: no module' named cuda", "false"]}, "Lmod: no module named cuda", id="setup-fails"
    ),
]


@pytest.mark.parametrize(("changes", "message"), FAILURE_CASES)
def test_job_failure_reason_reaches_client_warning(launcher, changes, message):
    client = launcher.start_pools(SLURM | changes)
    with warnings.catch_warnings(record=True, action="always", category=TaskWaitingWarning) as caught:
        future = client.submit(abs, -1)
        wait_until(lambda: any(message in str(warning.message) for warning in caught), TIMEOUT_SECONDS)
    assert not future.done()


@pytest.mark.parametrize(("changes", "message"), FAILURE_CASES)
def test_job_failure_falls_back_to_next_pool(launcher, changes, message):
    client = launcher.start_pools(SLURM | changes, LOCAL | {"environment": {"LOCATION": "local"}})
    assert client.submit(os.getenv, "LOCATION").result(TIMEOUT_SECONDS) == "local"


def test_pending_job_is_cancelled_when_another_pool_completes_tasks(launcher, harness, tmp_path):
    def run_task(index):
        while not (tmp_path / "finish").exists():
            time.sleep(0.05)
        return index

    client = launcher.start_pools(SLURM | {"partition": "closed"}, LOCAL)
    futures = [client.submit(run_task, index) for index in range(4)]
    wait_until(harness.list_resources, TIMEOUT_SECONDS)
    (tmp_path / "finish").touch()
    assert [future.result(TIMEOUT_SECONDS) for future in futures] == [0, 1, 2, 3]
    wait_until(lambda: not harness.list_resources(), TIMEOUT_SECONDS)


@pytest.mark.parametrize(
    ("harness", "script", "command"),
    [(SlurmHarness, "slurm.sh", ["sbatch"]), (PbsHarness, "pbs.sh", ["qsub", "-V"]), (LsfHarness, "lsf.sh", ["bsub"])],
    indirect=["harness"],
)
def test_example_job_script_runs_without_butler(launcher, harness, monkeypatch, script, command):
    client = launcher.start("scheduler", launcher.address)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("SCALER_ADDRESS", launcher.address)
    subprocess.run(command, input=(JOB_SCRIPTS / script).read_bytes(), check=True)
    assert client.submit(abs, -1).result(TIMEOUT_SECONDS) == 1
    assert len(harness.list_resources()) == 1

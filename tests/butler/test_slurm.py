"""Behaviour on a real Slurm, beyond the conformance suite."""

import os
from contextlib import closing

import pytest

from scaler.butler.backend import BackendError
from tests.butler.harnesses.slurm import SlurmHarness
from tests.butler.test_conformance import Testbed
from tests.servers.slurm import Slurm
from tests.support import wait_until

pytestmark = pytest.mark.servers


@pytest.fixture(scope="module")
def slurm():
    with Slurm() as slurm:
        yield slurm


@pytest.fixture
def testbed(slurm, tmp_path, monkeypatch):
    testbed = Testbed(SlurmHarness(slurm, tmp_path, monkeypatch))
    with closing(testbed.harness), closing(testbed.scheduler):
        yield testbed
        for butler in testbed.butlers:
            butler.stop(release_all=True)


def test_job_resources_match_pool_settings(testbed, slurm):
    butler = testbed.start_butler(
        workers=2,
        cpus=6,
        memory="1.5gb",
        gpus=2,
        gpu_type="a100",
        constraint="fast",
        partition="compute",
        account="physics",
        time_limit_seconds=3601,
        submit_arguments=["--comment=$(text)", "--job-name=mine"],
    )
    group_id, worker = testbed.start_connected_group(butler)
    job = set(slurm.run_command("scontrol", "show", "job", worker.environment["SLURM_JOB_ID"]).split())
    assert job >= {"NumNodes=1", "NumCPUs=6", "MinMemoryNode=1.50G", "TimeLimit=01:01:00", "Features=fast", "Requeue=0"}
    assert job >= {f"JobName={group_id}", "Partition=compute", "Account=physics", "Comment=$(text)"}
    assert worker.environment["CUDA_VISIBLE_DEVICES"] == "0,1"


def test_user_variables_and_unrelated_jobs_are_ignored(testbed, slurm, monkeypatch):
    for name, value in {"SQUEUE_PARTITION": "closed", "SCANCEL_STATE": "PENDING", "SBATCH_WAIT": "1"}.items():
        monkeypatch.setenv(name, value)
    unrelated_job = slurm.run_command(
        "sbatch", "--parsable", "--hold", "--job-name=a|b\nscaler-c", "--wrap=true"
    ).strip()
    butler = testbed.start_butler()
    group_id, _ = testbed.start_connected_group(butler)
    wait_until(lambda: butler.get_state(group_id) == "running")
    butler.stop(release_all=True)
    testbed.wait_until(lambda: slurm.list_unfinished_jobs() == [unrelated_job])


def test_log_path_escapes_slurm_filename_patterns(testbed, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", os.path.join(tmp_path, "100%j of it"))
    butler = testbed.start_butler(setup=["echo 'no such module'", "false"])
    butler.request_groups()
    assert "no such module" in testbed.wait_until(butler.get_failure_reasons)[0]


def test_stop_raises_during_outage_and_succeeds_for_unknown_job(testbed, slurm):
    backend = testbed.make_provisioner().backend
    with slurm.simulate_outage(), pytest.raises(BackendError, match="Unable to contact slurm controller"):
        backend.stop_group("unknown", "999999")
    backend.stop_group("unknown", "999999")


def test_hundred_jobs_are_submitted_and_cancelled(testbed, slurm):
    butler = testbed.start_butler(partition="closed", max_groups=100)
    group_ids = [group["worker_group_id"] for group in butler.request_groups(count=100)["worker_groups"]]
    testbed.wait_until(lambda: len(slurm.list_unfinished_jobs()) == 100)
    butler.release_groups(*group_ids)
    testbed.wait_until_no_resources_remain()

"""SLURM, PBS and LSF behaviour beyond the conformance suite: settings, and command output handling."""

import shlex
import subprocess
from contextlib import closing
from pathlib import Path

import pytest

from scaler.butler.backend import AnswerLostError, BackendError
from scaler.butler.configuration import load_configuration
from scaler.errors import ConfigurationError
from tests.butler.harnesses.lsf import LsfHarness
from tests.butler.harnesses.pbs import PbsHarness
from tests.butler.harnesses.torque import TorqueHarness
from tests.butler.support import build_example_launch, write_file
from tests.support import wait_until

EXAMPLES = Path(__file__).parents[2] / "examples"
REMOTE_SCHEDULER = {"address": "tcp://login.invalid:2345"}
RESOURCES = {"workers": 2, "cpus": 8, "memory": "1.5gb", "gpus": 2, "time_limit_seconds": 90061, "account": "a b"}


@pytest.fixture
def load_provisioner(tmp_path):
    def load_provisioner(scheduler=REMOTE_SCHEDULER, **settings):
        pool = {"name": "batch", "max_groups": 1} | settings
        (provisioner,) = load_configuration(write_file(tmp_path / "site.toml", pool, scheduler=scheduler)).provisioners
        provisioner.scope.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        return provisioner

    return load_provisioner


@pytest.fixture
def install_fake_commands(tmp_path, monkeypatch):
    """Return a function that writes shell scripts to the only directory on PATH."""

    def write_commands(**programs):
        for name, lines in programs.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{lines}\n")
            (tmp_path / name).chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return write_commands


@pytest.fixture(params=[PbsHarness, TorqueHarness, LsfHarness])
def harness(request, tmp_path, monkeypatch):
    with closing(request.param(None, tmp_path, monkeypatch)) as harness:
        yield harness


@pytest.mark.parametrize("backend", ["slurm", "pbs", "lsf", "symphony"])
def test_example_loads_and_renders_offline(backend, install_fake_commands):
    for provisioner in load_configuration(EXAMPLES / f"{backend}.toml").provisioners:
        assert provisioner.pool.backend == backend
        assert f"--workers={provisioner.pool.workers}" in provisioner.backend.render(build_example_launch(provisioner))


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (
            {"backend": "slurm", "partition": "gpu", "qos": "long", "gpu_type": "a100", "cluster": "north"},
            "sbatch --clusters=north --nodes=1 --ntasks=1 --cpus-per-task=8 --mem=1536M --gres=gpu:a100:2 --time=1502 "
            "--partition=gpu '--account=a b' --qos=long extra --no-requeue --parsable --job-name=",
        ),
        (
            {"backend": "pbs", "queue": "gpu", "node_resources": ["model=rome"]},
            "qsub -f -l select=1:ncpus=8:mem=1536mb:ngpus=2:model=rome -l walltime=25:01:01 -q gpu -A 'a b' -m n "
            "extra -r n -j oe -o /dev/null -N ",
        ),
        (
            {"backend": "pbs", "dialect": "torque", "node_resources": ["rome"]},
            "qsub -l nodes=1:ppn=8:gpus=2:rome -l mem=1536mb -l walltime=25:01:01 -A 'a b' -m n "
            "extra -r n -j oe -o /dev/null -N ",
        ),
        (
            {"backend": "lsf", "queue": "gpu"},
            "bsub -n 8 -R 'span[hosts=1] rusage[mem=1536MB/host]' -M 1536MB -gpu num=2/host -W 1502 -q gpu -P 'a b' "
            "extra -rn -o /dev/null -J ",
        ),
    ],
    ids=["slurm", "pro", "torque", "lsf"],
)
def test_settings_map_to_submit_options(load_provisioner, settings, expected):
    provisioner = load_provisioner(**settings, **RESOURCES, submit_arguments=["extra"])
    launch = build_example_launch(provisioner)
    assert shlex.join(provisioner.backend.build_submit_command(launch)).startswith(expected + launch.group_id)


def test_rendered_command_runs_in_shell(load_provisioner, harness):
    provisioner = load_provisioner(
        **harness.get_pool_settings(), **RESOURCES, queue="busy", environment={"TEXT": "$(a)\nEND_OF_JOB\n"}
    )
    launch = build_example_launch(provisioner)
    subprocess.run(["/bin/sh"], input=provisioner.backend.render(launch), text=True, check=True, capture_output=True)
    (job,) = harness.system.jobs.values()
    assert (job.arguments, job.script) == (
        provisioner.backend.build_submit_command(launch)[1:],
        provisioner.backend.build_script(launch),
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"backend": "slurm", "gpu_type": "a100"}, "`gpu_type` needs `gpus`"),
        ({"backend": "slurm", "cluster": "north,south"}, "must name one cluster"),
        ({"backend": "slurm", "submit_arguments": ["--clusters=north"]}, "set `cluster`"),
        ({"backend": "slurm", "partiton": "gpu"}, "did you mean `partition`"),
        ({"backend": "slurm", "max_groups": None}, "must set `max_groups`"),
        ({"backend": "pbs", "dialect": "tork"}, "unknown dialect `tork`"),
        ({"backend": "lsf", "cpus": 0}, "`cpus`: expected `int` >= 1"),
    ],
)
def test_invalid_setting_error_names_key(load_provisioner, settings, message):
    with pytest.raises(ConfigurationError, match=message):
        load_provisioner(**settings)


@pytest.mark.parametrize("backend", ["slurm", "pbs", "lsf"])
def test_loopback_address_is_rejected_for_remote_nodes(load_provisioner, install_fake_commands, backend):
    install_fake_commands(sinfo="echo localhost; echo node002.invalid")
    with pytest.raises(ConfigurationError, match="`advertise`"):
        load_provisioner({"address": "tcp://127.0.0.1:2345"}, backend=backend)


@pytest.mark.parametrize(
    ("lines", "error", "message"),
    [
        ("echo 'error: Invalid account' >&2; exit 1", BackendError, "Invalid account"),
        ("echo 'error: Socket timed out on send/recv operation' >&2; exit 1", AnswerLostError, "Socket timed out"),
        ("kill -9 $$", AnswerLostError, "no job id"),
        ("true", AnswerLostError, "no job id"),
    ],
)
def test_submission_error_is_conclusive_only_if_no_job_can_exist(
    load_provisioner, install_fake_commands, lines, error, message
):
    install_fake_commands(sbatch=lines)
    provisioner = load_provisioner(backend="slurm")
    with pytest.raises(BackendError, match=message) as raised:
        provisioner.backend.start_group(build_example_launch(provisioner))
    assert raised.type is error


def test_job_id_is_parsed_among_site_messages(load_provisioner, install_fake_commands):
    install_fake_commands(sbatch="echo '12 hours are left in your allocation'; echo '4711;north'")
    provisioner = load_provisioner(backend="slurm")
    assert provisioner.backend.start_group(build_example_launch(provisioner)) == "4711"


@pytest.mark.parametrize(
    ("backend", "programs"),
    [
        ("slurm", {}),
        ("pbs", {"qselect": "echo 1.head", "qstat": "echo 'Unknown Job Id 1.head\nEnd of File' >&2; exit 153"}),
        ("lsf", {"bjobs": "exit 255"}),
        ("lsf", {"bjobs": "echo 'LSF is down. Please wait ...'; exit 255"}),
        ("lsf", {"bjobs": "echo 'No job found' >&2; kill -9 $$"}),
    ],
)
def test_possibly_incomplete_listing_raises(load_provisioner, install_fake_commands, backend, programs):
    install_fake_commands(**programs)
    with pytest.raises(BackendError):
        load_provisioner(backend=backend).list_groups()


def test_pbs_listing_tolerates_job_that_finishes_concurrently(load_provisioner, install_fake_commands):
    provisioner = load_provisioner(backend="pbs")
    name = provisioner.scope.make_group_id("example")
    install_fake_commands(
        qselect="echo 1.head 2.head",
        qstat=f"echo 'Job Id: 2.head\n    Job_Name = {name[:20]}\n\t{name[20:]}\n    job_state = S'; "
        "echo 'qstat: 1.head Job has finished, use -x or -H to obtain historical job information' >&2; exit 35",
    )
    assert provisioner.list_groups() == [(name, "2.head", "running", "job 2.head is in state S")]


def test_listing_uses_one_query_per_pool(load_provisioner, harness):
    provisioner = load_provisioner(**harness.get_pool_settings(), queue="busy")
    for seed in "abc":
        provisioner.backend.start_group(provisioner.build_launch(provisioner.scope.make_group_id(seed), 1, [], "token"))
    harness.system.calls.clear()
    assert [sighting.state for sighting in provisioner.list_groups()] == ["starting"] * 3
    assert harness.system.calls in (["qselect", "qstat"], ["bjobs"])
    assert provisioner.backend.listing_interval_seconds >= 10


@pytest.mark.parametrize("harness", [TorqueHarness, LsfHarness], indirect=True)
def test_failed_job_reports_exit_status(load_provisioner, harness):
    provisioner = load_provisioner(**harness.get_pool_settings(), setup=["exit 3"])
    provisioner.backend.start_group(build_example_launch(provisioner))
    wait_until(lambda: not harness.list_resources())
    (sighting,) = provisioner.list_groups()
    assert sighting.state == "failed"
    assert "with status 3" in sighting.reason


def test_stop_raises_during_outage(load_provisioner, harness):
    provisioner = load_provisioner(**harness.get_pool_settings(), queue="busy")
    launch = build_example_launch(provisioner)
    handle = provisioner.backend.start_group(launch)
    with harness.simulate_outage(), pytest.raises(BackendError, match=r"cannot connect|is down"):
        provisioner.backend.stop_group(launch.group_id, handle)

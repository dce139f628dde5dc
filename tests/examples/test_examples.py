"""Runs each example program as its docstring describes."""

import os
import re
import subprocess
import sys
import tomllib
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from tests.butler.harnesses.slurm import SlurmHarness
from tests.butler.support import write_file
from tests.support import get_free_address, get_status, run_scaler, wait_until

EXAMPLES_DIRECTORY = Path(__file__).parents[2] / "examples"


def run_example(filename, address=""):
    """Run the example `filename` with `SCALER_ADDRESS` set to `address`, and return its standard output."""
    environment = os.environ | {"SCALER_ADDRESS": address}
    return subprocess.run(
        [sys.executable, EXAMPLES_DIRECTORY / filename], env=environment, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def parse_numbers(text):
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,]*(?:\.\d+)?", text)]


@contextmanager
def start_example_cluster(filename, directory):
    """Run `scaler up` with the pools of the example `filename`, copied to `directory`. Yield the scheduler address."""
    address = get_free_address()
    pools = tomllib.loads((EXAMPLES_DIRECTORY / filename).read_text())["pool"]
    with run_scaler("up", write_file(directory / filename, *pools, scheduler={"address": address})):
        wait_until(lambda: get_status(address), 60)
        yield address


def test_risk_run_reports_firm_risk_below_the_sum_of_book_risks():
    _, summed_book_risk, firm_risk = parse_numbers(run_example("risk_run.py"))
    assert 0 < firm_risk < summed_book_risk / 2


def test_hyperparameter_search_reaches_target_accuracy():
    assert parse_numbers(run_example("hyperparameter_search.py"))[0] >= 0.97


def test_pipeline_matches_most_signals(tmp_path):
    with start_example_cluster("local.toml", tmp_path) as address:
        match_count, signal_count = parse_numbers(run_example("cpu_and_gpu_pipeline.py", address))
    assert match_count > 0.95 * signal_count


@pytest.mark.servers
def test_sweep_runs_in_slurm_jobs_that_terminate_afterwards(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "slurm").mkdir()
    with (
        SlurmHarness.run_provider(tmp_path / "slurm") as slurm,
        closing(SlurmHarness(slurm, tmp_path, monkeypatch)) as harness,
        start_example_cluster("slurm.toml", tmp_path) as address,
    ):
        output = run_example("elastic_slurm.py", address)
        wait_until(lambda: not harness.list_resources(), 100)
    percentages = [int(percentage) for percentage in re.findall(r"(\d+)% percolate", output)]
    assert percentages[0] < 20 < 80 < percentages[-1]
    assert sum(map(int, re.findall(r"Job \d+ ran (\d+)", output))) == 250

import subprocess
import sys

import pytest

from benchmarks.__main__ import SUITE_MODULES, load_suite
from benchmarks.engines import PROJECT_DIRECTORY, SCALER
from benchmarks.runner import Outcome, Runner
from benchmarks.suites.efficiency import find_min_duration
from benchmarks.targets import NO_SLOWER_THAN_PEERS, CombinedTarget, Medians, RelativeBound
from tests.benchmarks.faulty_suite import SUITE


def test_wrong_result_fails_only_its_workload_on_a_shared_cluster(tmp_path):
    outcomes = Runner(tmp_path, sample_count=1, process_timeout_seconds=60).run_workloads(
        SUITE, SUITE.workloads, SCALER
    )

    assert [outcome.median for outcome in outcomes] == [0, 1, None, 0]
    assert "workload-0.scaler.log" in outcomes[2].failure
    assert "WrongResultError" in (tmp_path / "workload-0.scaler.log").read_text()


@pytest.mark.parametrize(
    ("best_peer", "baseline", "expected"),
    [(10, 10, True), (9, 10, False), (10, 6, False), (None, 10, None), (None, 6, False)],
)
def test_combined_target_requires_both_targets(best_peer, baseline, expected):
    assert (
        CombinedTarget(NO_SLOWER_THAN_PEERS, RelativeBound(1.5, "baseline")).is_met(
            Medians(10, best_peer, {"baseline": baseline})
        )
        is expected
    )


@pytest.mark.parametrize("threshold", [3e-6, 0.004, 0.09])
def test_search_finds_min_duration_within_its_precision(threshold):
    assert threshold <= find_min_duration(lambda seconds: seconds >= threshold) < 1.19 * threshold


def test_search_raises_if_no_duration_is_efficient():
    with pytest.raises(RuntimeError, match="do not reach the required efficiency"):
        find_min_duration(lambda _: False)


def test_merge_concatenates_samples_unless_an_outcome_failed():
    merged = Outcome().merge(Outcome([1, 2])).merge(Outcome([9]))
    failed = merged.merge(Outcome(failure="wrong result")).merge(Outcome([3]))

    assert merged.median == 2
    assert (failed.median, failed.failure) == (None, "wrong result")


@pytest.mark.parametrize("name", SUITE_MODULES)
def test_suite_loads_under_its_name_with_unique_workload_names(name):
    suite = load_suite(name)

    assert suite.name == name
    assert len({workload.name for workload in suite.workloads}) == len(suite.workloads)


def test_runner_and_peers_suite_load_without_importing_scaler():
    script = "import sys, benchmarks.__main__ as cli; cli.load_suite('peers'); print('scaler' in sys.modules)"

    assert subprocess.check_output([sys.executable, "-c", script], cwd=PROJECT_DIRECTORY, text=True) == "False\n"

"""The simulator's cost and wait accounting, on cases with closed-form results."""

import pytest

from benchmarks.scaling import eager, scaler_policy
from benchmarks.scaling.baselines import BASELINES, Dask, Parsl
from benchmarks.scaling.comparison import Comparison, compute_curve, compute_dominance
from benchmarks.scaling.standby import StandbyBound
from benchmarks.scaling.workloads import Batch, Platform, Scenario
from benchmarks.scaling.world import Result

PLATFORM = Platform(startup_seconds=10, group_workers=2)


def test_wait_and_cost_are_counted_from_the_request_to_the_release():
    wait_seconds, cost_seconds = Parsl.simulate(0, [Batch(0, [100] * 4)], PLATFORM, seed=1)
    assert 8 + 50 <= wait_seconds <= 5 + 12 + 50  # a tick, a start-up, and half of the tasks wait for the others
    assert 2 * (8 + 200 + 120) <= cost_seconds <= 2 * (12 + 200 + 120 + 5)


def test_wait_time_starts_when_dependencies_are_ready():
    chain = [Batch(0, [100]), Batch(0, [100], follows_previous=True)]
    assert 8 / 2 <= scaler_policy.simulate(0, chain, PLATFORM, seed=1).wait_seconds <= 12.2 / 2


@pytest.mark.parametrize("baseline", BASELINES)
def test_every_baseline_terminates_and_costs_at_least_the_total_task_duration(baseline):
    batches = [Batch(0, [5] * 30), Batch(20, [5] * 3, ("gpu",))]
    assert baseline.simulate(baseline.default, batches, PLATFORM, seed=1).cost_seconds > 5 * 33


def test_raising_responsiveness_trades_cost_for_wait():
    results = compute_curve(
        scaler_policy.simulate, [0, 0.25, 0.5, 1], Scenario("periodic bursts", Platform(10, 4), 1), [1]
    )
    waits, costs = map(list, zip(*results.values(), strict=True))
    assert waits == sorted(set(waits), reverse=True)
    assert costs == sorted(set(costs))


def test_wait_ratio_is_interpolated_and_gives_no_credit_for_higher_cost():
    comparison = Comparison(None, {0: Result(16, 100), 1: Result(4, 400)}, {}, 0, None, None)
    assert comparison.get_wait_ratio(Result(32, 200)) == pytest.approx(12 / 32)
    assert comparison.get_wait_ratio(Result(32, 99)) == 1
    assert compute_dominance(Result(3, 200), comparison.scaler_curve) == (0.25, 1)


def test_lower_bound_is_capped_at_the_best_measured_wait():
    zero_result = StandbyBound([], PLATFORM)
    comparisons = [Comparison(None, {0: Result(16, 100)}, {}, 0, wait, zero_result) for wait in (8, 20)]
    assert [each.get_lower_bound_ratio(Result(32, 100)) for each in comparisons] == [8 / 32, 16 / 32]


def test_eager_policy_incurs_startup_latency_at_new_peaks_and_after_idle_timeouts():
    batches = [Batch(0, [5]), Batch(100, [5]), Batch(200, [50, 50])]
    assert eager.compute_min_wait_seconds(batches, Platform(10, 1), seed=1) == pytest.approx(2 * 10 / 4, rel=0.2)
    assert eager.compute_min_wait_seconds(batches, Platform(1, 1), seed=1) == pytest.approx(1, rel=0.2)


def test_standby_bound_trades_startup_latency_for_idle_cost():
    bound = StandbyBound([[Batch(0, [1, 1]), Batch(1000, [1, 1], mean_gap_seconds=1000)]], PLATFORM)
    cold, warm = 4 + 2 * (10 + 10), 4 + 2 * (10 + 2 * 1000)  # idle cost continues after the last batch
    assert [bound.get_wait_seconds(cost) for cost in (cold, (cold + warm) / 2, warm)] == pytest.approx(
        [10, 7.5, 5], rel=0.01
    )


def test_standby_bound_charges_surplus_groups_during_small_batches():
    batches = [Batch(index * 1000, [50] * tasks, mean_gap_seconds=1000) for index, tasks in enumerate([4, 1, 1, 4])]
    bound, two_group_cost = StandbyBound([batches], PLATFORM), 500 + 4 * (10 + 4 * 1000)
    assert bound.get_wait_seconds(two_group_cost) == pytest.approx(4 * 10 / 10, rel=0.01)
    assert bound.get_wait_seconds(two_group_cost - 2 * 2000) > bound.get_wait_seconds(two_group_cost) * 1.2


@pytest.mark.parametrize("shape", ["periodic bursts", "steady trickle"])
def test_single_group_workloads_are_close_to_the_standby_bound(shape):
    scenario = Scenario(shape, Platform(60, 16), 0.01)
    bound = StandbyBound([scenario.generate_batches(seed) for seed in (1, 2)], scenario.platform)
    for simulate, setting in ((scaler_policy.simulate, 0), (Dask.simulate, 5), (Parsl.simulate, 0)):
        wait_seconds, cost_seconds = compute_curve(simulate, [setting], scenario, (1, 2))[setting]
        assert 0.9 < wait_seconds / bound.get_wait_seconds(cost_seconds) < 2

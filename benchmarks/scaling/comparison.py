"""Runs every policy on a scenario, and compares their cost-wait curves."""

from collections.abc import Callable, Sequence
from itertools import pairwise
from statistics import fmean
from typing import NamedTuple

from benchmarks.scaling import eager, scaler_policy
from benchmarks.scaling.baselines import BASELINES
from benchmarks.scaling.standby import StandbyBound
from benchmarks.scaling.workloads import Batch, Platform, Scenario
from benchmarks.scaling.world import Result

RESPONSIVENESS = tuple(step / 20 for step in range(21))
MARGIN = 0.05  # a baseline dominates if it is better by more than this on both wait and cost

Curve = dict[float, Result]  # by setting
Simulate = Callable[[float, Sequence[Batch], Platform, int], Result]


class Comparison(NamedTuple):
    scenario: Scenario
    scaler_curve: Curve
    baselines: dict[str, Curve]
    work_seconds: float  # no policy can cost less
    eager_wait_seconds: float
    standby: StandbyBound

    def get_wait_ratio(self, baseline_result: Result) -> float:
        return compute_wait_ratio(baseline_result, self.scaler_curve)

    def get_lower_bound_ratio(self, baseline_result: Result) -> float:
        """Return the lower bound on wait relative to `baseline_result`, capped at the best measured wait."""
        wait_seconds = max(self.eager_wait_seconds, self.standby.get_wait_seconds(baseline_result.cost_seconds))
        return min(wait_seconds / baseline_result.wait_seconds, self.get_wait_ratio(baseline_result), 1)


def compute_wait_ratio(baseline_result: Result, our_curve: Curve) -> float:
    """Return the least wait on the interpolated `our_curve` at the cost of `baseline_result`, divided by its wait."""
    points, cost_seconds = list(our_curve.values()), baseline_result.cost_seconds
    waits = [point.wait_seconds for point in points if point.cost_seconds <= cost_seconds]
    for one, other in pairwise(points):
        if min(one.cost_seconds, other.cost_seconds) < cost_seconds < max(one.cost_seconds, other.cost_seconds):
            fraction = (cost_seconds - one.cost_seconds) / (other.cost_seconds - one.cost_seconds)
            waits.append(one.wait_seconds + fraction * (other.wait_seconds - one.wait_seconds))
    if not waits:  # use our cheapest setting, with no credit for its higher cost
        return max(1, min(points, key=lambda point: point.cost_seconds).wait_seconds / baseline_result.wait_seconds)
    return min(waits) / baseline_result.wait_seconds


def compute_dominance(baseline_result: Result, our_curve: Curve) -> tuple[float, float]:
    """Return the greatest fraction by which `baseline_result` dominates a point of `our_curve`, and that setting."""
    return max(
        (
            1
            - max(baseline_result.cost_seconds / point.cost_seconds, baseline_result.wait_seconds / point.wait_seconds),
            setting,
        )
        for setting, point in our_curve.items()
    )


def compute_curve(simulate: Simulate, settings: Sequence[float], scenario: Scenario, seeds: Sequence[int]) -> Curve:
    loads = {seed: scenario.generate_batches(seed) for seed in seeds}
    runs = {
        setting: [simulate(setting, loads[seed], scenario.platform, seed) for seed in seeds] for setting in settings
    }
    return {setting: Result(*map(fmean, zip(*results, strict=True))) for setting, results in runs.items()}


def compare_policies(scenario: Scenario, seeds: Sequence[int]) -> Comparison:
    loads = {seed: scenario.generate_batches(seed) for seed in seeds}
    return Comparison(
        scenario,
        compute_curve(scaler_policy.simulate, RESPONSIVENESS, scenario, seeds),
        {baseline.name: compute_curve(baseline.simulate, baseline.settings, scenario, seeds) for baseline in BASELINES},
        fmean(sum(sum(batch.durations_seconds) for batch in batches) for batches in loads.values()),
        fmean(eager.compute_min_wait_seconds(batches, scenario.platform, seed) for seed, batches in loads.items()),
        StandbyBound(list(loads.values()), scenario.platform),
    )

"""Simulate Scaler's scaling policy and five baselines, print the comparison and plot the curves."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.scaling import report
from benchmarks.scaling.comparison import compare_policies
from benchmarks.scaling.workloads import SCENARIOS

SEEDS = 1, 2, 3, 4  # the policy was tuned on 100 to 107
MAX_RELATIVE_ERROR = 0.2


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.scaling", description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=SEEDS, help="default: %(default)s")
    parser.add_argument("--chart", type=Path, default=Path("build/scaling.png"), help="default: %(default)s")
    parser.add_argument("--real", action="store_true", help="check the simulator against real local groups instead")
    options = parser.parse_args()
    if options.real:
        return check_against_real_groups()
    comparisons = []
    with ProcessPoolExecutor() as pool:
        for comparison in pool.map(partial(compare_policies, seeds=options.seeds), SCENARIOS):
            comparisons.append(comparison)
            print(f"{len(comparisons)} of {len(SCENARIOS)}: {comparison.scenario}", file=sys.stderr)
    report.print_tables(comparisons)
    report.draw_chart(comparisons, options.chart)
    print(f"The chart is in {options.chart}", file=sys.stderr)
    return 0


def check_against_real_groups() -> int:
    from benchmarks.scaling.real import compare_with_simulator

    real, simulated = compare_with_simulator()
    errors = [simulated_value / real_value - 1 for real_value, simulated_value in zip(real, simulated, strict=True)]
    for name, real_value, simulated_value, error in zip(
        ("mean wait (s)", "worker-seconds"), real, simulated, errors, strict=True
    ):
        print(f"{name}: real {real_value:.3g}, simulated {simulated_value:.3g} ({error:+.0%})")
    return int(max(map(abs, errors)) > MAX_RELATIVE_ERROR)


if __name__ == "__main__":
    sys.exit(main())

"""Benchmark Scaler and its peers, verify every result, and compare the medians with Scaler's targets.

The exit status is 1 if an engine failed or returned a wrong result. A missed target does not affect it.
"""

import argparse
import pkgutil
import sys
import time
from fnmatch import fnmatchcase
from itertools import groupby

from benchmarks import report
from benchmarks.engines import BUILD_DIRECTORY, ENGINES, Engine, ensure_environment, ensure_libraries
from benchmarks.isolation import detect_isolation_prefix
from benchmarks.runner import Outcome, Runner
from benchmarks.workload import Suite, Workload

SUITE_MODULES = {
    "peers": "peers",
    "floor": "floor",
    "width": "width.suite",
    "efficiency": "efficiency",
    "growth": "growth",
    "integrations": "integrations",
    "languages": "languages",
    "placement": "placement",
    "scale": "scale",
    "stores": "stores",
    "objects": "objects",
    "by-store": "by_store",
    "tls": "tls",
    "watching": "watching",
}

EnginesByWorkload = dict[Workload, list[Engine]]
Plan = dict[Suite, EnginesByWorkload]


def main() -> int:
    options = parse_options()
    plan = make_plan(options)
    prepare_engines(plan)

    output_directory = BUILD_DIRECTORY / "benchmarks" / time.strftime("%Y-%m-%d-%H%M%S")
    output_directory.mkdir(parents=True, exist_ok=True)
    runner = Runner(output_directory, options.samples, options.time_limit)
    rows_by_suite = {
        suite.name: report.build_rows(run_suite(runner, suite, engines_by_workload, options.rounds))
        for suite, engines_by_workload in plan.items()
    }

    report.print_tables(rows_by_suite, options.markdown)
    report.save_json(rows_by_suite, output_directory / "results.json")
    print(f"Samples and logs are in {output_directory}", file=sys.stderr)
    outcomes = (outcome for rows in rows_by_suite.values() for row in rows for outcome in row.outcomes.values())
    return int(any(outcome.failure for outcome in outcomes))


def load_suite(name: str) -> Suite:
    """Import the suite called `name`.

    Suites are imported on demand, so that those that use only the public API also run on other versions of Scaler.
    """
    return pkgutil.resolve_name(f"benchmarks.suites.{SUITE_MODULES[name]}:SUITE")


def list_workload_names(suite_name: str) -> list[str]:
    return [workload.name for workload in load_suite(suite_name).workloads]


class OptionParser(argparse.ArgumentParser):
    """An argument parser whose help text lists the workloads of every suite."""

    def format_help(self) -> str:
        self.epilog = " ".join(
            f"Workloads of {name}: {', '.join(list_workload_names(name))}." for name in SUITE_MODULES
        )
        return super().format_help()


def parse_options() -> argparse.Namespace:
    parser = OptionParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suites", nargs="+", choices=SUITE_MODULES, default=list(SUITE_MODULES), help="default: all")
    parser.add_argument("--workloads", nargs="+", default=["*"], metavar="NAME", help="names, or patterns like 'map-*'")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES), help="default: all")
    parser.add_argument("--skip", nargs="+", choices=ENGINES, default=[], help="engines to exclude")
    parser.add_argument("--samples", type=int, default=3, help="samples per workload and round (default: 3)")
    parser.add_argument("--rounds", type=int, default=1, help="repetitions, each on a new cluster (default: 1)")
    parser.add_argument("--time-limit", type=float, default=300, help="timeout per process in seconds (default: 300)")
    parser.add_argument("--markdown", action="store_true", help="print the tables as Markdown")
    options = parser.parse_args()

    if min(options.samples, options.rounds) < 1:
        parser.error("--samples and --rounds must be at least 1")
    workload_names = [name for suite_name in options.suites for name in list_workload_names(suite_name)]
    for pattern in options.workloads:
        if not any(fnmatchcase(name, pattern) for name in workload_names):
            parser.error(f"no workload matches {pattern!r}; choose from {', '.join(workload_names)}")
    return options


def make_plan(options: argparse.Namespace) -> Plan:
    """Return the suites and workloads that `options` selects, with the engines that run each workload."""
    selected_engines = set(options.engines) - set(options.skip)
    plan: Plan = {}
    for suite in map(load_suite, options.suites):
        for workload in suite.workloads:
            names = [name for name in suite.engines if name in selected_engines and name not in workload.unsupported_by]
            if names and any(fnmatchcase(workload.name, pattern) for pattern in options.workloads):
                plan.setdefault(suite, {})[workload] = [ENGINES[name] for name in names]
    if not plan:
        sys.exit("None of the selected engines supports any of the selected workloads.")
    return plan


def prepare_engines(plan: Plan) -> None:
    """Check for namespace support and install every engine in `plan`, so that setup fails before any measurement."""
    runs = [
        (workload, engine)
        for engines_by_workload in plan.values()
        for workload, engines in engines_by_workload.items()
        for engine in engines
    ]
    if any(engine.is_peer for _, engine in runs) and not detect_isolation_prefix():
        sys.exit(
            "Peers run only in a network namespace, because some connect to external hosts. That requires Linux, the "
            "commands `unshare` and `ip`, and root or user namespaces. `--engines scaler` requires none of these."
        )
    for workload, engine in runs:
        ensure_environment(engine)
        ensure_libraries(engine, workload.cluster)


def run_suite(
    runner: Runner, suite: Suite, engines_by_workload: EnginesByWorkload, round_count: int
) -> dict[Workload, dict[Engine, Outcome]]:
    """With `runner`, run each workload of `suite` in `engines_by_workload` on its engines `round_count` times, and
    merge the samples.

    The engines are interleaved per cluster, so that compared samples are taken under similar machine load.
    """
    outcomes: dict[Workload, dict[Engine, Outcome]] = {workload: {} for workload in engines_by_workload}
    for _, cluster_workloads in groupby(engines_by_workload, lambda workload: workload.cluster or workload):
        workloads_by_engine: dict[Engine, list[Workload]] = {}
        for workload in cluster_workloads:
            for engine in engines_by_workload[workload]:
                workloads_by_engine.setdefault(engine, []).append(workload)
        for engine, workloads in [*workloads_by_engine.items()] * round_count:
            for workload, outcome in zip(workloads, runner.run_workloads(suite, workloads, engine), strict=True):
                outcomes[workload][engine] = outcomes[workload].get(engine, Outcome()).merge(outcome)
                median, detail = report.format_outcome(outcome), outcome.failure or workload.unit
                print(f"{workload.name} on {engine.title}: {median} ({detail})", file=sys.stderr)
    return outcomes


if __name__ == "__main__":
    sys.exit(main())

"""Scaler only: trivial named calls in C++ and TypeScript, compared with pickled Python calls.

Requires `make languages`. The `time_*` functions return microseconds per task.
"""

import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from benchmarks import sampling
from benchmarks.adapters import WORKER_COUNT
from benchmarks.adapters.scaler import ScalerAdapter
from benchmarks.suites.task_patterns import time_increments, time_map, time_submit
from benchmarks.targets import RelativeBound
from benchmarks.workload import Suite, Workload
from conformance.programs import FUNCTIONS_DIRECTORY, TYPESCRIPT, WORKER_OPTIONS

TASK_COUNT = 50_000
WARM_UP_TASK_COUNT = 5_000


def increment(number: int) -> int:
    return number + 1


@contextmanager
def start_workers(language: str, adapter: ScalerAdapter) -> Iterator[None]:
    """Add warmed-up workers for `language` to the cluster of `adapter`, for the duration of the block."""
    from tests.support import run_scaler

    client = adapter.client
    with run_scaler(
        "worker", client.address, f"--workers={WORKER_COUNT}", WORKER_OPTIONS[language], cwd=FUNCTIONS_DIRECTORY
    ):
        client.call_many("add", [(number, 1) for number in range(WARM_UP_TASK_COUNT)])
        yield


def time_cpp_call(adapter: ScalerAdapter, task_count: int) -> float:
    """On `adapter`, time `task_count` separate `Client.call` requests to C++ workers."""
    with start_workers("c++", adapter):
        return time_increments(
            lambda: adapter.gather([adapter.client.call("add", number, 1) for number in range(task_count)]), task_count
        )


def time_cpp_call_many(adapter: ScalerAdapter, task_count: int) -> float:
    """On `adapter`, time one `Client.call_many` of `task_count` calls to C++ workers."""
    with start_workers("c++", adapter):
        return time_increments(
            lambda: adapter.client.call_many("add", ((number, 1) for number in range(task_count))), task_count
        )


def time_typescript(method_name: str, adapter: ScalerAdapter, task_count: int) -> float:
    """On `adapter`, time `task_count` calls through the TypeScript client's `method_name`.

    `timing.js` verifies the results.
    """
    command = ["node", TYPESCRIPT / "timing.js", adapter.client.address, method_name, str(task_count)]
    with start_workers("typescript", adapter):
        return float(subprocess.check_output(command))


def make_workload(
    name: str, title: str, measure: Callable[..., float], target: RelativeBound | None = None
) -> Workload:
    return Workload(name, title, "µs per task", measure, TASK_COUNT, target)


SUITE = Suite(
    name="languages",
    module=__name__,
    engines=("scaler",),
    workloads=(
        make_workload("pickled-submit", "submit, Python workers", partial(time_submit, increment)),
        make_workload("cpp-call", "call, C++ workers", time_cpp_call, RelativeBound(1, "pickled-submit")),
        make_workload(
            "typescript-call",
            "call, TypeScript client and workers",
            partial(time_typescript, "call"),
            RelativeBound(2, "pickled-submit"),
        ),
        make_workload("pickled-map", "map, Python workers", partial(time_map, increment)),
        make_workload("cpp-call-many", "call_many, C++ workers", time_cpp_call_many, RelativeBound(1, "pickled-map")),
        make_workload(
            "typescript-map",
            "starmap, TypeScript client and workers",
            partial(time_typescript, "starmap"),
            RelativeBound(2, "pickled-map"),
        ),
    ),
)

if __name__ == "__main__":
    sampling.run_on_new_cluster(SUITE)

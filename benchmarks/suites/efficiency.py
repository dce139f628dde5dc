"""The minimum task duration at which the workers still spend a given percentage of their time in tasks.

Tasks busy-wait for a fixed CPU time. Efficiency is the sum of those times, divided by the wall-clock time multiplied by
the worker count. With no more cores than workers, the CPU usage of the client, the scheduler and any other program
lowers it.
"""

import functools
import math
from collections.abc import Callable

from benchmarks import sampling
from benchmarks.adapters import WORKER_COUNT, Adapter
from benchmarks.measurement import Stopwatch, check_equal
from benchmarks.targets import NO_SLOWER_THAN_PEERS
from benchmarks.workload import SharedCluster, Suite, Workload

INITIAL_TASK_SECONDS, MAX_TASK_SECONDS = 0.004, 0.256
STEP_FACTOR = 4
BISECTION_COUNT = 3  # narrows the bounds from a factor of `STEP_FACTOR` to a factor of 1.19

# A trial must be long enough that its startup and its last task are a small fraction of it.
TRIAL_SECONDS = 0.25
MIN_TASKS_PER_WORKER = 15

# A trial that misses the required efficiency but reaches this fraction of it is repeated once. Noise can only slow a
# trial, and one false negative would move the whole search to longer durations.
RETRY_THRESHOLD = 0.85


def busy_wait(seconds: float) -> float:
    from time import thread_time

    deadline = thread_time() + seconds
    while thread_time() < deadline:
        pass
    return seconds


def find_min_duration(is_efficient: Callable[[float], bool]) -> float:
    """Return the minimum task duration in seconds that satisfies `is_efficient`, by geometric bisection."""
    lower_bound, upper_bound, task_seconds = 0.0, math.inf, INITIAL_TASK_SECONDS
    remaining_bisections = BISECTION_COUNT
    while remaining_bisections >= 0:
        if is_efficient(task_seconds):
            upper_bound = task_seconds
        elif task_seconds >= MAX_TASK_SECONDS:
            raise RuntimeError(f"tasks of {task_seconds} s do not reach the required efficiency; is the machine busy?")
        else:
            lower_bound = task_seconds

        if not lower_bound:
            task_seconds /= STEP_FACTOR
        elif upper_bound == math.inf:
            task_seconds *= STEP_FACTOR
        else:
            task_seconds = math.sqrt(lower_bound * upper_bound)
            remaining_bisections -= 1
    return upper_bound


def measure_min_duration(method_name: str, adapter: Adapter, required_percent: int) -> float:
    """Return the minimum task duration in microseconds that reaches an efficiency of `required_percent`.

    `method_name` is the method of `adapter` that runs the tasks.
    """
    run_tasks = getattr(adapter, method_name)

    def measure_efficiency(task_seconds: float) -> float:
        durations = [task_seconds] * WORKER_COUNT * max(MIN_TASKS_PER_WORKER, round(TRIAL_SECONDS / task_seconds))
        with Stopwatch() as elapsed:
            results = run_tasks(busy_wait, durations)
        check_equal(results, durations)
        return 100 * sum(durations) / (WORKER_COUNT * elapsed.seconds)

    def is_efficient(task_seconds: float) -> bool:
        percent = measure_efficiency(task_seconds)
        if RETRY_THRESHOLD * required_percent <= percent < required_percent:
            percent = measure_efficiency(task_seconds)
        return percent >= required_percent

    run_tasks(busy_wait, [0] * 10 * WORKER_COUNT)  # so that every worker has loaded the function
    return find_min_duration(is_efficient) * 1e6


CLUSTER = SharedCluster(sampling.start_warm_cluster)

SUITE = Suite(
    name="efficiency",
    module=__name__,
    engines=("scaler", "ray", "dask", "parsl", "opengris"),
    workloads=tuple(
        Workload(
            f"efficiency-{name}-{percent}",
            f"{name}: shortest task for {percent}% efficiency",
            "µs",
            functools.partial(measure_min_duration, method_name),
            percent,
            NO_SLOWER_THAN_PEERS,
            unsupported_by=unsupported_by,
            warm_up_size=0,
            cluster=CLUSTER,
        )
        for name, method_name, unsupported_by in (("submit", "submit_and_gather", ()), ("map", "map", ("ray", "parsl")))
        for percent in (50, 90)
    ),
)

if __name__ == "__main__":
    sampling.run_on_shared_cluster(SUITE)

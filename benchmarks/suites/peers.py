"""Common workloads, on Scaler and on every peer."""

import functools
import os
import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks import sampling
from benchmarks.adapters import WORKER_COUNT, Adapter
from benchmarks.measurement import FLOATS_PER_MEGABYTE, MEGABYTE, Stopwatch, check_equal, list_cluster_processes
from benchmarks.suites import task_patterns
from benchmarks.targets import Speedup, UpperBound
from benchmarks.workload import Suite, Workload

ARGUMENT_BYTES = 50_000
ARRAY_READER_COUNT = 16


def increment(number: int) -> int:
    return number + 1


def add(left: int, right: int) -> int:
    return left + right


def get_fingerprint(data: bytes) -> tuple[int, bytes, bytes]:
    return len(data), data[:8], data[-8:]


def make_array(length: int, fill_value: int) -> Any:
    import numpy

    return numpy.full(length, float(fill_value))


def sum_array(array: Any) -> float:
    return float(array.sum())


def compute_fibonacci(recurse: Callable[[list[int]], list[int]], index: int) -> int:
    return index if index < 2 else sum(recurse([index - 1, index - 2]))


def sleep(seconds: float) -> float:
    import time

    time.sleep(seconds)
    return seconds


time_submit = functools.partial(task_patterns.time_submit, increment)
time_map = functools.partial(task_patterns.time_map, increment)
time_chain = functools.partial(task_patterns.time_chain, increment)


def time_round_trip(adapter: Adapter, round_trip_count: int) -> float:
    """On `adapter`, return the median microseconds from submission to result, over `round_trip_count` sequential
    tasks.
    """
    durations = []
    for number in range(round_trip_count):
        with Stopwatch() as elapsed:
            result = adapter.get_result(adapter.submit(increment, number))
        check_equal(result, number + 1)
        durations.append(elapsed.microseconds)
    return statistics.median(durations)


def time_tree(adapter: Adapter, addition_count: int) -> float:
    """On `adapter`, return the microseconds per task for a binary tree of `addition_count` additions."""
    leaves = range(addition_count + 1)
    with Stopwatch() as elapsed:
        nodes = task_patterns.build_binary_tree(leaves, functools.partial(adapter.add_node, add))
        result = adapter.evaluate_node(nodes[-1])
    check_equal(result, sum(leaves))
    return elapsed.microseconds / addition_count


def time_distinct_arguments(adapter: Adapter, task_count: int) -> float:
    """On `adapter`, return the microseconds per task for a `map` over `task_count` random arguments of
    `ARGUMENT_BYTES` each.
    """
    arguments = [os.urandom(ARGUMENT_BYTES) for _ in range(task_count)]
    with Stopwatch() as elapsed:
        results = adapter.map(get_fingerprint, arguments)
    check_equal(results, [get_fingerprint(argument) for argument in arguments])
    return elapsed.microseconds / task_count


def generate_fill_value() -> int:
    """Return a random array element, so that a content-addressed store cannot deduplicate arrays across samples."""
    return int.from_bytes(os.urandom(3))


def time_sent_array(adapter: Adapter, megabytes: int) -> float:
    """On `adapter`, return the milliseconds to upload an array of `megabytes` and sum it in `ARRAY_READER_COUNT`
    tasks.
    """
    array = make_array(megabytes * FLOATS_PER_MEGABYTE, generate_fill_value())
    with Stopwatch() as elapsed:
        reference = adapter.send_object(array)
        results = adapter.submit_and_gather(sum_array, [reference] * ARRAY_READER_COUNT)
    check_equal(results, [sum_array(array)] * ARRAY_READER_COUNT)
    return elapsed.milliseconds


def time_returned_array(adapter: Adapter, megabytes: int) -> float:
    """On `adapter`, return the milliseconds for a task to return an array of `megabytes`, and for the client to sum
    it.
    """
    length, fill_value = megabytes * FLOATS_PER_MEGABYTE, generate_fill_value()
    with Stopwatch() as elapsed:
        array = adapter.get_result(adapter.submit(make_array, length, fill_value))
        # The sum is timed too, because a memory-mapped array incurs its page faults only when it is read.
        result = sum_array(array)
    check_equal(result, length * fill_value)
    return elapsed.milliseconds


@functools.cache
def get_nested_fibonacci(adapter: Adapter) -> Callable[[int], int]:
    """Return the recursive Fibonacci function for `adapter`. It is cached, so only the warm-up uploads it."""
    return adapter.make_recursive(compute_fibonacci)


def time_nested_tasks(adapter: Adapter, index: int) -> float:
    """On `adapter`, return the milliseconds to compute Fibonacci number `index`, with one nested task per recursive
    call.
    """

    def recurse_locally(indexes: list[int]) -> list[int]:
        return [compute_fibonacci(recurse_locally, nested_index) for nested_index in indexes]

    with Stopwatch() as elapsed:
        result = get_nested_fibonacci(adapter)(index)
    check_equal(result, compute_fibonacci(recurse_locally, index))
    return elapsed.milliseconds


def time_startup(adapter: Adapter, number: int) -> float:
    """On `adapter`, return the milliseconds from importing the engine until the result of its first task,
    `increment(number)`.
    """
    check_equal(adapter.get_result(adapter.submit(increment, number)), number + 1)
    return (time.perf_counter() - adapter.import_start_time) * 1e3


def measure_idle_memory(adapter: Adapter, idle_seconds: int) -> float:
    """On `adapter`, return the total PSS of the client and the cluster in megabytes, after `idle_seconds` without
    tasks.
    """
    sampling.wait_for_workers(adapter)
    time.sleep(idle_seconds)
    return sum(process.memory_full_info().pss for process in list_cluster_processes()) / MEGABYTE


def time_uneven_tasks(adapter: Adapter, short_task_count: int) -> float:
    """On `adapter`, return the time for two 1 s tasks among `short_task_count` 1 ms tasks, divided by the ideal
    makespan.
    """
    # The two long tasks are adjacent, so naive batching or prefetching would assign both to one worker.
    short_durations = [0.001] * (short_task_count // 2)
    durations = [*short_durations, 1.0, 1.0, *short_durations]
    with Stopwatch() as elapsed:
        results = adapter.map(sleep, durations)
    check_equal(results, durations)
    return elapsed.seconds / (sum(durations) / WORKER_COUNT)


SUITE = Suite(
    name="peers",
    module=__name__,
    engines=("scaler", "ray", "dask", "parsl", "opengris"),
    workloads=(
        Workload("submit", "submit 5,000 tasks, then collect", "µs per task", time_submit, 5_000, Speedup(20)),
        Workload("map", "map over 5,000", "µs per task", time_map, 5_000, Speedup(50)),
        Workload("round-trip", "one task, round trip", "µs", time_round_trip, 200, Speedup(3)),
        Workload("tree", "tree of 2,047 additions", "µs per task", time_tree, 2_047, Speedup(10)),
        Workload("chain", "chain of 300", "µs per task", time_chain, 300, Speedup(4)),
        Workload(
            "arguments",
            "map over 1,000 arguments of 50 kB",
            "µs per task",
            time_distinct_arguments,
            1_000,
            Speedup(3),
        ),
        Workload(
            "send-array",
            "send 200 MB, 16 tasks sum it",
            "ms",
            time_sent_array,
            200,
            Speedup(2),
            unsupported_by=("parsl",),
        ),
        Workload("return-array", "a task returns 200 MB", "ms", time_returned_array, 200, Speedup(2)),
        Workload(
            "nested", "nested Fibonacci(7), 41 tasks", "ms", time_nested_tasks, 7, Speedup(3), unsupported_by=("parsl",)
        ),
        Workload("start", "import, start, first result", "ms", time_startup, 1, Speedup(2), is_cold_start=True),
        Workload(
            "idle-memory", "idle cluster and client", "MB, PSS", measure_idle_memory, 1, Speedup(2), is_cold_start=True
        ),
        Workload("uneven", "two 1 s tasks among 300 of 1 ms", "time / ideal", time_uneven_tasks, 300, UpperBound(1.10)),
    ),
)

if __name__ == "__main__":
    sampling.run_on_new_cluster(SUITE)

"""Scaler only: the cost per task should not depend on the task count, and an idle cluster should use no CPU."""

from collections.abc import Callable
from functools import partial
from typing import Any

from benchmarks import sampling
from benchmarks.adapters import Adapter
from benchmarks.measurement import Stopwatch, check_equal, list_cluster_processes, measure_cpu_percent
from benchmarks.suites.task_patterns import time_chain, time_map, time_submit
from benchmarks.targets import MAX_GROWTH_FACTOR, RelativeBound, UpperBound
from benchmarks.workload import Suite, Workload

TASK_COUNTS = (1_000, 10_000, 100_000, 1_000_000)
GRAPH_SIZES = (1_000, 10_000, 100_000)


def increment(number: int) -> int:
    return number + 1


def sum_numbers(*numbers: int) -> int:
    return sum(numbers)


def time_graph(adapter: Adapter, graph: dict[str, Any], key: str, expected: int) -> float:
    """On `adapter`, return the microseconds to compute `key` of `graph`, whose result must equal `expected`."""
    with Stopwatch() as elapsed:
        results = adapter.compute_graph(graph, [key])
    check_equal(results, {key: expected})
    return elapsed.microseconds


def time_deep_graph(adapter: Adapter, depth: int) -> float:
    """On `adapter`, return the microseconds per task for a chain of `depth` tasks, submitted as a dictionary."""
    chain = {f"node-{index + 1}": (increment, f"node-{index}") for index in range(depth)}
    return time_graph(adapter, {"node-0": 0, **chain}, f"node-{depth}", depth) / depth


def time_wide_graph(adapter: Adapter, width: int) -> float:
    """On `adapter`, return the microseconds per task for a fan-out to `width` tasks and a fan-in, submitted as a
    dictionary.
    """
    layer = {f"branch-{index}": (increment, "root") for index in range(width)}
    graph = {"zero": 0, "root": (increment, "zero"), **layer, "total": (sum_numbers, *layer)}
    return time_graph(adapter, graph, "total", 2 * width) / width


def time_wide_futures(adapter: Adapter, width: int) -> float:
    """On `adapter`, return the microseconds per task for a fan-out to `width` tasks and a fan-in, submitted as
    futures.
    """
    with Stopwatch() as elapsed:
        root = adapter.add_node(increment, 0)
        layer = [adapter.add_node(increment, root) for _ in range(width)]
        result = adapter.evaluate_node(adapter.add_node(sum_numbers, *layer))
    check_equal(result, 2 * width)
    return elapsed.microseconds / width


def measure_idle_cpu(adapter: Adapter, idle_seconds: int) -> float:
    """On `adapter`, return the CPU usage of the client and the cluster over `idle_seconds`, as a percentage of one
    core.
    """
    return measure_cpu_percent(list_cluster_processes(), idle_seconds)


def make_size_series(
    name: str, title: str, measure: Callable[[Adapter, int], float], sizes: tuple[int, ...]
) -> list[Workload]:
    """Return a workload of `measure` for each of `sizes`, labelled with `name` and `title`.

    The larger ones have a target relative to the smallest.
    """
    growth_target = RelativeBound(MAX_GROWTH_FACTOR, f"{name}-{sizes[0]}")
    return [
        Workload(
            f"{name}-{size}",
            title.format(size),
            "µs per task",
            measure,
            size,
            growth_target if size > sizes[0] else None,
        )
        for size in sizes
    ]


SUITE = Suite(
    name="growth",
    module=__name__,
    engines=("scaler",),
    workloads=(
        *make_size_series("map", "map over {:,}", partial(time_map, increment), TASK_COUNTS),
        *make_size_series("submit", "submit {:,}, then collect", partial(time_submit, increment), TASK_COUNTS),
        *make_size_series("deep-graph", "graph of depth {:,}", time_deep_graph, GRAPH_SIZES),
        *make_size_series("deep-futures", "futures of depth {:,}", partial(time_chain, increment), GRAPH_SIZES),
        *make_size_series("wide-graph", "graph of width {:,}", time_wide_graph, GRAPH_SIZES),
        *make_size_series("wide-futures", "futures of width {:,}", time_wide_futures, GRAPH_SIZES),
        Workload("idle-cpu", "idle cluster and client", "% of a core", measure_idle_cpu, 3, UpperBound(1)),
    ),
)

if __name__ == "__main__":
    sampling.run_on_new_cluster(SUITE)

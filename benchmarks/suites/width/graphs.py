"""Workloads for random graphs, and for dense graphs with many more edges than tasks."""

import math
import random
import uuid
from collections.abc import Callable
from typing import Any

from benchmarks.adapters import Adapter, Function
from benchmarks.measurement import Stopwatch, check_equal

MAX_RANDOM_DEPENDENCIES = 4

AdjacencyList = list[list[int]]
"""For each task, the indexes of its dependencies. The last task depends transitively on all the others."""


def make_random_graph(task_count: int) -> AdjacencyList:
    """Return a graph of `task_count` tasks, each with up to `MAX_RANDOM_DEPENDENCIES` random dependencies."""
    rng = random.Random(0)
    adjacency = [
        rng.sample(range(index), min(index, rng.randint(0, MAX_RANDOM_DEPENDENCIES))) for index in range(task_count - 1)
    ]
    sinks = set(range(len(adjacency))).difference(*adjacency)
    return [*adjacency, sorted(sinks)]


def make_all_to_all_graph(edge_count: int) -> AdjacencyList:
    """Return two fully connected layers with about `edge_count` edges, and a final task that reads the second."""
    width = math.isqrt(edge_count)
    return [*[[]] * width, *[list(range(width))] * width, list(range(width, 2 * width))]


def _build_nodes(adjacency: AdjacencyList, add_node: Callable[..., Any]) -> Any:
    """Call `add_node(index, *dependencies)` for each task of `adjacency`, and return the last node.

    The `index` argument makes every call distinct.
    """
    nodes: list[Any] = []
    for index, dependencies in enumerate(adjacency):
        nodes.append(add_node(index, *(nodes[dependency] for dependency in dependencies)))
    return nodes[-1]


def time_futures(
    make_graph: Callable[[int], AdjacencyList], compute_checksum: Function, adapter: Adapter, size: int
) -> float:
    """Return the microseconds per unit of `size` to run `make_graph(size)`, submitted as futures.

    It runs on `adapter`, and each task calls `compute_checksum`.
    """
    adjacency = make_graph(size)
    with Stopwatch() as elapsed:
        result = adapter.evaluate_node(
            _build_nodes(adjacency, lambda *arguments: adapter.add_node(compute_checksum, *arguments))
        )
    check_equal(result, _build_nodes(adjacency, compute_checksum))
    return elapsed.microseconds / size


def time_dictionary(
    make_graph: Callable[[int], AdjacencyList], compute_checksum: Function, adapter: Adapter, size: int
) -> float:
    """Return the microseconds per unit of `size` to run `make_graph(size)`, submitted as a dictionary.

    It runs on `adapter`, and each task calls `compute_checksum`.
    """
    adjacency, graph = make_graph(size), {}
    run_id = uuid.uuid4().hex  # Dask would reuse the cached result of a repeated key

    def add_node(index: int, *dependencies: str) -> str:
        data_key, task_key = f"index-{run_id}-{index}", f"task-{run_id}-{index}"
        graph[data_key] = index
        graph[task_key] = (compute_checksum, data_key, *dependencies)
        return task_key

    sink_key = _build_nodes(adjacency, add_node)
    with Stopwatch() as elapsed:
        results = adapter.compute_graph(graph, [sink_key])
    check_equal(results, {sink_key: _build_nodes(adjacency, compute_checksum)})
    return elapsed.microseconds / size

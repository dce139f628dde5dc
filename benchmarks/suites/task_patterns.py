"""Task submission patterns that several suites share. The `time_*` functions return microseconds per task.

Task functions are parameters, because only a function of the suite's own script is pickled by value.
"""

from collections.abc import Callable, Iterable
from typing import Any

from benchmarks.adapters import Adapter, Function
from benchmarks.measurement import Stopwatch, check_equal


def time_increments(run_tasks: Callable[[], list[int]], task_count: int) -> float:
    """Time `run_tasks()`, which must return `number + 1` for each number in `range(task_count)`."""
    with Stopwatch() as elapsed:
        results = run_tasks()
    check_equal(results, list(range(1, task_count + 1)))
    return elapsed.microseconds / task_count


def time_submit(increment: Function, adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time `task_count` separate submissions of `increment`, and the collection of their results."""
    return time_increments(lambda: adapter.submit_and_gather(increment, range(task_count)), task_count)


def time_map(increment: Function, adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time one `map` of `increment` over `task_count` numbers."""
    numbers = list(range(task_count))
    return time_increments(lambda: adapter.map(increment, numbers), task_count)


def time_chain(increment: Function, adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time `task_count` calls of `increment`, each of which depends on the previous one."""
    node: Any = 0
    with Stopwatch() as elapsed:
        for _ in range(task_count):
            node = adapter.add_node(increment, node)
        result = adapter.evaluate_node(node)
    check_equal(result, task_count)
    return elapsed.microseconds / task_count


def build_binary_tree(leaves: Iterable[Any], combine: Callable[[Any, Any], Any]) -> list[Any]:
    """Reduce `leaves` pairwise with `combine`, level by level. Return all nodes, with the root last."""
    nodes = list(leaves)
    for index in range(len(nodes) - 1):
        nodes.append(combine(nodes[2 * index], nodes[2 * index + 1]))
    return nodes

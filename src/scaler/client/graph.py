"""Submits task graphs. In a dictionary graph, a call is a tuple of a function and keys, and any other node is data."""

import sys
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from graphlib import CycleError
from itertools import chain
from typing import Any, Self

from scaler.client.future import ScalerFuture
from scaler.client.object_reference import ObjectReference
from scaler.client.submitter import PreparedFunction, Submitter
from scaler.protocol.values import Id
from scaler.serialization.task_encoder import Arguments
lazy from scaler.client.progress import Progress

type Dependencies = dict[Hashable, Collection[Hashable]]

MAX_REPORTED_CYCLE_LENGTH = 20
MAX_SCALAR_BYTES = 128


class GraphSubmission:
    """Submits one graph's tasks through `submitter`, and cancels them if its `with` block raises an exception."""

    def __init__(self, submitter: Submitter, *, show_progress: bool) -> None:
        self.submitter = submitter
        self._task_ids: list[Id] = []
        # Each entry references its function and submitter, so that their ids cannot be reused.
        self._prepared: dict[tuple[int, int], tuple[PreparedFunction, object, object]] = {}
        self._show_progress = show_progress
        self._progress: Progress | None = None
        self._exit_stack = ExitStack()

    def start_progress(self, task_count: int) -> None:
        """Show a bar for `task_count` tasks, if `show_progress` was given."""
        if self._show_progress and not self._progress:
            self._progress = self._exit_stack.enter_context(Progress(self.submitter.session, "graph", task_count))

    def submit_call(
        self, function: Callable[..., Any], arguments: Arguments, name: str = "", submitter: Submitter | None = None
    ) -> ScalerFuture[Any]:
        """Submit `function` with `arguments`, serializing each function once. `name` and `submitter` are overrides."""
        submitter = submitter or self.submitter
        cache_key = id(function), id(submitter)
        if (entry := self._prepared.get(cache_key)) is None:
            entry = self._prepared[cache_key] = submitter.prepare_function(function), function, submitter
        future = entry[0](arguments, name)
        self._task_ids.append(future.id)
        if self._progress:
            self._progress.add_tasks((future.id,))
        return future

    def release_functions(self) -> None:
        """Drop the serialized functions, so that each is freed when its last task ends."""
        self._prepared.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: Any) -> None:
        try:
            self._exit_stack.__exit__(*exception_info)
        finally:
            if exception_info[0]:
                self.submitter.session.cancel_tasks(self._task_ids)


class NodeValues[T](dict[Hashable, T]):
    """The values of a graph's nodes. An entry that is not in `output_keys` is removed after its last reader.

    An unfinished task references its own inputs, so removing a future frees its result when the last such task ends.
    """

    def __init__(self, dependencies: Dependencies, output_keys: Iterable[Hashable]) -> None:
        self._dependencies = dependencies
        self._reader_counts = Counter(chain(output_keys, chain.from_iterable(dependencies.values())))

    def release_inputs(self, key: Hashable) -> None:
        """Record that the node `key` has read its dependencies."""
        reader_counts = self._reader_counts
        for dependency in self._dependencies[key]:
            reader_counts[dependency] -= 1
            if not reader_counts[dependency]:
                del self[dependency]


def run_graph(
    submission: GraphSubmission, graph: Mapping[Any, Any], keys: Sequence[Hashable], *, block: bool
) -> dict[Hashable, Any]:
    """Compute `keys` of `graph` through `submission`. Return their results, or their futures if `block` is false."""
    if isinstance(keys, str):
        raise TypeError(f"keys must be a list, such as [{keys!r}]")
    if len(set(keys)) < len(keys):
        raise KeyError(f"a key is requested twice in {keys!r}")
    futures = _submit_nodes(submission, graph, keys)
    submission.release_functions()
    if block:
        return {key: futures[key].result() for key in keys}
    for key in keys:
        if pin := futures[key].pin:  # the future of a data node must also outlive the client
            pin.is_result = True
    return {key: futures[key] for key in keys}


def sort_topologically(
    graph: Mapping[Any, Any], keys: Iterable[Hashable], get_dependencies: Callable[[Hashable], Collection[Hashable]]
) -> Dependencies:
    """Map `keys` and their ancestors in `graph` to their dependencies. Call `get_dependencies` once for each.

    The order is a depth-first post-order, in which a reader follows its inputs closely, so that they are freed early.
    """
    ordered: Dependencies = {}
    path: Dependencies = {}
    iterators = [iter(keys)]
    while iterators:
        for key in iterators[-1]:
            try:
                if key in ordered:
                    continue
                is_known = key in graph
            except TypeError:  # it is unhashable
                is_known = False
            if not is_known:
                reader = f"{next(reversed(path))!r} needs" if path else "keys asks for"
                raise KeyError(f"{reader} {key!r}, which is not a key of the graph")
            if key in path:
                cycle = [*list(path)[list(path).index(key) :], key]
                description = " -> ".join(map(repr, cycle[:MAX_REPORTED_CYCLE_LENGTH]))
                raise CycleError(f"the graph has a cycle: {description}", cycle)
            if dependencies := get_dependencies(key):
                path[key] = dependencies
                iterators.append(iter(dependencies))
                break
            ordered[key] = dependencies
        else:
            iterators.pop()
            if path:
                key, dependencies = path.popitem()
                ordered[key] = dependencies
    return ordered


def _submit_nodes(
    submission: GraphSubmission, graph: Mapping[Any, Any], keys: Sequence[Hashable]
) -> dict[Hashable, ScalerFuture[Any]]:
    """Submit the nodes of `graph` that `keys` need to `submission`, and return a future for each of `keys`."""
    # A lazy mapping returns a new node for each lookup, so each is read once.
    functions: dict[Hashable, Callable[..., Any]] = {}
    data: dict[Hashable, Any] = {}

    def read_dependencies(key: Hashable) -> Collection[Hashable]:
        node = graph[key]
        if type(node) is tuple and node and callable(node[0]):
            functions[key] = node[0]
            return node[1:]
        data[key] = node
        return ()

    dependencies = sort_topologically(graph, keys, read_dependencies)
    submission.start_progress(len(functions))
    output_keys = set(keys)
    values: NodeValues[Any] = NodeValues(dependencies, keys)
    for key, input_keys in dependencies.items():
        if key in functions:
            values[key] = submission.submit_call(functions.pop(key), tuple([values[each] for each in input_keys]))
            values.release_inputs(key)
        else:
            node = data.pop(key)
            is_handle = type(node) is ScalerFuture or type(node) is ObjectReference
            is_passed_directly = is_handle or (_is_small_scalar(node) and key not in output_keys)
            values[key] = node if is_passed_directly else submission.submitter.store_object(node)
    values.update({key: value.handle for key, value in values.items() if type(value) is ObjectReference})
    return values


def _is_small_scalar(node: object) -> bool:
    """Return whether copying `node` into the arguments of each reader is cheaper than storing it as an object."""
    return type(node) in (int, float, str, bytes, bool) and sys.getsizeof(node) <= MAX_SCALAR_BYTES

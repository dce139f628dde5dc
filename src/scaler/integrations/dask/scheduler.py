"""Runs Dask graphs. Each Dask task is one Scaler task, so values pass between workers and not through the client."""

import uuid
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import dataclass
from typing import Any

import dask
from dask.core import flatten
from dask.utils import key_split

from scaler.client.future import ScalerFuture
from scaler.client.graph import Dependencies, GraphSubmission, NodeValues, sort_topologically
from scaler.client.submitter import Submitter
from scaler.integrations.dask.annotations import AnnotatedOptions, read_annotated_graph
from scaler.integrations.dask.dask_adapter import Alias, DataNode, GraphNode, Nodes, Task, TaskRef
from scaler.integrations.dask.shuffle import replace_disk_shuffles
from scaler.integrations.dask.writes import ClientTask, WriteRewriter
from scaler.serialization.task_encoder import Arguments

# These bound the chunks that wait in the object store for the client to write them.
MIN_PENDING_CHUNKS = 8
PENDING_CHUNKS_PER_WORKER = 4

_last_initializer_id = ""  # in a worker process


@dataclass(slots=True)
class _LocalValue:
    """The value of a data node or a `ClientTask`. It is sent to the cluster only if a task there reads it."""

    value: Any
    future: ScalerFuture[Any] | None = None

    def result(self) -> Any:
        return self.value


type _Value = ScalerFuture[Any] | _LocalValue


def is_dask_graph(graph: Any, keys: Any) -> bool:
    """Return whether `graph` and `keys` are in Dask's format."""
    if hasattr(graph, "__dask_graph__") or hasattr(graph, "layers") or any(type(key) is list for key in keys):
        return True
    # A lazy mapping may be too large to scan.
    nodes = graph.values() if isinstance(graph, dict) else (graph.get(key) for key in keys)
    return any(isinstance(node, GraphNode) for node in nodes)


def run_dask_graph(
    submission: GraphSubmission, graph: Any, keys: Any, dask_options: Mapping[str, Any], *, block: bool
) -> Any:
    """Return the results of `keys` in the shape of `keys`, or their futures if `block` is false.

    Of `dask_options`, only `initializer` has an effect. The others configure the pools of Dask's local schedulers.
    """
    nodes, options = read_annotated_graph(graph)
    replace_disk_shuffles(nodes)
    output_keys = list(dict.fromkeys(flatten([keys])))
    initializer = dask_options.get("initializer") or dask.config.get("multiprocessing.initializer", None)
    runner = _GraphRunner(submission, nodes, options, initializer)
    dependencies = runner.sort_nodes(output_keys)
    if WriteRewriter(nodes, options, submission.submitter.session, runner.compute_key).rewrite(dependencies):
        dependencies = _sort_into_stages(nodes, runner.sort_nodes(output_keys))
    submission.start_progress(sum(isinstance(nodes[key], Task) for key in dependencies))
    values = runner.submit_nodes(dependencies, output_keys)
    submission.release_functions()
    results = _gather_results(values) if block else {key: runner.get_future(value) for key, value in values.items()}
    return _arrange_results(results, keys)


class _GraphRunner:
    def __init__(
        self,
        submission: GraphSubmission,
        nodes: Nodes,
        options: Mapping[Hashable, AnnotatedOptions],
        initializer: Callable[[], object] | None,
    ) -> None:
        self._submission = submission
        self._nodes = nodes
        self._options = options
        self._submitters: dict[AnnotatedOptions, Submitter] = {}
        self._initializer = initializer and (uuid.uuid4().hex, submission.submitter.store_object(initializer))

    def sort_nodes(self, keys: Iterable[Hashable]) -> Dependencies:
        nodes = self._nodes
        return sort_topologically(nodes, keys, lambda key: nodes[key].dependencies)

    def compute_key(self, key: Hashable) -> Any:
        return self.submit_nodes(self.sort_nodes([key]), [key])[key].result()

    def submit_nodes(self, dependencies: Dependencies, output_keys: list[Hashable]) -> dict[Hashable, _Value]:
        """Submit `dependencies` in order, run each `ClientTask`, and return the values of `output_keys`."""
        nodes = self._nodes
        values: NodeValues[_Value] = NodeValues(dependencies, output_keys)
        client_keys: deque[Hashable] = deque()
        pending_chunk_count = 0

        def run_client_task() -> None:
            nonlocal pending_chunk_count
            key = client_keys.popleft()
            values[key] = _LocalValue(
                nodes[key].task({input_key: values[input_key].result() for input_key in dependencies[key]})
            )
            values.release_inputs(key)
            pending_chunk_count -= nodes[key].receives_chunk

        for key, input_keys in dependencies.items():
            node = nodes[key]
            if type(node) is ClientTask:
                client_keys.append(key)
                pending_chunk_count += node.receives_chunk
                worker_count = self._submission.submitter.session.worker_count
                while pending_chunk_count > max(MIN_PENDING_CHUNKS, PENDING_CHUNKS_PER_WORKER * worker_count):
                    run_client_task()
                continue
            while client_keys and not all(input_key in values for input_key in input_keys):
                run_client_task()
            if isinstance(node, Alias):
                values[key] = values[node.target]
            elif isinstance(node, DataNode):
                values[key] = _LocalValue(node.value)
            else:
                values[key] = self._submit_task(
                    key, {input_key: self.get_future(values[input_key]) for input_key in input_keys}
                )
            values.release_inputs(key)
        while client_keys:
            run_client_task()
        return values

    def get_future(self, value: _Value) -> ScalerFuture[Any]:
        if not isinstance(value, _LocalValue):
            return value
        if value.future is None:
            value.future = self._submission.submitter.store_object(value.value)
        return value.future

    def _submit_task(self, key: Hashable, inputs: dict[Hashable, ScalerFuture[Any]]) -> ScalerFuture[Any]:
        submitter = None
        if options := self._options.get(key):
            if options not in self._submitters:
                self._submitters[options] = self._submission.submitter.extend_options(**options._asdict())
            submitter = self._submitters[options]
        if self._initializer:
            function, arguments = _run_initialized_node, (*self._initializer, self._nodes[key], inputs)
            return self._submission.submit_call(function, arguments, key_split(key), submitter)
        # The scheduler estimates durations by name, and one Dask function runs many kinds of work.
        return self._submission.submit_call(*_convert_to_call(self._nodes[key], inputs), key_split(key), submitter)


def _sort_into_stages(nodes: Nodes, dependencies: Dependencies) -> Dependencies:
    """Return `dependencies` with the readers of client tasks in `nodes` last: submitting one blocks on its input."""
    stages: dict[Hashable, int] = {}
    for key, input_keys in dependencies.items():
        stages[key] = max(
            (stages[input_key] + (type(nodes[input_key]) is ClientTask) for input_key in input_keys), default=0
        )
    return {key: dependencies[key] for key in sorted(stages, key=stages.__getitem__)}


def _gather_results(values: Mapping[Hashable, _Value]) -> dict[Hashable, Any]:
    """Return the results of `values`. As on Dask's own schedulers, the first failure is raised immediately."""
    futures = [value for value in values.values() if isinstance(value, ScalerFuture)]
    wait(futures, return_when=FIRST_EXCEPTION)
    for future in futures:
        if future.has_failed():
            future.result()
    return {key: value.result() for key, value in values.items()}


def _arrange_results(results: Mapping[Any, Any], keys: Any) -> Any:
    return tuple(_arrange_results(results, key) for key in keys) if isinstance(keys, list) else results[keys]


def _convert_to_call(node: Any, inputs: Mapping[Hashable, ScalerFuture[Any]]) -> tuple[Any, Arguments]:
    """Return a function and arguments for `node` and its `inputs`.

    A task with no nested task keeps its function, to send it once.
    """
    if type(node) is not Task or any(map(_is_nested_task, (*node.args, *node.kwargs.values()))):
        return _run_node, (node, inputs)
    positional = tuple([_convert_argument(argument, inputs) for argument in node.args])
    keywords = {name: _convert_argument(argument, inputs) for name, argument in node.kwargs.items()}
    return node.func, [positional, keywords] if keywords else positional


def _is_nested_task(argument: object) -> bool:
    return isinstance(argument, GraphNode) and not isinstance(argument, Alias | DataNode)


def _convert_argument(argument: Any, inputs: Mapping[Hashable, ScalerFuture[Any]]) -> Any:
    if isinstance(argument, TaskRef):
        return inputs[argument.key]
    if isinstance(argument, Alias):
        return inputs[argument.target]
    return argument.value if isinstance(argument, DataNode) else argument


def _run_node(node: Any, inputs: dict[Hashable, Any]) -> Any:
    return node(inputs)


def _run_initialized_node(
    initializer_id: str, initializer: Callable[[], object], node: Any, inputs: dict[Hashable, Any]
) -> Any:
    """Run `node` on `inputs`, after `initializer` unless this process last ran the one with `initializer_id`."""
    global _last_initializer_id
    if _last_initializer_id != initializer_id:
        initializer()
        _last_initializer_id = initializer_id
    return node(inputs)

"""Every private name of Dask that the integration uses."""

from collections.abc import Hashable
from typing import Any

from dask._expr import HLGExpr, _ExprSequence, _HLGExprSequence
from dask._task_spec import (
    Alias,
    DataNode,
    GraphNode,
    Task,
    TaskRef,
    _execute_subgraph,
    convert_legacy_graph,
    fuse_linear_task_spec,
)
from dask.highlevelgraph import HighLevelGraph
from dask.utils import ensure_dict

__all__ = ["Alias", "DataNode", "GraphNode", "Task", "TaskRef", "fuse_linear_task_spec"]

type Nodes = dict[Hashable, Any]

# The temporary directories (partds) and barriers of the disk shuffle: first of bags, then of data frames.
PARTD_KEY_PREFIXES = ("partd-", "zpartd-")
BARRIER_KEY_PREFIXES = ("groupby-barrier-", "barrier-")

# Functions as (module, name), since importing `dask.array` requires NumPy.
STORE_CHUNK_FUNCTION = ("dask.array.core", "load_store_chunk")
LOAD_CHUNK_FUNCTION = ("dask.array.core", "load_chunk")
NPY_STACK_KEY_PREFIX = "to-npy-stack"
NPY_STACK_METADATA_FILE = "info"


def materialize_graph(graph: Any) -> Nodes:
    """Convert `graph`, an expression or a mapping, to a new dictionary of `GraphNode` objects."""
    mapping = graph.__dask_graph__() if hasattr(graph, "__dask_graph__") else graph
    nodes: Nodes = convert_legacy_graph(ensure_dict(mapping))
    return nodes


def get_unoptimized_graphs(graph: Any) -> list[Any] | None:
    """Return the `HighLevelGraph` objects that make up `graph`, or None if a part of it has none."""
    if isinstance(graph, HighLevelGraph):
        return [graph]
    if isinstance(graph, HLGExpr):
        return [graph.hlg]
    if isinstance(graph, _ExprSequence | _HLGExprSequence):
        parts = [get_unoptimized_graphs(operand) for operand in graph.operands]
        return None if None in parts else [each for part in parts for each in part or ()]
    return None


def unpack_fused_task(task: Any) -> tuple[Nodes, Hashable, Nodes] | None:
    """Return the inner nodes, the output key and the arguments by inner key of `task`, or None if it is not fused."""
    if task.func is not _execute_subgraph:
        return None
    inner_nodes, output_key, input_keys, *arguments = task.args
    return inner_nodes, output_key, dict(zip(input_keys, arguments, strict=True))


def bind_chunk_arguments(task: Any, *, is_load: bool) -> dict[str, Any]:
    """Return the arguments of a `load_store_chunk` task by name. With `is_load`, convert those of `load_chunk`."""
    if is_load:
        arguments = dict(zip(("out", "index", "lock", "region"), task.args, strict=False))
        return {"x": None, "return_stored": True, "load_stored": True, **arguments, **task.kwargs}
    names = ("x", "out", "index", "region", "lock", "return_stored", "load_stored")
    return {**dict(zip(names, task.args, strict=False)), **task.kwargs}

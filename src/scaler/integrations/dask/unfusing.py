"""Extracts tasks from the fused and nested tasks that contain them, so that they become nodes of the graph."""

from collections.abc import Callable, Hashable
from itertools import count
from typing import Any

from dask.utils import key_split

from scaler.integrations.dask.dask_adapter import Alias, DataNode, GraphNode, Nodes, Task, TaskRef, unpack_fused_task

_key_numbers = count()


def create_key(original_key: Hashable) -> Hashable:
    """Return a unique key with the task name of `original_key`."""
    return key_split(original_key), "scaler", next(_key_numbers)


def contains_task(node: Any, predicate: Callable[[Any], bool]) -> bool:
    """Return whether `node`, or a task that is fused or nested in it, satisfies `predicate`."""
    if not isinstance(node, Task):
        return False
    if predicate(node):
        return True
    if node.args and type(node.args[0]) is dict and (fused := unpack_fused_task(node)):
        children = (*fused[0].values(), *fused[2].values())
    else:
        children = (*node.args, *node.kwargs.values()) if node.kwargs else node.args
    for child in children:  # noqa: SIM110  # this runs for every task, and a loop is faster than a generator
        if isinstance(child, Task) and contains_task(child, predicate):
            return True
    return False


def extract_tasks(key: Hashable, node: Any, predicate: Callable[[Any], bool]) -> Nodes:
    """Return nodes that compute `key` as `node` does, in which each task that satisfies `predicate` has its own key."""
    nodes: Nodes = {}

    def add_node(key: Hashable, node: Any) -> None:
        if not contains_task(node, predicate):
            nodes[key] = Alias(key, node.target) if isinstance(node, Alias) else node.substitute({}, key=key)
        elif fused := unpack_fused_task(node):
            add_inner_nodes(key, *fused)
        else:
            keywords = {name: extract_argument(argument) for name, argument in node.kwargs.items()}
            nodes[key] = Task(key, node.func, *map(extract_argument, node.args), **keywords)

    def extract_argument(argument: Any) -> Any:
        if not contains_task(argument, predicate):
            return argument
        add_node(argument_key := create_key(argument.key or key), argument)
        return TaskRef(argument_key)

    def add_inner_nodes(key: Hashable, inner_nodes: Nodes, output_key: Hashable, arguments: Nodes) -> None:
        new_keys = {inner_key: create_key(inner_key) for inner_key in (*inner_nodes, *arguments)} | {output_key: key}
        for inner_key, argument in arguments.items():
            if isinstance(argument, TaskRef):
                new_keys[inner_key] = argument.key
            else:
                add_node(new_keys[inner_key], argument if isinstance(argument, GraphNode) else DataNode(None, argument))
        for inner_key, inner_node in inner_nodes.items():
            add_node(new_keys[inner_key], _rename_dependencies(inner_node, new_keys))

    add_node(key, node)
    return nodes


def inline_data(nodes: Nodes, candidate_keys: set[Hashable]) -> None:
    """Move each data node of `candidate_keys` with one reader in `nodes` into that reader, so that it can be fused."""
    readers: dict[Hashable, list[Hashable]] = {}
    for key, node in nodes.items():
        for dependency in node.dependencies & candidate_keys:
            readers.setdefault(dependency, []).append(key)
    for data_key, (reader_key, *other_readers) in readers.items():
        if isinstance(nodes[data_key], DataNode) and not other_readers and isinstance(nodes[reader_key], Task):
            nodes[reader_key] = _replace_references(nodes[reader_key], {data_key: nodes[data_key]})


def _rename_dependencies(node: Any, new_keys: dict[Hashable, Hashable]) -> Any:
    return _replace_references(node, {key: Alias(new_keys[key]) for key in node.dependencies})


def _replace_references(node: Any, replacements: Nodes) -> Any:
    """Return `node` with each reference to a key of `replacements` replaced by that node."""
    if isinstance(node, TaskRef | Alias):
        return replacements.get(node.key if isinstance(node, TaskRef) else node.target, node)
    if not isinstance(node, Task) or node.dependencies.isdisjoint(replacements):
        return node
    keywords = {name: _replace_references(argument, replacements) for name, argument in node.kwargs.items()}
    return Task(
        node.key, node.func, *[_replace_references(argument, replacements) for argument in node.args], **keywords
    )

"""Replaces the temporary directory of Dask's default shuffle with task results.

Outside its own cluster Dask assumes one machine: writer tasks append fragments to a directory (a partd), and after a
barrier, reader tasks collect them. On two machines that would lose rows. Here each writer fills and returns its own
`MemoryPartd`, and each reader receives all of them.
"""

import pickle
from collections.abc import Hashable, Mapping
from itertools import chain
from typing import Any

import cloudpickle
lazy from dask.dataframe.dispatch import concat

from scaler.integrations.dask.dask_adapter import (
    BARRIER_KEY_PREFIXES,
    PARTD_KEY_PREFIXES,
    DataNode,
    Nodes,
    Task,
    TaskRef,
)


class MemoryPartd:
    """Implements the partd methods that shuffles call. It starts with the fragments of `sources`."""

    def __init__(self, *sources: MemoryPartd) -> None:
        # Each fragment is pickled separately, so that a reader loads only those of its partition.
        self.batches: list[dict[Hashable, Any]] = [*chain.from_iterable(source.batches for source in sources)]

    def append(self, fragments: Mapping[Hashable, Any], **_: object) -> None:
        self.batches.append({key: pickle.PickleBuffer(cloudpickle.dumps(value)) for key, value in fragments.items()})

    def get(self, partition: Hashable, **_: object) -> Any:
        fragments = [pickle.loads(batch[partition]) for batch in self.batches if partition in batch]
        if not fragments or isinstance(fragments[0], list):
            return [*chain.from_iterable(fragments)]
        return concat(fragments)

    def drop(self) -> None:
        self.batches.clear()


def replace_disk_shuffles(nodes: Nodes) -> None:
    """Rewrite each disk shuffle in `nodes`, in place, to use `MemoryPartd`."""
    partd_keys = [
        key for key in nodes if type(key) is tuple and len(key) == 1 and str(key[0]).startswith(PARTD_KEY_PREFIXES)
    ]
    for partd_key in partd_keys:
        dependents = [key for key, node in nodes.items() if partd_key in node.dependencies]
        barriers = _find_barriers(set(dependents), nodes)
        writers = [key for key in dependents if barriers.isdisjoint(nodes[key].dependencies)]
        nodes[partd_key] = DataNode(partd_key, MemoryPartd())
        for key in writers:
            nodes[key] = Task(key, _return_partd, nodes[key], TaskRef(partd_key))
        for barrier in barriers.difference(writers):
            nodes[barrier] = DataNode(barrier, None)
        for key in set(dependents).difference(writers):
            input_keys = sorted(nodes[key].dependencies - {partd_key}, key=str)
            arguments = [*map(TaskRef, input_keys), *map(TaskRef, writers)]
            nodes[key] = Task(key, _run_reader, DataNode(None, nodes[key]), partd_key, input_keys, *arguments)


def _find_barriers(dependents: set[Hashable], nodes: Nodes) -> set[Hashable]:
    """Return the barriers in `nodes` between the `dependents` of a partd.

    In a cloned graph, names do not identify the partd.
    """
    return {
        key
        for key in set().union(*(nodes[dependent].dependencies for dependent in dependents))
        if str(key[0] if type(key) is tuple else key).startswith(BARRIER_KEY_PREFIXES)
        and not dependents.isdisjoint([key, *nodes[key].dependencies])
    }


def _return_partd(_writer_result: object, partd: MemoryPartd) -> MemoryPartd:
    return partd


def _run_reader(reader: Any, partd_key: Hashable, input_keys: list[Hashable], *values: Any) -> Any:
    """Run the node `reader` of the partd `partd_key`.

    `values` has the values of `input_keys`, followed by the partd of each writer.
    """
    return reader({**dict(zip(input_keys, values, strict=False)), partd_key: MemoryPartd(*values[len(input_keys) :])})

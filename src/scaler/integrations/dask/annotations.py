"""Converts Dask's annotations to task options."""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import dask
from dask.highlevelgraph import HighLevelGraph

from scaler.errors import ConfigurationError
from scaler.integrations.dask.dask_adapter import Nodes, get_unoptimized_graphs, materialize_graph

SCHEDULING_ANNOTATIONS = frozenset({"priority", "retries", "resources", "workers", "allow_other_workers"})


class AnnotatedOptions(NamedTuple):
    tags: tuple[str, ...] = ()
    priority: int | None = None
    retries: int | None = None


def read_annotated_graph(graph: Any) -> tuple[Nodes, dict[Hashable, AnnotatedOptions]]:
    """Return the nodes of `graph`, and the options of those that are annotated.

    Dask's optimizers drop annotations, so a graph with annotated layers is read unoptimized. The annotations that are
    active in the calling thread are the defaults for every node.
    """
    defaults = _select_scheduling_annotations(dask.get_annotations())
    parts = get_unoptimized_graphs(graph) or []
    layers = [layer for part in parts for layer in part.layers.values()]
    annotated_layers = [layer for layer in layers if _select_scheduling_annotations(layer.annotations)]
    nodes = materialize_graph(HighLevelGraph.merge(*parts) if annotated_layers else graph)
    options = {key: _convert_annotations(defaults, key) for key in nodes} if defaults else {}
    for layer in annotated_layers:
        annotations = defaults | _select_scheduling_annotations(layer.annotations)
        options |= {key: _convert_annotations(annotations, key) for key in layer}
    return nodes, options


def _select_scheduling_annotations(annotations: Mapping[str, Any] | None) -> dict[str, Any]:
    return {name: value for name, value in annotations.items() if name in SCHEDULING_ANNOTATIONS} if annotations else {}


def _convert_annotations(annotations: Mapping[str, Any], key: Hashable) -> AnnotatedOptions:
    values = {name: value(key) if callable(value) else value for name, value in annotations.items()}
    if values.get("workers") and not values.get("allow_other_workers"):
        raise ConfigurationError(
            f"the annotation workers={values['workers']!r} of {key!r} names workers of Dask's own cluster: "
            "select workers by tag, with resources={TAG: 1}"
        )
    tags = tuple(name for name, amount in (values.get("resources") or {}).items() if amount)
    priority = values.get("priority")
    return AnnotatedOptions(tags, None if priority is None else round(priority), values.get("retries"))

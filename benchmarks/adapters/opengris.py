"""The adapter for OpenGRIS Scaler, which has the same client API as Scaler.

It does not accept futures as arguments, so dependent tasks are collected and submitted as one graph.
"""

import asyncio
from collections.abc import Awaitable, Sequence
from typing import Any

from scaler.config.section.scheduler import PolicyConfig

from benchmarks.adapters import CommandTemplates, Function
from benchmarks.adapters.scaler import ScalerAdapter

STORE_COMMAND = "scaler_object_storage_server tcp://{host}:{store}"
WORKER_COMMAND = (
    "scaler_worker_manager baremetal_native --worker-manager-id one --mode fixed --max-task-concurrency {workers}"
)


class NodeKey(str):
    """The key of a graph node, as distinct from a string argument."""


class OpenGrisAdapter(ScalerAdapter):
    commands = CommandTemplates(
        executable="scaler",
        scheduler=(
            STORE_COMMAND,
            "scaler_scheduler tcp://{host}:{scheduler} --object-storage-address tcp://{host}:{store}"
            " --monitor-address tcp://{host}:{monitor}",
        ),
        worker=WORKER_COMMAND + " tcp://{host}:{scheduler}",
        remote_workers=(WORKER_COMMAND + " tcp://{scheduler_proxy} --object-storage-address tcp://{store_proxy}",),
        store=STORE_COMMAND,
    )

    def __init__(self, scheduler_address: str | None = None, tags: Sequence[str] = ()) -> None:
        # The default allocation policy ignores capabilities.
        policy = PolicyConfig(policy_content="allocate=capability; scaling=no")
        options = {"per_worker_capabilities": dict.fromkeys(tags, -1), "scaler_policy": policy} if tags else {}
        super().__init__(scheduler_address=scheduler_address, **options)
        self._graph: dict[str, Any] = {}

    def submit_with_tag(self, tag: str, function: Function, *arguments: Any) -> Any:
        return self.client.submit_verbose(function, arguments, {}, capabilities={tag: 1})

    def make_awaitable(self, future: Any) -> Awaitable[Any]:
        return asyncio.wrap_future(future)

    def add_node(self, function: Function, *arguments: Any) -> NodeKey:
        keys = (argument if isinstance(argument, NodeKey) else self._insert_node(argument) for argument in arguments)
        return self._insert_node((function, *map(str, keys)))

    def evaluate_node(self, node: NodeKey) -> Any:
        graph, self._graph = self._graph, {}
        return self.compute_graph(graph, [str(node)])[node]

    def _insert_node(self, value: Any) -> NodeKey:
        key = str(len(self._graph))
        self._graph[key] = value
        return NodeKey(key)

"""The adapter for Parsl's `HighThroughputExecutor`, which has no object store and no nested tasks."""

import asyncio
import functools
from collections.abc import Awaitable
from typing import Any

import parsl
from parsl.executors import HighThroughputExecutor
from parsl.executors.high_throughput.executor import DEFAULT_LAUNCH_CMD

from benchmarks.adapters import LOOPBACK_HOST, WORKER_COUNT, Adapter, Function, call_function


def _call_with_resources(function: Function, *arguments: Any, parsl_resource_specification: Any = None) -> Any:
    """Return `function(*arguments)`. An app must declare `parsl_resource_specification` to accept a priority."""
    return function(*arguments)


class ParslAdapter(Adapter):
    def __init__(self, worker_port: int | None = None, proxy_port: str = "") -> None:
        """Start an executor that listens on `worker_port`. If `proxy_port` is given, workers connect to it instead."""
        launch_command = DEFAULT_LAUNCH_CMD.replace("{worker_port}", proxy_port) if proxy_port else None
        executor = HighThroughputExecutor(
            address=LOOPBACK_HOST, max_workers_per_node=WORKER_COUNT, worker_port=worker_port, launch_cmd=launch_command
        )
        # By default Parsl logs several lines per task, an overhead that no other engine has.
        self._kernel = parsl.load(parsl.Config(executors=[executor], initialize_logging=False, usage_tracking=0))
        # Cached, because a user's program decorates each function once.
        self._get_app = functools.cache(parsl.python_app)

    def submit(self, function: Function, *arguments: Any, **keywords: Any) -> Any:
        return self._get_app(function)(*arguments, **keywords)

    def submit_single_use(self, function: Function, *arguments: Any) -> Any:
        """Pass `function` and `arguments` to a generic app, which is faster than creating an app per function."""
        return self.submit(call_function, function, *arguments)

    def submit_with_priority(self, priority: int, function: Function, *arguments: Any) -> Any:
        return self.submit(
            _call_with_resources, function, *arguments, parsl_resource_specification={"priority": priority}
        )

    def make_awaitable(self, future: Any) -> Awaitable[Any]:
        return asyncio.wrap_future(future)

    def close(self) -> None:
        self._kernel.cleanup()

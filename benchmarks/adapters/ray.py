"""The adapter for Ray Core."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import ray

from benchmarks.adapters import LOOPBACK_HOST, WORKER_COUNT, Adapter, CommandTemplates, Function, call_function

START_COMMAND = "ray start --block --disable-usage-stats --node-ip-address {host}"


class RayAdapter(Adapter):
    commands = CommandTemplates(
        executable="ray",
        scheduler=(START_COMMAND + " --head --port {scheduler} --num-cpus 0 --include-dashboard false",),
        worker=START_COMMAND + " --address {host}:{scheduler} --num-cpus {workers}",
        status="ray status --address {host}:{scheduler}",
        setup=("ray get-auth-token --generate",),
        scheduler_address="{host}:{scheduler}",
    )

    def __init__(self, scheduler_address: str | None = None, tags: Sequence[str] = ()) -> None:
        if scheduler_address:
            ray.init(scheduler_address, _node_ip_address=LOOPBACK_HOST)
        else:
            resources = dict.fromkeys(tags, WORKER_COUNT)
            ray.init(
                num_cpus=WORKER_COUNT, resources=resources, include_dashboard=False, _node_ip_address=LOOPBACK_HOST
            )
        self.address = ray.get_runtime_context().gcs_address
        # Cached, because a user's program decorates each function once, and Ray then exports it once.
        self._get_remote_function = functools.cache(ray.remote)

    def submit(self, function: Function, *arguments: Any, **keywords: Any) -> Any:
        return self._get_remote_function(function).remote(*arguments, **keywords)

    def submit_single_use(self, function: Function, *arguments: Any) -> Any:
        """Submit `function` with `arguments` through one shared remote function: Ray exports each to all nodes."""
        return self.submit(call_function, function, *arguments)

    def submit_with_tag(self, tag: str, function: Function, *arguments: Any) -> Any:
        return self._get_remote_function(function).options(resources={tag: 1}).remote(*arguments)

    def cancel(self, futures: Sequence[Any]) -> None:
        for future in futures:
            ray.cancel(future)

    def is_cancelled(self, future: Any) -> bool:
        try:
            ray.get(future)
        except ray.exceptions.TaskCancelledError:
            return True
        return False

    def get_result(self, future: Any) -> Any:
        return ray.get(future)

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        return ray.get(futures)

    def imap(self, function: Function, items: Iterable[Any]) -> Iterator[Any]:
        return self._pool.imap(function, items)

    @functools.cached_property
    def _pool(self) -> Any:
        from ray.util.multiprocessing import Pool

        return Pool(WORKER_COUNT)

    def iterate_as_completed(self, futures: Sequence[Any]) -> Iterator[Any]:
        return ray.util.as_completed(futures)

    def send_object(self, value: Any) -> Any:
        return ray.put(value)

    def make_recursive(self, step: Function) -> Callable[[Any], Any]:
        @ray.remote
        def run_step(argument: Any) -> Any:
            return step(
                lambda arguments: ray.get([run_step.remote(nested_argument) for nested_argument in arguments]), argument
            )

        return lambda argument: ray.get(run_step.remote(argument))

    def close(self) -> None:
        ray.shutdown()

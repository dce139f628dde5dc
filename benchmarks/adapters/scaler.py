"""The adapter for Scaler, with default settings. It uses only the public API."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from benchmarks.adapters import WORKER_COUNT, Adapter, CommandTemplates, Function
from scaler import Client, SchedulerClusterCombo


class ScalerAdapter(Adapter):
    commands = CommandTemplates(
        executable="scaler",
        scheduler=("scaler scheduler tcp://{host}:{scheduler}",),
        worker="scaler worker tcp://{host}:{scheduler} --workers {workers}",
        remote_workers=("scaler worker tcp://{scheduler_proxy} --workers {workers}",),
        store="scaler store tcp://{host}:{store}",
        status="scaler status tcp://{host}:{scheduler}",
    )

    def __init__(self, listen_address: str | None = None, scheduler_address: str | None = None, **options: Any) -> None:
        """Connect to `scheduler_address`, or else start a local cluster on `listen_address` with `options`."""
        self.cluster = None if scheduler_address else SchedulerClusterCombo(WORKER_COUNT, listen_address, **options)
        self.address = scheduler_address or self.cluster.get_address()
        self.client = Client(address=self.address)

    def submit(self, function: Function, *arguments: Any, **keywords: Any) -> Any:
        return self.client.submit(function, *arguments, **keywords)

    def submit_with_tag(self, tag: str, function: Function, *arguments: Any) -> Any:
        return self.client.options(tags=[tag]).submit(function, *arguments)

    def submit_with_priority(self, priority: int, function: Function, *arguments: Any) -> Any:
        return self.client.options(priority=priority).submit(function, *arguments)

    def imap(self, function: Function, items: Iterable[Any]) -> Iterator[Any]:
        return self.client.imap(function, items)

    def map(self, function: Function, items: Sequence[Any]) -> list[Any]:
        return self.client.map(function, items)

    def send_object(self, value: Any) -> Any:
        return self.client.send_object(value)

    def compute_graph(self, graph: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
        return self.client.get(graph, keys)

    def get_executor(self) -> Any:
        return self.client.executor()

    def get_joblib_backend(self) -> Any:
        return self.client.joblib_backend()

    def create_parfun_backend(self, allow_nested_tasks: bool) -> Any:
        from parfun.backend.scaler import ScalerRemoteBackend

        return ScalerRemoteBackend(self.address, WORKER_COUNT, allows_nested_tasks=allow_nested_tasks)

    def get_dask_scheduler(self) -> Any:
        return self.client

    def make_recursive(self, step: Function) -> Callable[[Any], Any]:
        def run_step(client: Client, argument: Any) -> Any:
            def recurse(arguments: Sequence[Any]) -> list[Any]:
                futures = [client.submit(run_step, client, nested_argument) for nested_argument in arguments]
                return [future.result() for future in futures]

            return step(recurse, argument)

        return lambda argument: self.client.submit(run_step, self.client, argument).result()

    def close(self) -> None:
        self.client.disconnect()
        if self.cluster:
            self.cluster.shutdown()

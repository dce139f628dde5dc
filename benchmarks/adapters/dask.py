"""The adapter for Dask's distributed scheduler. `pure=False` prevents Dask from deduplicating equal calls."""

from collections.abc import Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any

from distributed import Client, LocalCluster, as_completed, worker_client

from benchmarks.adapters import LOOPBACK_HOST, WORKER_COUNT, Adapter, CommandTemplates, Function

WORKER_COMMAND = "dask worker --nthreads 1 --no-dashboard --dashboard-address {host}:0"


def _start_cluster(tags: Sequence[str]) -> LocalCluster:
    resources = dict.fromkeys(tags, 1) or None
    return LocalCluster(
        n_workers=WORKER_COUNT, threads_per_worker=1, host=LOOPBACK_HOST, dashboard_address=None, resources=resources
    )


class DaskAdapter(Adapter):
    commands = CommandTemplates(
        executable="dask",
        scheduler=("dask scheduler --host {host} --port {scheduler} --no-dashboard --dashboard-address {host}:0",),
        worker=WORKER_COMMAND + " tcp://{host}:{scheduler} --nworkers {workers} --host {host}",
        # The scheduler also connects to the workers, so each worker's port needs a proxy too.
        remote_workers=tuple(
            f"{WORKER_COMMAND} tcp://{{scheduler_proxy}} --listen-address tcp://{{host}}:{{worker{index}}}"
            f" --contact-address tcp://{{worker{index}_proxy}}"
            for index in range(WORKER_COUNT)
        ),
    )

    def __init__(self, scheduler_address: str | None = None, tags: Sequence[str] = ()) -> None:
        self._cluster = None if scheduler_address else _start_cluster(tags)
        self.address = scheduler_address or self._cluster.scheduler_address
        self._client = Client(scheduler_address or self._cluster)

    def submit(self, function: Function, *arguments: Any, **keywords: Any) -> Any:
        return self._client.submit(function, *arguments, pure=False, **keywords)

    def submit_with_tag(self, tag: str, function: Function, *arguments: Any) -> Any:
        return self.submit(function, *arguments, resources={tag: 1})

    def submit_with_priority(self, priority: int, function: Function, *arguments: Any) -> Any:
        return self.submit(function, *arguments, priority=priority)

    def cancel(self, futures: Sequence[Any]) -> None:
        self._client.cancel(futures)

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        return self._client.gather(futures)

    def map(self, function: Function, items: Sequence[Any]) -> list[Any]:
        return self.gather(self._client.map(function, items, pure=False))

    def imap(self, function: Function, items: Iterable[Any]) -> Iterator[Any]:
        return self._client.get_executor(pure=False).map(function, items)

    def iterate_as_completed(self, futures: Sequence[Any]) -> Iterator[Any]:
        return (result for _, result in as_completed(futures, with_results=True))

    def run_coroutine(self, coroutine_function: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        """Run `coroutine_function` on the client's event loop, the only loop that can await Dask's futures."""
        return self._client.sync(coroutine_function)

    def compute_graph(self, graph: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
        return dict(zip(keys, self._client.get(graph, keys), strict=True))

    def send_object(self, value: Any) -> Any:
        return self._client.scatter(value, hash=False)

    def get_dask_scheduler(self) -> Any:
        return self._client

    def make_recursive(self, step: Function) -> Callable[[Any], Any]:
        def run_step(argument: Any) -> Any:
            def recurse(arguments: Sequence[Any]) -> list[Any]:
                with worker_client() as client:
                    return client.gather(client.map(run_step, arguments, pure=False))

            return step(recurse, argument)

        return lambda argument: self.submit(run_step, argument).result()

    def close(self) -> None:
        self._client.close()
        if self._cluster:
            self._cluster.close()

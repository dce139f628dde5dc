"""The engine-independent interface that workloads use. Each adapter follows its engine's documented usage."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

WORKER_COUNT = 2
LOOPBACK_HOST = "127.0.0.1"

Function = Callable[..., Any]


def call_function(function: Function, *arguments: Any) -> Any:
    return function(*arguments)


class CommandTemplates(NamedTuple):
    """An engine's command lines, as format strings whose fields `Deployment` resolves."""

    executable: str
    scheduler: tuple[str, ...]
    worker: str
    remote_workers: tuple[str, ...] = ()
    store: str = ""
    status: str = ""
    setup: tuple[str, ...] = ()
    """Commands that run once, before any of the others."""
    scheduler_address: str = "tcp://{host}:{scheduler}"


class Adapter(ABC):
    """A client of one engine. Methods for features that the engine lacks raise `NotImplementedError`.

    The constructor connects to `scheduler_address` if it is given. Otherwise it starts a local cluster of
    `WORKER_COUNT` workers, which have `tags`.
    """

    commands: CommandTemplates
    address: str
    import_start_time: float
    """The value of `time.perf_counter` just before the engine was imported."""

    @abstractmethod
    def submit(self, function: Function, *arguments: Any, **keywords: Any) -> Any: ...

    @abstractmethod
    def close(self) -> None: ...

    def submit_single_use(self, function: Function, *arguments: Any) -> Any:
        """Submit `function(*arguments)`, where no other task uses `function`."""
        return self.submit(function, *arguments)

    def submit_with_tag(self, tag: str, function: Function, *arguments: Any) -> Any:
        raise NotImplementedError

    def submit_with_priority(self, priority: int, function: Function, *arguments: Any) -> Any:
        raise NotImplementedError

    def submit_and_gather(self, function: Function, items: Iterable[Any]) -> list[Any]:
        """Submit `function(item)` separately for each of `items`, then return all the results."""
        return self.gather([self.submit(function, item) for item in items])

    def cancel(self, futures: Sequence[Any]) -> None:
        for future in futures:
            future.cancel()

    def is_cancelled(self, future: Any) -> bool:
        return future.cancelled()

    def get_result(self, future: Any) -> Any:
        return future.result()

    def gather(self, futures: Sequence[Any]) -> list[Any]:
        return [future.result() for future in futures]

    def map(self, function: Function, items: Sequence[Any]) -> list[Any]:
        """Return the results of `function` over `items`, using the engine's bulk API if it has one."""
        return self.submit_and_gather(function, items)

    def imap(self, function: Function, items: Iterable[Any]) -> Iterator[Any]:
        raise NotImplementedError

    def iterate_as_completed(self, futures: Sequence[Any]) -> Iterator[Any]:
        """Iterate over the results of `futures` in completion order."""
        from concurrent.futures import as_completed

        return (future.result() for future in as_completed(futures))

    def make_awaitable(self, future: Any) -> Awaitable[Any]:
        return future

    def run_coroutine(self, coroutine_function: Callable[[], Coroutine[Any, Any, Any]]) -> Any:
        import asyncio

        return asyncio.run(coroutine_function())

    def add_node(self, function: Function, *arguments: Any) -> Any:
        """Return a graph node for `function(*arguments)`, where `arguments` may contain earlier nodes.

        In most engines a node is a future.
        """
        return self.submit(function, *arguments)

    def evaluate_node(self, node: Any) -> Any:
        return self.get_result(node)

    def send_object(self, value: Any) -> Any:
        """Upload `value` to the cluster once, and return a reference that tasks accept as an argument."""
        raise NotImplementedError

    def compute_graph(self, graph: Mapping[str, Any], keys: list[str]) -> dict[str, Any]:
        """Return the results of `keys`. Each value of `graph` is data or a tuple `(function, *argument_keys)`."""
        raise NotImplementedError

    def get_executor(self) -> Any:
        """Return a `concurrent.futures.Executor` that runs its tasks on this engine."""
        raise NotImplementedError

    def get_joblib_backend(self) -> Any:
        raise NotImplementedError

    def create_parfun_backend(self, allow_nested_tasks: bool) -> Any:
        raise NotImplementedError

    def get_dask_scheduler(self) -> Any:
        raise NotImplementedError

    def make_recursive(self, step: Function) -> Callable[[Any], Any]:
        """Return a function of `argument` that runs `step(recurse, argument)` as a task and returns its result.

        Inside the task, `recurse(arguments)` runs one such nested task per argument and returns their results.
        """
        raise NotImplementedError

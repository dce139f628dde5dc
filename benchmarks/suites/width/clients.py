"""Workloads with additional clients of one cluster. Each client is a subprocess that runs this module."""

import functools
import pkgutil
import sys
from multiprocessing.connection import Connection, Pipe
from subprocess import Popen

from benchmarks.adapters import Adapter
from benchmarks.measurement import Stopwatch, check_equal
from benchmarks.suites import task_patterns

CLIENT_COUNT = 8


def time_connections(adapter: Adapter, connection_count: int) -> float:
    """On `adapter`, return the mean milliseconds to connect and get a first result, over `connection_count`
    sequential clients.
    """
    (pipe,) = _get_client_pipes(adapter, 1)
    pipe.send(("connect", connection_count))
    return pipe.recv()


def time_concurrent_clients(adapter: Adapter, tasks_per_client: int) -> float:
    """On `adapter`, return the microseconds per task while `CLIENT_COUNT` clients each run `tasks_per_client` tasks.

    The clients connect during the warm-up.
    """
    pipes = _get_client_pipes(adapter, CLIENT_COUNT)
    with Stopwatch() as elapsed:
        for pipe in pipes:
            pipe.send(("submit", tasks_per_client))
        for pipe in pipes:
            pipe.recv()
    return elapsed.microseconds / (CLIENT_COUNT * tasks_per_client)


@functools.cache
def _get_client_pipes(adapter: Adapter, client_count: int) -> list[Connection]:
    """On `adapter`, return pipes to `client_count` client subprocesses, which start on the first call and exit on
    end of file.
    """
    adapter_name = f"{type(adapter).__module__}:{type(adapter).__name__}"
    pipes = [Pipe() for _ in range(client_count)]
    for _, child_end in pipes:
        with child_end:
            command = [sys.executable, "-m", __name__, adapter_name, adapter.address, str(child_end.fileno())]
            Popen(command, pass_fds=[child_end.fileno()])
    return [parent_end for parent_end, _ in pipes]


def increment(number: int) -> int:
    return number + 1


def serve_requests(adapter_name: str, address: str, pipe_descriptor: str) -> None:
    """Handle requests from `pipe_descriptor` with clients of class `adapter_name` that connect to `address`."""
    connect_client = functools.partial(pkgutil.resolve_name(adapter_name), scheduler_address=address)
    get_persistent_client = functools.cache(connect_client)

    def time_first_results(connection_count: int) -> float:
        total_milliseconds = 0.0
        for number in range(connection_count):
            with Stopwatch() as elapsed:
                adapter = connect_client()
                result = adapter.get_result(adapter.submit(increment, number))
            adapter.close()
            check_equal(result, number + 1)
            total_milliseconds += elapsed.milliseconds
        return total_milliseconds / connection_count

    handlers = {
        "connect": time_first_results,
        "submit": lambda task_count: task_patterns.time_submit(increment, get_persistent_client(), task_count),
    }
    with Connection(int(pipe_descriptor)) as pipe:
        while True:
            try:
                request_type, size = pipe.recv()
            except EOFError:
                return
            pipe.send(handlers[request_type](size))


if __name__ == "__main__":
    serve_requests(*sys.argv[1:])

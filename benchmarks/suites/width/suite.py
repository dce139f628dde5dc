"""The task functions and the workloads of the `width` suite.

Most workloads run on all engines at a small size and at ten times that size. At those sizes the latency of the first
round trip dominates Scaler's time and would hide superlinear growth, so a third size runs on Scaler only. OpenGRIS
Scaler needs milliseconds per task and runs only the smallest size.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks import sampling
from benchmarks.adapters import Adapter
from benchmarks.suites import task_patterns
from benchmarks.suites.width import calls, clients, commands, completion, graphs, remote_workers
from benchmarks.targets import MAX_GROWTH_FACTOR, NO_SLOWER_THAN_PEERS, CombinedTarget, RelativeBound
from benchmarks.workload import SharedCluster, Suite, Workload

PEER_NAMES = ("ray", "dask", "parsl", "opengris")
DELAYS_MILLISECONDS = (1, 20)


def increment(number: int) -> int:
    return number + 1


def add(left: int, right: int) -> int:
    return left + right


def make_closure(left: int) -> Callable[[int], int]:
    return lambda right: left + right


def make_partial(left: int) -> Callable[[int], int]:
    return partial(add, left)


@dataclass
class Trade:
    name: str
    quantity: int

    def double_quantity(self) -> Trade:
        return type(self)(self.name, 2 * self.quantity)


def double_trade(trade: Any) -> Any:
    return trade.double_quantity()


def get_first_half(frame: Any) -> Any:
    return frame.head(len(frame) // 2)


def repeat_bytes(seed: bytes, byte_count: int) -> bytes:
    return seed * (byte_count // len(seed))


def raise_error(number: int) -> None:
    raise ValueError(f"error {number}.")


def sleep(seconds: float) -> float:
    import time

    time.sleep(seconds)
    return seconds


def compute_checksum(*numbers: int) -> int:
    return sum(weight * number for weight, number in enumerate(numbers, 1)) % 1_000_003


def make_size_series(
    cluster: SharedCluster,
    name: str,
    title: str,
    measure: Callable[[Adapter, int], float],
    min_size: int = 100,
    unit: str = "µs per task",
    unsupported_by: tuple[str, ...] = (),
    size_count: int = 3,
) -> Iterator[Workload]:
    """Yield `size_count` workloads of `measure` on `cluster`, whose sizes grow tenfold from `min_size`.

    The first two must be no slower than the peers. All but the first have a target relative to the previous size.
    """
    excluded_engines_by_size = [unsupported_by, (*unsupported_by, "opengris"), PEER_NAMES]
    for exponent, excluded_engines in enumerate(excluded_engines_by_size[:size_count]):
        size = min_size * 10**exponent
        growth_target = RelativeBound(MAX_GROWTH_FACTOR, f"{name}-{size // 10}")
        target = (NO_SLOWER_THAN_PEERS, CombinedTarget(NO_SLOWER_THAN_PEERS, growth_target), growth_target)[exponent]
        yield Workload(
            f"{name}-{size}",
            title.format(size),
            unit,
            measure,
            size,
            target,
            unsupported_by=excluded_engines,
            warm_up_size=min_size,
            cluster=cluster,
        )


def make_call_workloads() -> Iterator[Workload]:
    make_series = partial(make_size_series, SharedCluster(sampling.start_warm_cluster))
    yield from make_series("closures", "{:,} new closures", partial(calls.time_new_functions, make_closure))
    yield from make_series("partials", "{:,} new partials", partial(calls.time_new_functions, make_partial))
    yield from make_series("keywords", "{:,} calls with keyword arguments", partial(calls.time_keyword_calls, add))
    yield from make_series(
        "user-class", "{:,} user-class instances, in and out", partial(calls.time_user_class, Trade, double_trade)
    )
    for name, title, priority_count in (
        ("priority", "10 priorities", 10),
        ("distinct-priority", "distinct priorities", 10**9),
    ):
        measure = partial(calls.time_prioritized_tasks, increment, priority_count)
        yield from make_series(name, "{:,} tasks with " + title, measure, unsupported_by=("ray", "opengris"))
    yield from make_series("failures", "{:,} failing tasks", partial(completion.time_failures, raise_error))
    # With the futures of OpenGRIS Scaler, `as_completed` can raise KeyError.
    measure = partial(completion.time_as_completed, increment)
    yield from make_series("as-completed", "as_completed over {:,}", measure, unsupported_by=("opengris",))
    yield from make_series(
        "imap", "imap over {:,}", partial(completion.time_imap, increment), unsupported_by=("parsl", "opengris")
    )
    yield from make_series("await", "await {:,} concurrently", partial(completion.time_await, increment))
    yield from make_series(
        "cancel", "cancel {:,}", partial(completion.time_cancellation, sleep), unsupported_by=("parsl",)
    )
    make_series = partial(make_size_series, SharedCluster(partial(sampling.start_warm_cluster, tags=calls.TAGS)))
    yield from make_series(
        "tagged", "{:,} tasks over 10 tags", partial(calls.time_tagged_tasks, increment), unsupported_by=("parsl",)
    )


def make_data_workloads() -> Iterator[Workload]:
    make_series = partial(make_size_series, SharedCluster(sampling.start_warm_cluster, libraries=("pandas", "pyarrow")))
    yield from make_series(
        "frames", "{:,} data frames, 32 kB in, 16 kB out", partial(calls.time_frames, get_first_half)
    )
    for label, byte_count, min_size in (
        ("1 kB", 10**3, 100),
        ("10 kB", 10**4, 100),
        ("100 kB", 10**5, 100),
        ("1 MB", 10**6, 20),
        ("10 MB", 10**7, 4),
    ):
        name = "results-" + label.replace(" ", "").lower()
        measure = partial(calls.time_results, repeat_bytes, byte_count)
        # From 100 kB upward, a third size would need gigabytes of memory.
        yield from make_series(name, "{:,} results of " + label, measure, min_size, size_count=2 + (byte_count < 10**5))


def make_graph_and_client_workloads() -> Iterator[Workload]:
    make_series = partial(make_size_series, SharedCluster(sampling.start_warm_cluster))
    for name, title, make_graph, min_size, unit in (
        ("random", "random graph of {:,} tasks", graphs.make_random_graph, 100, "µs per task"),
        ("all-to-all", "all-to-all graph of {:,} edges", graphs.make_all_to_all_graph, 1_000, "µs per edge"),
    ):
        measure = partial(graphs.time_futures, make_graph, compute_checksum)
        yield from make_series(f"{name}-futures", f"{title}, as futures", measure, min_size, unit, ("opengris",))
        measure = partial(graphs.time_dictionary, make_graph, compute_checksum)
        yield from make_series(
            f"{name}-dictionary", f"{title}, as a dictionary", measure, min_size, unit, ("ray", "parsl")
        )
    # These run last, because their client processes keep running.
    yield from make_series(
        "connect", "connect, first result: {:,} sequential", clients.time_connections, 1, "ms", ("parsl",)
    )
    yield from make_series(
        "clients", "eight clients, {:,} tasks each", clients.time_concurrent_clients, 20, unsupported_by=("parsl",)
    )


def make_remote_workloads(delay_milliseconds: int) -> Iterator[Workload]:
    """Yield the workloads whose workers have a one-way latency of `delay_milliseconds`."""
    cluster = SharedCluster(partial(remote_workers.start_cluster, delay_milliseconds / 1e3))
    for name, title, measure, min_size, size_count in (
        ("submit", "submit {:,}", partial(task_patterns.time_submit, increment), 20, 3),
        ("map", "map over {:,}", partial(task_patterns.time_map, increment), 20, 3),
        ("chain", "chain of {:,}", partial(task_patterns.time_chain, increment), 3, 2),
        ("results", "{:,} results of 100 kB", partial(calls.time_results, repeat_bytes, 10**5), 10, 3),
    ):
        name, title = f"remote-{delay_milliseconds}ms-{name}", f"remote workers, {delay_milliseconds} ms: {title}"
        yield from make_size_series(
            cluster, name, title, measure, min_size, unsupported_by=("ray",), size_count=size_count
        )


def make_command_workloads() -> Iterator[Workload]:
    setup = SharedCluster(commands.run_setup_commands)
    for name, end_condition, measure, unsupported_by in (
        ("help", "it exits", commands.time_help, ("parsl",)),
        ("scheduler", "a client has connected", commands.time_scheduler, ("parsl",)),
        ("worker", "the first result", commands.time_worker, ("parsl",)),
        ("store", "it listens", commands.time_store, ("ray", "dask", "parsl")),
        ("status", "it exits", commands.time_status, ("dask", "parsl", "opengris")),
        ("top", "the first screen", commands.time_top, PEER_NAMES),
        ("butler", "it listens", commands.time_butler, PEER_NAMES),
        ("up", "the first result", commands.time_up, PEER_NAMES),
        ("demo", "it exits, with one task", commands.time_demo, PEER_NAMES),
    ):
        title = f"{name} command, until {end_condition}"
        target = None if unsupported_by == PEER_NAMES else NO_SLOWER_THAN_PEERS
        yield Workload(f"command-{name}", title, "ms", measure, 1, target, unsupported_by=unsupported_by, cluster=setup)


SUITE = Suite(
    name="width",
    module=__name__,
    engines=("scaler", *PEER_NAMES),
    workloads=(
        *make_call_workloads(),
        *make_data_workloads(),
        *make_graph_and_client_workloads(),
        *(
            workload
            for delay_milliseconds in DELAYS_MILLISECONDS
            for workload in make_remote_workloads(delay_milliseconds)
        ),
        *make_command_workloads(),
    ),
)

if __name__ == "__main__":
    sampling.run_on_shared_cluster(SUITE)

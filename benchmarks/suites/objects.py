"""Scaler only: the scheduler memory and network traffic that large objects cost. Remote machines require root."""

import os
import random
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import psutil

from benchmarks import sampling
from benchmarks.internals.cluster import ensure_token
from benchmarks.measurement import MEGABYTE, Stopwatch, check_equal
from benchmarks.suites.stores import SLOW_LINK_BYTES_PER_SECOND, make_compression_workloads
from benchmarks.targets import UpperBound
from benchmarks.workload import Suite, Workload
from scaler import Client
from tests.servers.machines import Network
from tests.servers.slow_link import SlowLink
from tests.servers.stores import STORE_SERVERS, Redis
from tests.support import get_free_address, get_status, run_scaler, run_scheduler_command, wait_until

QUEUED_BYTES = 1000 * MEGABYTE
MIN_ARGUMENT_BYTES, MAX_ARGUMENT_BYTES = 1000, 100 * MEGABYTE
REMOTE_WORKER_COUNT = 4
STORE_LATENCY_SECONDS = 0.02


def measure_scheduler_growth(get_next_size: Callable[[], int], total_bytes: int) -> float:
    """Return the scheduler's peak RSS growth in megabytes while tasks with `total_bytes` of arguments are queued.

    `get_next_size` returns the size of each argument. The cluster has no workers, so no task leaves the queue.
    """
    address, data = get_free_address(), memoryview(os.urandom(MAX_ARGUMENT_BYTES))
    with run_scaler("scheduler", address) as process:
        wait_until(lambda: get_status(address))
        initial_rss_bytes = psutil.Process(process.pid).memory_info().rss
        with Client(address) as client:
            futures, remaining_bytes = [], total_bytes
            while remaining_bytes > 0:
                futures.append(client.submit(len, bytes(data[: (size := get_next_size())])))
                remaining_bytes -= size
            wait_until(lambda: get_status(address).tasks.queued == len(futures))
            with open(f"/proc/{process.pid}/status") as status_file:
                peak_rss_bytes = int(status_file.read().partition("VmHWM:")[2].split()[0]) * 1024
    return (peak_rss_bytes - initial_rss_bytes) / MEGABYTE


def generate_mixed_sizes(total_bytes: int) -> list[int]:
    """Return shuffled argument sizes that divide `total_bytes` equally among the powers of ten from 1 kB to 100 MB."""
    size_classes = [MIN_ARGUMENT_BYTES * 10**exponent for exponent in range(6)]
    sizes = [size for size in size_classes for _ in range(-(-total_bytes // len(size_classes) // size))]
    random.Random(0).shuffle(sizes)
    return sizes


@contextmanager
def create_network() -> Iterator[tuple[str, Network]]:
    """Yield a temporary directory, and a network to which machines can be added as namespaces."""
    with tempfile.TemporaryDirectory() as directory, Network(directory) as network:
        yield directory, network


@contextmanager
def start_remote_workers(
    network: Network, scheduler_options: list[str], worker_count: int, is_link_slow: bool = False
) -> Iterator[tuple[Client, Any]]:
    """Start a local scheduler with `scheduler_options`, and `worker_count` workers on a new machine in `network`.

    Yield a warmed-up client and that machine. With `is_link_slow`, its link is limited to 100 Mbit/s.
    """
    with run_scheduler_command(*scheduler_options, address=f"tcp://{network.host}:2345") as address:
        machine = network.add_machine("remote")
        if is_link_slow:
            machine.limit_bandwidth(8 * SLOW_LINK_BYTES_PER_SECOND)
        machine.start_scaler("worker", address, "--workers", worker_count)
        with Client(address) as client:
            check_equal(client.map(len, [bytes(10_000)] * 8), [10_000] * 8)
            yield client, machine


@contextmanager
def start_cluster(
    store_name: str, compression: str = "auto", is_link_slow: bool = False
) -> Iterator[tuple[Client, Any]]:
    """Start the store `store_name` locally, then `start_remote_workers` with `compression` and `is_link_slow`."""
    with create_network() as (directory, network), ExitStack() as stack:
        options = ["--compression", compression]
        if store_name != "builtin":
            options += ["--storage", stack.enter_context(STORE_SERVERS[store_name](directory, host=network.host)).url]
        yield stack.enter_context(start_remote_workers(network, options, REMOTE_WORKER_COUNT, is_link_slow))


def measure_broadcast(store_name: str, byte_count: int) -> tuple[float, float]:
    """Send an array of `byte_count` bytes through `store_name` to the remote workers, which sum it.

    Return the megabytes that crossed the network link, and the elapsed milliseconds.
    """
    import numpy

    def sum_array(array: Any) -> int:
        return int(array.sum())

    array = numpy.random.default_rng(0).integers(0, 2**63, byte_count // 8)
    with start_cluster(store_name) as (client, machine):
        client.map(sum_array, [array[:1]] * 4 * REMOTE_WORKER_COUNT)  # so that the workers have imported NumPy
        initial_bytes = machine.received_bytes + machine.sent_bytes
        with Stopwatch() as elapsed:
            reference = client.send_object(array)
            results = [
                future.result() for future in [client.submit(sum_array, reference) for _ in range(REMOTE_WORKER_COUNT)]
            ]
        check_equal(results, [sum_array(array)] * REMOTE_WORKER_COUNT)
        return (machine.received_bytes + machine.sent_bytes - initial_bytes) / MEGABYTE, elapsed.milliseconds


def measure_compression_overhead(
    make_data: Callable[[int], bytes], is_link_slow: bool, _: None, byte_count: int
) -> float:
    """Return the minimum round-trip time of `make_data(byte_count)` with compression `auto`, divided by `off`.

    `is_link_slow` limits the bandwidth.

    The object is sent through the built-in store to a remote worker, which returns it.
    """
    data, min_seconds = make_data(byte_count), {}
    for compression in ("auto", "off"):
        with start_cluster("builtin", compression, is_link_slow) as (client, _machine):
            durations = []
            for _repetition in range(1 if is_link_slow else 15):
                with Stopwatch() as elapsed:
                    result = client.submit(bytes, data).result()
                check_equal(result == data, True)
                durations.append(elapsed.seconds)
        min_seconds[compression] = min(durations)
    return min_seconds["auto"] / min_seconds["off"]


def time_high_latency_store(_: None, task_count: int) -> float:
    """Return the milliseconds per task for `task_count` tasks whose data passes through Redis with added latency.

    Without batching, each task would wait for four round trips to the store.
    """
    arguments = [os.urandom(10_000) for _ in range(task_count)]
    with (
        create_network() as (directory, network),
        Redis(directory) as server,
        SlowLink(server.port, latency_seconds=STORE_LATENCY_SECONDS, host=network.host) as link,
        start_remote_workers(network, ["--storage", f"redis://{network.host}:{link.port}"], 2) as (client, _machine),
        Stopwatch() as elapsed,
    ):
        results = client.map(bytes.upper, arguments)
    check_equal(results == [argument.upper() for argument in arguments], True)
    return elapsed.milliseconds / task_count


def make_broadcast_workloads(store_name: str) -> tuple[Workload, Workload]:
    """Return the workloads for the network traffic and the time of `measure_broadcast` through `store_name`."""
    title, byte_count = f"{store_name}: 200 MB to four remote workers", 200 * MEGABYTE
    measure = partial(measure_broadcast, store_name)
    return (
        Workload(
            f"link-{store_name}", title, "MB transferred", lambda _, size: measure(size)[0], byte_count, UpperBound(210)
        ),
        Workload(f"remote-{store_name}", title, "ms", lambda _, size: measure(size)[1], byte_count),
    )


def make_workloads() -> Iterator[Workload]:
    for name, measure in {
        "1kb": lambda _, size: measure_scheduler_growth(lambda: MIN_ARGUMENT_BYTES, size),
        "mixed": lambda _, size: measure_scheduler_growth(generate_mixed_sizes(size).pop, size),
        "100mb": lambda _, size: measure_scheduler_growth(lambda: MAX_ARGUMENT_BYTES, size),
    }.items():
        title = f"scheduler memory growth, 1 GB of arguments: {name}"
        yield Workload(f"queued-{name}", title, "MB", measure, QUEUED_BYTES, UpperBound(100))
    for store_name in ("builtin", "redis", "memcached", "s3"):
        yield from make_broadcast_workloads(store_name)
    yield from make_compression_workloads(measure_compression_overhead, "builtin-", "builtin: ")
    yield Workload(
        "slow-store", "10 kB in and out, Redis with 20 ms latency", "ms per task", time_high_latency_store, 2000
    )


SUITE = Suite(name="objects", module=__name__, engines=("scaler",), workloads=tuple(make_workloads()))

if __name__ == "__main__":
    ensure_token()
    sampling.run_without_cluster(SUITE)

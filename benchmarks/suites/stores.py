"""Scaler only, with no cluster: the overhead of each store adapter, of encryption and of compression."""

import os
import random
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

from benchmarks import sampling
from benchmarks.adapters import LOOPBACK_HOST
from benchmarks.measurement import MEGABYTE, Stopwatch, check_equal
from benchmarks.targets import UpperBound
from benchmarks.workload import Suite, Workload
from scaler.storage import Store, open_store
from scaler.storage.envelope import Envelope
from tests.servers.slow_link import SlowLink
from tests.servers.stores import FileServer, Memcached, Minio, Redis

SLOW_LINK_BYTES_PER_SECOND = 100 * MEGABYTE / 8
TOKEN = "a token for the benchmark"

# Memcached's item size limit is raised because its client library, unlike Scaler's adapter, does not split values.
SERVERS = {
    "file": FileServer,
    "redis": Redis,
    "memcached": lambda directory: Memcached(directory, "-I", "128m"),
    "s3": Minio,
}


class KeyValueClient(NamedTuple):
    put: Callable[[str, bytes], object]
    get: Callable[[str], Any]
    delete: Callable[[str], object]


@contextmanager
def open_library_client(store_name: str, server: Any) -> Iterator[KeyValueClient]:
    """Yield a client for `server` that uses the library of `store_name` directly, with default settings."""
    if store_name == "file":
        get_path = server.directory.joinpath
        yield KeyValueClient(
            lambda key, value: get_path(key).write_bytes(value),
            lambda key: get_path(key).read_bytes(),
            lambda key: get_path(key).unlink(),
        )
    elif store_name == "redis":
        import redis

        with redis.Redis(LOOPBACK_HOST, server.port) as connection:
            yield KeyValueClient(connection.set, connection.get, connection.unlink)
    elif store_name == "memcached":
        import pymemcache

        with closing(pymemcache.Client((LOOPBACK_HOST, server.port), no_delay=True, default_noreply=False)) as client:
            yield KeyValueClient(client.set, client.get, client.delete)
    else:
        from obstore.store import S3Store

        credentials = {"access_key_id": Minio.KEY_ID, "secret_access_key": Minio.SECRET}
        bucket = S3Store(Minio.BUCKET, endpoint=server.endpoint, client_options={"allow_http": True}, **credentials)
        yield KeyValueClient(bucket.put, lambda key: bucket.get(key).bytes(), bucket.delete)


def time_operations(
    clients: Sequence[KeyValueClient | Store], value: bytes, round_count: int
) -> list[dict[str, float]]:
    """Return the median seconds of "put", "get" and their "total" for `value` on each of `clients`.

    There is one warm-up round and `round_count` measured rounds. The order of the clients alternates between rounds.
    """
    timings: list[list[tuple[float, float, float]]] = [[] for _ in clients]
    for round_index in range(1 + round_count):
        for index in sorted(range(len(clients)), reverse=round_index % 2 == 1):
            client, key = clients[index], f"key-{round_index}-{index}"
            with Stopwatch() as put_time:
                client.put(key, value)
            with Stopwatch() as get_time:
                result = client.get(key)
            check_equal(value.startswith(result) and len(result) == len(value), True)  # compares without a copy
            del result
            client.delete(key)
            timings[index].append((put_time.seconds, get_time.seconds, put_time.seconds + get_time.seconds))
    return [
        dict(zip(("put", "get", "total"), map(statistics.median, zip(*client_timings[1:], strict=True)), strict=True))
        for client_timings in timings
    ]


def get_round_count(byte_count: int) -> int:
    return 100 if byte_count <= MEGABYTE else 5


def time_store(store_name: str, byte_count: int) -> list[dict[str, float]]:
    """Return `time_operations` for `byte_count` bytes on `store_name`: Scaler's adapter, then the client library."""
    with (
        tempfile.TemporaryDirectory() as directory,
        SERVERS[store_name](directory) as server,
        open_store(server.url) as store,
        open_library_client(store_name, server) as library_client,
    ):
        return time_operations([store, library_client], os.urandom(byte_count), get_round_count(byte_count))


def time_round_trip(store_name: str, _: object, byte_count: int) -> float:
    """Return the milliseconds to put and get `byte_count` bytes through the adapter for `store_name`."""
    return 1e3 * time_store(store_name, byte_count)[0]["total"]


def measure_adapter_overhead(store_name: str, operation: str, _: object, byte_count: int) -> float:
    """Return the time of the adapter `store_name` for `operation` on `byte_count` bytes, divided by the client
    library's time.
    """
    adapter_seconds, library_seconds = time_store(store_name, byte_count)
    return adapter_seconds[operation] / library_seconds[operation]


def wrap_with_envelope(store: Store | KeyValueClient, make_envelope: Callable[[], Envelope]) -> KeyValueClient:
    """Return a client that encodes the values of `store` with a new `make_envelope()` on every call.

    Each object is therefore treated like the first object of a process.
    """
    return KeyValueClient(
        lambda key, value: store.put(key, make_envelope().wrap_object(key, value)),
        lambda key: make_envelope().unwrap_object(key, store.get(key)),
        store.delete,
    )


def time_encryption(operation: str, _: object, byte_count: int) -> float:
    """Return the milliseconds to encrypt (`operation` "put") or decrypt ("get") `byte_count` bytes in memory."""
    values: dict[str, bytes] = {}
    client = wrap_with_envelope(
        KeyValueClient(values.__setitem__, values.get, values.pop), partial(Envelope, "off", TOKEN)
    )
    return 1e3 * time_operations([client], os.urandom(byte_count), get_round_count(byte_count))[0][operation]


def generate_csv(byte_count: int) -> bytes:
    """Return `byte_count` bytes of CSV text that contains random numbers."""
    randrange = random.Random(0).randrange
    row_template = b"2027-01-04,instrument-%03d,settled,quantity=%03d,price=%02d.50\n"
    # The repeated block is longer than zstd's window.
    block = b"".join(row_template % (randrange(500), randrange(1000), randrange(100)) for _ in range(40_000))
    return (block * (byte_count // len(block) + 1))[:byte_count]


def measure_compression_overhead(
    make_data: Callable[[int], bytes], is_link_slow: bool, _: object, byte_count: int
) -> float:
    """Return the time to put and get `make_data(byte_count)` on Redis with compression `auto`, divided by `off`.

    `is_link_slow` limits the bandwidth.
    """
    with (
        tempfile.TemporaryDirectory() as directory,
        Redis(directory) as server,
        SlowLink(server.port, SLOW_LINK_BYTES_PER_SECOND) as link,
        open_store(server.get_proxy_url(link.port) if is_link_slow else server.url) as store,
    ):
        clients = [wrap_with_envelope(store, partial(Envelope, mode, TOKEN, store)) for mode in ("auto", "off")]
        auto_seconds, off_seconds = time_operations(clients, make_data(byte_count), 2 if is_link_slow else 30)
    return auto_seconds["total"] / off_seconds["total"]


def make_compression_workloads(
    measure: Callable[..., float], name_prefix: str = "", title_prefix: str = ""
) -> Iterator[Workload]:
    """Yield a workload for each combination of data and link speed on which compression `auto` has a target.

    `measure(make_data, is_link_slow, adapter, byte_count)` returns the time with `auto`, divided by that with `off`.
    """
    for name, title, make_data, is_link_slow, limit in (
        ("random", "random data at 100 Mbit/s", os.urandom, True, 1.05),
        ("fast-link", "text on a fast link", generate_csv, False, 1.05),
        ("slow-link", "text at 100 Mbit/s", generate_csv, True, 0.5),
    ):
        yield Workload(
            f"{name_prefix}auto-{name}",
            f"{title_prefix}auto, 10 MB of {title}",
            "time with auto / off",
            partial(measure, make_data, is_link_slow),
            10 * MEGABYTE,
            UpperBound(limit),
        )


def make_workloads() -> Iterator[Workload]:
    for megabytes in (1, 100):
        make_workload = partial(Workload, size=megabytes * MEGABYTE)
        for store_name in SERVERS:
            name, title = f"{store_name}-{megabytes}mb", f"{store_name}, {megabytes} MB"
            yield make_workload(name, f"{title}: put and get", "ms", partial(time_round_trip, store_name))
            for operation in ("put", "get"):
                yield make_workload(
                    f"{name}-{operation}",
                    f"{title}: {operation}",
                    "time / client library's time",
                    partial(measure_adapter_overhead, store_name, operation),
                    target=UpperBound(1 / 0.8),
                )
        for name, operation in (("encrypt", "put"), ("decrypt", "get")):
            measure = partial(time_encryption, operation)
            yield make_workload(f"{name}-{megabytes}mb", f"{name} {megabytes} MB", "ms", measure)
    yield from make_compression_workloads(measure_compression_overhead)


SUITE = Suite(name="stores", module=__name__, engines=("scaler",), workloads=tuple(make_workloads()))

if __name__ == "__main__":
    sampling.run_without_cluster(SUITE)

"""Behavior specific to the built-in store: compression in transit, streaming, spilling, and restarts."""

import os
import shutil
import signal
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from scaler import Client, SchedulerClusterCombo
from scaler.errors import StorageError
from scaler.protocol.values import StoreAccess
from scaler.storage.adapters.builtin import BuiltinStore
from scaler.storage.keys import create_object_key, get_lease_key
from scaler.storage.local.directory import get_directory_path
from scaler.storage.object_manager import ObjectManager
from scaler.transport.address import Address
from scaler.transport.credentials import load_token
from tests.servers.slow_link import SlowLink
from tests.servers.stores import Builtin
from tests.storage.helpers import MEBIBYTE
from tests.support import get_free_port

TEXT = b"".join(b"row %07d of a table\n" % index for index in range(100_000))


def connect_store(port, compression="off"):
    store = BuiltinStore(Address("127.0.0.1", port), load_token(), compression)
    store.connect()
    return store


@pytest.mark.parametrize(
    ("compression", "is_text", "expects_compression"),
    [("off", True, False), ("zstd", True, True), ("auto", True, True), ("auto", False, False)],
)
def test_compression_applies_in_transit_only(compression, is_text, expects_compression, get_shared_server):
    value, key = TEXT if is_text else os.urandom(len(TEXT)), os.urandom(8).hex()
    with SlowLink(get_shared_server("builtin").port, 10e6) as link, connect_store(link.port, compression) as store:
        store.put(key, value)
        assert Path(get_directory_path(store.directory_name), f"o{key}").read_bytes() == value
        assert store.get(key) == value
        store.delete(key)
    for byte_count in (link.uploaded_bytes, link.downloaded_bytes):
        assert byte_count < len(value) / 4 if expects_compression else len(value) < byte_count < len(value) * 1.02


def test_streaming_does_not_buffer_the_value(get_shared_server, prefix):
    value, chunk_sizes = bytes(40 * MEBIBYTE), []
    with connect_store(get_shared_server("builtin").port) as store:
        tracemalloc.start()
        try:
            store.put(prefix, value)
            store.stream_values([prefix], lambda key, size, chunks: chunk_sizes.extend(map(len, chunks)))
            _, peak_bytes = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        store.delete(prefix)
    assert sum(chunk_sizes) == len(value)
    assert peak_bytes < len(value) / 8


def test_consumer_that_rejects_one_value_receives_the_others(get_shared_server, prefix):
    received_values = {}

    def consume_value(key, size, chunks):
        if size > MEBIBYTE:
            raise StorageError("no space")
        received_values[key] = b"".join(chunks)

    values = {prefix + "large": TEXT, prefix + "small": b"small"}
    with connect_store(get_shared_server("builtin").port) as store:
        store.put_many(values)
        with pytest.raises(StorageError, match="no space"):
            store.stream_values(list(values), consume_value)
        store.delete_many(values)
    assert received_values == {prefix + "small": b"small"}


def test_close_aborts_a_request_in_progress(get_shared_server, prefix):
    link = SlowLink(get_shared_server("builtin").port, upload_limit_bytes=MEBIBYTE)
    with ThreadPoolExecutor() as executor, link:
        with connect_store(link.port) as store:
            upload = executor.submit(store.put, prefix, TEXT)
            assert link.upload_limit_reached.wait(30)
        assert isinstance(upload.exception(20), StorageError)


@pytest.mark.parametrize(("reconnect_seconds", "expected_seconds"), [(None, 60), (1, 60), (600, 600)])
def test_requests_are_retried_for_the_reconnect_timeout(
    reconnect_seconds, expected_seconds, private_shared_memory, monkeypatch
):
    retry_timeouts = []
    monkeypatch.setattr(
        "scaler.storage.adapters.builtin.retry_until_timeout",
        lambda operation, timeout_seconds, _: retry_timeouts.append(timeout_seconds) or operation(),
    )
    access, address = StoreAccess("", "absent", "off"), Address("127.0.0.1", get_free_port())
    manager = ObjectManager.connect("cluster", access, address, "a token", reconnect_seconds=reconnect_seconds)
    with closing(manager), pytest.raises(StorageError, match="does not respond"):
        manager.upload([manager.write(1, [b"value"])])
    assert retry_timeouts == [expected_seconds]


def test_store_spills_beyond_its_limit_and_evicts_nothing(tmp_path):
    values = {f"key-{index}": bytes([index]) * MEBIBYTE for index in range(12)}
    with Builtin(tmp_path, "--memory=4MB") as server, connect_store(server.port) as store:
        memory_path = Path(get_directory_path(store.directory_name))
        for _ in range(2):  # the second iteration shows that deleting frees the space
            store.put_many(values)
            assert [len(list(path.glob("okey*"))) for path in (memory_path, memory_path / "disk")] == [4, 8]
            assert store.get_many(list(values)) == values
            store.delete_many(values)


@pytest.mark.parametrize(
    ("signal_number", "key", "is_retained"),
    [
        (signal.SIGTERM, create_object_key("cluster", 1), True),
        (signal.SIGTERM, get_lease_key("cluster"), False),
        (signal.SIGINT, create_object_key("cluster", 1), False),
    ],
    ids=["sigterm-with-object", "sigterm-without-object", "sigint"],
)
def test_only_sigterm_retains_the_objects_of_a_running_cluster(signal_number, key, is_retained, tmp_path):
    with Builtin(tmp_path) as server, connect_store(server.port) as store:
        store.put(key, b"value")
        server.process.send_signal(signal_number)
        assert server.process.wait(30) == 0
        assert os.path.exists(get_directory_path(store.directory_name)) == is_retained
        server.start()
        assert store.list() == [key] * is_retained


def test_cluster_runs_new_tasks_after_its_store_directory_is_deleted():
    existing_paths = set(Path("/dev/shm").iterdir())
    with SchedulerClusterCombo(2) as cluster, Client(cluster.get_address()) as client:
        argument = b"a" * MEBIBYTE
        future = client.submit(bytes.upper, argument)
        assert future.result(30) == argument.upper()
        new_paths = set(Path("/dev/shm").iterdir()) - existing_paths
        (memory_path,) = [path for path in new_paths if any(path.glob("oscaler.*")) and "-local-" in path.name]
        spill_path = (memory_path / "disk").resolve()
        shutil.rmtree(memory_path)
        arguments = [bytes([letter]) * MEBIBYTE for letter in b"bcde"]
        assert client.map(bytes.upper, arguments) == [argument.upper() for argument in arguments]
    assert (memory_path.exists(), spill_path.exists()) == (False, False)

"""Servers that are restarting, dead, unresponsive or full."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from scaler.errors import StorageError
from scaler.storage import open_store
from tests.servers.stores import STORE_SERVERS, Memcached, Redis
from tests.storage.helpers import add_url_options, run_script

STORE_TYPES = ["redis", "memcached", "s3"]
FAILURE_TIMEOUT_SECONDS = 10


def assert_all_calls_fail(store):
    calls = [
        lambda: store.put("key", b"value"),
        lambda: store.put("key", bytes(6 << 20)),
        lambda: store.get("key"),
        lambda: store.get_many([str(index) for index in range(1000)]),
        lambda: store.delete("key"),
        store.list,
    ]
    with ThreadPoolExecutor(len(calls)) as executor:
        errors = [future.exception(FAILURE_TIMEOUT_SECONDS) for future in [executor.submit(call) for call in calls]]
    assert [type(error) for error in errors] == [StorageError] * len(calls)


@pytest.mark.parametrize("store_type", STORE_TYPES)
def test_write_is_retried_during_a_server_restart(store_type, tmp_path):
    with (
        STORE_SERVERS[store_type](tmp_path) as server,
        open_store(server.url) as store,
        ThreadPoolExecutor() as executor,
    ):
        server.kill()
        with socket.create_server(("127.0.0.1", server.port)) as fake_server:
            write_future = executor.submit(store.put, "key", b"value")
            fake_server.accept()[0].close()  # The write has now failed at least once.
        server.start()
        write_future.result()
        assert store.get("key") == b"value"


@pytest.mark.parametrize("store_type", STORE_TYPES)
def test_calls_to_an_unresponsive_or_dead_server_time_out(store_type, tmp_path):
    with STORE_SERVERS[store_type](tmp_path) as server:
        url = add_url_options(server.url, timeout_seconds=1, retry_seconds=0.1)
        with open_store(url) as store:
            with server.suspend():
                assert_all_calls_fail(store)
            store.put("other", b"not a stale response")
            assert store.get("other") == b"not a stale response"
            server.kill()
            assert_all_calls_fail(store)
        with pytest.raises(StorageError, match=rf"{server.port}.*Check"):
            open_store(url)


@pytest.mark.parametrize(
    ("server_class", "arguments"), [(Redis, ["--maxmemory", "32mb"]), (Memcached, ["-m", "32", "-M"])]
)
def test_write_rejected_by_a_full_server_frees_its_chunks(server_class, arguments, tmp_path):
    with server_class(tmp_path, *arguments) as server, open_store(server.url) as store:
        store.put("existing", bytes(10 << 20))
        with pytest.raises(StorageError, match="memory"):
            store.put("rejected", bytes(30 << 20))
        assert store.list() == ["existing"]
        store.put("small", bytes(5 << 20))
        assert len(store.get("existing")) == 10 << 20


def test_full_redis_still_deletes(tmp_path):
    with (
        Redis(tmp_path) as server,
        open_store(server.url) as store,
        redis.Redis("127.0.0.1", server.port) as native_client,
    ):
        store.put("key", bytes(5 << 20))
        native_client.config_set("maxmemory", 1)
        with pytest.raises(StorageError, match="maxmemory"):
            store.put("other", b"")
        store.delete("key")
        assert native_client.dbsize() == 0


def test_value_larger_than_memcached_is_rejected_without_evictions(tmp_path):
    with Memcached(tmp_path, "-m", 8) as server, open_store(server.url) as store:
        store.put("existing", bytes(900_000))
        with pytest.raises(StorageError, match="larger -m"):
            store.put("key", bytes(9 << 20))
        assert store.list() == ["existing"]


WRITE_BEYOND_FILE_SIZE_LIMIT = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
try:
    open_store(sys.argv[1]).put("key", bytes(2 << 20))
except Exception as error:
    print(type(error).__name__)
"""


def test_failed_file_write_raises_and_leaves_no_temporary_file(tmp_path):
    with run_script(WRITE_BEYOND_FILE_SIZE_LIMIT, tmp_path.as_uri()) as writer:
        assert writer.stdout.read() == "StorageError\n"
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == []

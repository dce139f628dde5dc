"""What each adapter writes to its server, checked with the server's native client library."""

import os
import stat
from contextlib import closing

import pymemcache
import pytest
import redis
from obstore.store import S3Store

from scaler.errors import StorageError
from scaler.storage import open_store
from scaler.storage.adapters.chunked import Manifest
from scaler.storage.adapters.file import TEMPORARY_DIRECTORY
from scaler.storage.adapters.memcached import ListingClient
from tests.servers.slow_link import SlowLink
from tests.servers.stores import STORE_SERVERS, Memcached, Minio, Redis
from tests.storage.helpers import add_url_options

LARGE_VALUE = bytes(range(251)) * 25_000


class ListingRedis(redis.Redis):
    def list_names(self, prefix):
        return [name.decode() for name in self.keys(prefix + "*")]


@pytest.fixture(params=["redis", "memcached"])
def chunked_server(request, tmp_path):
    """A dedicated server, a store on it, and a native client."""
    with STORE_SERVERS[request.param](tmp_path) as server, open_store(server.url) as store:
        address = ("127.0.0.1", server.port)
        native_client = (
            ListingRedis(*address) if request.param == "redis" else ListingClient(address, default_noreply=False)
        )
        with closing(native_client):
            yield server, store, native_client


@pytest.mark.parametrize(
    "corrupt",
    [
        lambda native_client, name: native_client.delete(name),
        lambda native_client, name: native_client.set(name, b"short"),
    ],
)
def test_lost_chunk_is_a_missing_key(chunked_server, corrupt):
    _, store, native_client = chunked_server
    store.put("corrupted", LARGE_VALUE)
    corrupt(native_client, sorted(native_client.list_names("scaler:#"))[1])
    store.put("intact", LARGE_VALUE)
    with pytest.raises(KeyError):
        store.get("corrupted")
    assert store.get_many(["corrupted", "intact"]) == {"intact": LARGE_VALUE}


def test_corrupt_manifest_is_a_missing_key(chunked_server):
    _, store, native_client = chunked_server
    for manifest in [Manifest(bytes(16), 1 << 62, 1), Manifest(bytes(16), 5, 0), Manifest(bytes(16), 5, 5)]:
        native_client.set("scaler:key", manifest.pack("key"))
        assert store.get_many(["key"]) == {}
        store.delete("key")


def test_read_is_retried_after_a_concurrent_overwrite(chunked_server, monkeypatch):
    server, store, _ = chunked_server
    store.put("key", LARGE_VALUE)
    read_items = store._read_items

    def read_then_overwrite(names):
        monkeypatch.undo()
        items = read_items(names)
        with open_store(server.url) as writer:
            writer.put("key", LARGE_VALUE[1:])
        return items

    monkeypatch.setattr(store, "_read_items", read_then_overwrite)
    assert store.get("key") == LARGE_VALUE[1:]


def test_write_retried_after_a_lost_response_keeps_its_chunks(chunked_server, monkeypatch):
    _, store, _ = chunked_server
    write_roots = store._write_roots
    monkeypatch.setattr(store, "_write_roots", lambda *arguments: [write_roots(*arguments) for _ in range(2)][-1])
    store.put("key", LARGE_VALUE)
    assert store.get("key") == LARGE_VALUE


def test_only_prefixed_items_are_modified_and_none_leaks(chunked_server):
    server, store, native_client = chunked_server
    native_client.set("key", b"unrelated")
    with open_store(add_url_options(server.url, prefix="scaler:other")) as other_store:
        other_store.put("key", b"other_store")
        initial_names = set(native_client.list_names(""))
        for value in [LARGE_VALUE, LARGE_VALUE[1:], b"small"]:
            store.put_many({"key": value, "long" * 99: value})
            assert all(name.startswith("scaler:") for name in set(native_client.list_names("")) - initial_names)
        store.delete_many(store.list())
        assert set(native_client.list_names("")) == initial_names
        assert (native_client.get("key"), other_store.get("key")) == (b"unrelated", b"other_store")


def test_batch_takes_few_round_trips(chunked_server):
    server, _, _ = chunked_server
    values = {str(index): b"value" for index in range(100)}
    with SlowLink(server.port) as link, open_store(server.get_proxy_url(link.port)) as store:
        link.round_trip_count = 0
        store.put_many(values)
        assert store.get_many(list(values)) == values
        store.delete_many(values)
        assert link.round_trip_count <= 8


def test_only_uncommitted_redis_chunks_have_a_ttl(tmp_path, monkeypatch):
    with (
        Redis(tmp_path) as server,
        open_store(server.url) as store,
        ListingRedis("127.0.0.1", server.port) as native_client,
    ):
        store.put("committed", LARGE_VALUE)
        committed = set(native_client.list_names(""))
        monkeypatch.setattr(store, "_write_roots", lambda *_: [])
        store.put("uncommitted", LARGE_VALUE)
        assert {native_client.ttl(name) for name in committed} == {-1}
        assert {native_client.ttl(name) > 0 for name in set(native_client.list_names("")) - committed} == {True}


def test_value_larger_than_the_redis_item_limit(tmp_path):
    value = bytes(range(251)) * 2_140_000
    assert len(value) > 512 << 20
    with Redis(tmp_path) as server, open_store(server.url) as store:
        store.put("key", value)
        stored_value = store.get("key")
        is_intact = len(stored_value) == len(value) and value.startswith(stored_value)
    assert is_intact


def test_memcached_with_a_lowered_item_limit(tmp_path):
    with Memcached(tmp_path, "-I", "64k", "-o", "slab_chunk_max=16384") as server, open_store(server.url) as store:
        with closing(pymemcache.Client(("127.0.0.1", server.port))) as native_client:
            assert native_client.stats("settings")[b"item_size_max"] == 64 << 10
        store.put("key", LARGE_VALUE)
        assert store.get("key") == LARGE_VALUE


def test_memcached_with_listing_disabled_raises_storage_error(tmp_path):
    with Memcached(tmp_path, "-X") as server, open_store(server.url) as store:
        store.put("key", b"value")
        with pytest.raises(StorageError, match="does not list its keys"):
            store.list()


def test_s3_modifies_only_objects_under_its_prefix(get_shared_server, prefix):
    server = get_shared_server("s3")
    settings = {"access_key_id": Minio.KEY_ID, "secret_access_key": Minio.SECRET, "endpoint": server.endpoint}
    native_client = S3Store(Minio.BUCKET, prefix=prefix, client_options={"allow_http": True}, **settings)
    unrelated = ["ours-not/key.scaler", "ours/notes.txt"]
    for path in unrelated:
        native_client.put(path, b"unrelated")
    with open_store(server.url.replace("/scaler?", f"/{prefix}ours?")) as store:
        store.put("../ours-not/key", b"value")
        assert store.list() == ["../ours-not/key"]
        store.delete_many(store.list())
    assert sorted(entry["path"] for entry in native_client.list().collect()) == unrelated


def test_s3_key_that_is_too_long(get_shared_server):
    with open_store(get_shared_server("s3").url) as store:
        with pytest.raises(StorageError, match="too long"):
            store.put("k" * 1024, b"")
        store.delete("k" * 1024)
        assert store.get_many(["k" * 1024]) == {}


def test_files_are_owner_only_and_inside_the_directory(tmp_path):
    directory = tmp_path / "a directory"
    with open_store(directory.as_uri()) as store:
        store.put_many(dict.fromkeys(["../outside", str(tmp_path / "outside"), "long" * 200], b"value"))
    assert list(tmp_path.iterdir()) == [directory]
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in tmp_path.rglob("*")} == {0}


@pytest.mark.parametrize(("file_system", "expected_sizes"), [("ext4", []), ("lustre", [5]), ("nfs4", [5])])
def test_write_to_a_network_file_system_is_flushed(file_system, expected_sizes, tmp_path, monkeypatch):
    (mount_table := tmp_path / "mounts").write_text(f"none / ext4 rw\nnone {tmp_path}/a\\040b {file_system} rw\n")
    monkeypatch.setattr("scaler.storage.adapters.file.MOUNT_TABLE", mount_table)
    flushed_sizes = []
    monkeypatch.setattr(os, "fsync", lambda file: flushed_sizes.append(os.fstat(file.fileno()).st_size))
    with open_store((tmp_path / "a b" / "objects").as_uri()) as store:
        store.put("key", b"value")
    assert flushed_sizes == expected_sizes


def test_file_store_removes_only_expired_temporary_files(tmp_path):
    (tmp_path / TEMPORARY_DIRECTORY).mkdir()
    unrelated, recent, expired = (
        tmp_path / path for path in ["notes", f"{TEMPORARY_DIRECTORY}/1", f"{TEMPORARY_DIRECTORY}/2"]
    )
    for path in [unrelated, recent, expired]:
        path.touch()
    for path in [unrelated, expired]:
        os.utime(path, (0, 0))
    with open_store(tmp_path.as_uri()) as store:
        assert store.list() == []
        store.delete("notes")
    assert [path.exists() for path in [unrelated, recent, expired]] == [True, True, False]

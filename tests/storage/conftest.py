import tempfile
import uuid
from contextlib import ExitStack, closing
from functools import cache

import pytest

from scaler import system
from scaler.protocol.values import StoreAccess
from scaler.storage.adapters.file import FileStore
from scaler.storage.object_manager import ObjectManager
from scaler.transport.address import Address
from tests.servers.stores import STORE_SERVERS, RedisWithTls


@pytest.fixture(scope="session")
def get_shared_server(tmp_path_factory):
    """A function from a store type to a running server. Tests share the server, and must not stop or reconfigure it."""
    server_classes = {**STORE_SERVERS, "rediss": RedisWithTls}
    with ExitStack() as servers:
        yield cache(lambda name: servers.enter_context(server_classes[name](tmp_path_factory.mktemp(name))))


@pytest.fixture
def prefix():
    """A unique key prefix, which isolates a test on a shared server."""
    return f"{uuid.uuid4().hex}/"


@pytest.fixture(autouse=True)
def _disable_cloud_metadata(monkeypatch):
    """Point the metadata endpoint, which an S3 client without credentials queries, at a closed loopback port."""
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", "http://127.0.0.1:1")


@pytest.fixture
def private_shared_memory(tmp_path, monkeypatch):
    """A replacement for /dev/shm in this process only, so that its subprocesses appear to be on another machine."""
    (directory := tmp_path / "shared-memory").mkdir()
    monkeypatch.setattr(system, "get_shared_memory_directory", lambda: str(directory))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return directory


@pytest.fixture
def file_store_url(tmp_path):
    return (tmp_path / "store").as_uri()


@pytest.fixture
def open_manager(file_store_url, private_shared_memory):
    """A function that opens an object manager. Each `host` is a cluster id, and so has its own node cache."""
    with ExitStack() as managers:

        def open_manager(host, cache_bytes=None):
            access, unused_address = StoreAccess(file_store_url, "", "off"), Address("127.0.0.1", 1)
            manager = ObjectManager.connect(host, access, unused_address, "a token", cache_bytes=cache_bytes)
            return managers.enter_context(closing(manager))

        yield open_manager


@pytest.fixture
def upload_values(open_manager):
    """A function that writes and uploads `values` from another host, and returns a `Stored` for each."""
    writer = open_manager("writer")

    def upload_values(*values):
        objects = [writer.write(1, [value]) for value in values]
        writer.start_upload(objects).result(30)
        return objects

    return upload_values


@pytest.fixture
def requested_keys(monkeypatch):
    """The keys read from any file store, in order."""
    keys, get_value = [], FileStore.get
    monkeypatch.setattr(FileStore, "get", lambda store, key: keys.append(key) or get_value(store, key))
    return keys

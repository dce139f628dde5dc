"""The contract of every store. Adding a server to `STORE_SERVERS` runs these tests against it."""

import array
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from scaler.errors import MissingObjects
from scaler.storage import open_store
from scaler.storage.adapters.chunked import MANIFEST_MAGIC, Manifest
from scaler.storage.envelope import Envelope
from tests.servers.slow_link import SlowLink
from tests.servers.stores import STORE_SERVERS, FileServer
from tests.storage.helpers import MEBIBYTE, run_script

LARGE_BYTES = 6 * MEBIBYTE  # several chunks or parts on every store that has them

SPECIAL_KEYS = [
    *["*", "?", "[a]", "a", "A", "\\", "\\*", "{a}", "%", "%2F", "%41", "+", "#", "a#", "=&", "<&>", "~", ":"],
    *["/", "//", "a/", "a/b", "a//b", "a/b/c", "/etc/passwd", ".", "..", "../a", "a/../../b", ".hidden"],
    *[" ", "a b", " a", "a ", "\t", "a\r\nget a", "\0", "a.scaler", "a.more/b", ".scaler-drafts"],
    *["é", "e\N{COMBINING ACUTE ACCENT}", "ключ/値", "\N{SNAKE}"],
    *["k" * 200, "k" * 251, "k" * 251 + "a", "k" * 700, "é" * 120],
]


@pytest.fixture(params=[*STORE_SERVERS, "rediss"])
def server(request, get_shared_server):
    return get_shared_server(request.param)


@pytest.fixture
def store(server, prefix):
    with open_store(server.url) as store:
        yield store
        store.delete_many(store.list(prefix))


def generate_bytes(byte_count):
    """Return `byte_count` bytes of a repeated random block, whose odd length makes all chunks differ."""
    block = random.Random(byte_count).randbytes(min(byte_count, 65_537) or 1)
    return (block * (byte_count // len(block) + 1))[:byte_count]


def assert_not_torn(value):
    """Assert that `value` comes from a single write. Each writer repeats one byte, which determines the length."""
    value = bytes(value)
    is_consistent = value == value[:1] * (LARGE_BYTES + value[0] if value[0] else 10)
    assert is_consistent


def test_value_is_put_replaced_and_deleted(store, prefix):
    key = prefix + "key"
    for value in [b"first", generate_bytes(LARGE_BYTES), b"", generate_bytes(LARGE_BYTES + 1), b"last"]:
        store.put(key, value)
        assert bytes(store.get(key)) == value
        assert store.list(prefix) == [key]
    store.delete(key)
    store.delete(key)
    assert store.list(prefix) == []
    with pytest.raises(KeyError, match=key):
        store.get(key)


def test_another_connection_sees_the_value(server, store, prefix):
    store.put(prefix + "key", b"value")
    with open_store(server.url) as other:
        assert other.get(prefix + "key") == b"value"


@pytest.mark.parametrize("byte_count", [24, LARGE_BYTES])
def test_any_contiguous_buffer_is_a_value(store, prefix, byte_count):
    data = generate_bytes(byte_count)
    for value in [bytearray(data), memoryview(b"ab" + data)[2:], memoryview(array.array("d", data))]:
        store.put(prefix + "key", value)
        assert bytes(store.get(prefix + "key")) == data


def test_put_copies_the_buffer(store, prefix):
    buffer = bytearray(b"before")
    store.put(prefix + "key", buffer)
    buffer[:] = b"after!"
    assert store.get(prefix + "key") == b"before"


def test_value_that_resembles_a_manifest_round_trips(store, prefix):
    values = {prefix + "magic": MANIFEST_MAGIC, prefix + "manifest": Manifest(bytes(16), 9, 3).pack("key")}
    store.put_many(values)
    assert store.get_many(list(values)) == values


def test_sizes_around_each_limit(store, prefix):
    limits = [MEBIBYTE - 512, MEBIBYTE, 2 * MEBIBYTE - 1024, 5 * MEBIBYTE]
    values = {f"{prefix}{limit + excess}": generate_bytes(limit + excess) for limit in limits for excess in (0, 1)}
    store.put_many(values)
    stored_values = store.get_many(list(values))
    assert [key for key in values if bytes(stored_values[key]) != values[key]] == []


def test_value_larger_than_one_request_round_trips(store, prefix):
    value = generate_bytes(20 * MEBIBYTE + 3)
    store.put(prefix + "key", value)
    assert bytes(store.get(prefix + "key")) == value


@pytest.mark.parametrize("is_prefixed", [True, False])
def test_keys_with_special_characters_do_not_collide(store, prefix, is_prefixed):
    key_prefix = prefix if is_prefixed else ""
    values = {key_prefix + key: f"value {index}".encode() for index, key in enumerate(["", *SPECIAL_KEYS])}
    store.put_many(values)
    assert store.get_many(list(values)) == values
    assert store.list(key_prefix) == sorted(values)
    store.delete_many(values)
    assert store.list(key_prefix) == []


def test_list_prefix_is_not_a_pattern(store, prefix):
    keys = [prefix + key for key in SPECIAL_KEYS]
    store.put_many(dict.fromkeys(keys, b""))
    for suffix in [*"*?[\\a/.%ék", "[a]", "a/", "a/b", "a//", "../", "ключ/", "k" * 251, "nothing"]:
        assert store.list(prefix + suffix) == sorted(key for key in keys if key.startswith(prefix + suffix)), suffix


def test_listing_of_several_pages(store, prefix):
    keys = [f"{prefix}{index:04}" for index in range(1100)]
    store.put_many(dict.fromkeys(keys, b""))
    assert store.list(prefix) == keys
    assert store.list(prefix + "10") == keys[1000:]
    store.delete_many(iter(keys))
    assert store.list(prefix) == []


def test_batches_skip_missing_keys_and_may_be_empty(store, prefix):
    one, two, missing = (prefix + name for name in ["one", "two", "missing"])
    store.put_many({})
    store.delete_many([])
    assert store.get_many([]) == {}
    store.put_many({one: b"1", two: b""})
    assert store.get_many([one, missing, two, one]) == {one: b"1", two: b""}
    store.delete_many([one, missing, one])
    assert store.list(prefix) == [two]


def test_concurrent_writes_and_listings_of_different_keys(store, prefix):
    def write_and_read(index):
        key = f"{prefix}{index:02}"
        store.put(key, generate_bytes(index * 999))
        return bytes(store.get(key)) == generate_bytes(index * 999) and (index % 16 or key in store.list(prefix))

    with ThreadPoolExecutor(8) as executor:
        assert all(executor.map(write_and_read, range(64)))
    assert len(store.list(prefix)) == 64


def test_concurrent_writes_to_one_key_are_atomic(store, prefix):
    key = prefix + "key"
    store.put(key, bytes(10))
    barrier = threading.Barrier(4)

    def overwrite(fill_byte):
        barrier.wait()
        for _ in range(3):
            store.put(key, bytes([fill_byte]) * (LARGE_BYTES + fill_byte))
            store.put(key, bytes(10))

    with ThreadPoolExecutor(3) as executor:
        writers = [executor.submit(overwrite, fill_byte) for fill_byte in (1, 2, 3)]
        barrier.wait()
        while not all(writer.done() for writer in writers):
            assert_not_torn(store.get(key))
    assert [writer.result() for writer in writers] == [None] * 3
    assert store.get(key) == bytes(10)


WRITE_LARGE_VALUE = f"open_store(sys.argv[1]).put(sys.argv[2], b'x' * {3 * LARGE_BYTES})"

SET_FATAL_FILE_SIZE_LIMIT = f"""
import resource, signal
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, ({2 * LARGE_BYTES}, {2 * LARGE_BYTES}))
"""


def kill_writer_mid_write(server, key):
    if isinstance(server, FileServer):
        with run_script(SET_FATAL_FILE_SIZE_LIMIT + WRITE_LARGE_VALUE, server.url, key) as writer:
            assert writer.wait() == -signal.SIGXFSZ
    else:
        link = SlowLink(server.port, upload_limit_bytes=2 * LARGE_BYTES)
        with link, run_script(WRITE_LARGE_VALUE, server.get_proxy_url(link.port), key):
            assert link.upload_limit_reached.wait(60)


def test_killed_writer_leaves_the_old_value_or_none(server, store, prefix):
    existing_key, new_key = prefix + "existing", prefix + "new"
    store.put(existing_key, generate_bytes(LARGE_BYTES))
    with ThreadPoolExecutor() as executor:
        list(executor.map(kill_writer_mid_write, [server] * 2, [existing_key, new_key]))
    assert bytes(store.get(existing_key)) == generate_bytes(LARGE_BYTES)
    assert store.get_many([new_key]) == {}
    assert store.list(prefix) == [existing_key]


def test_encrypted_object_is_valid_only_under_its_own_key(store, prefix):
    envelope = Envelope("zstd", "a token for this test")
    store.put(prefix + "a", envelope.wrap_object(prefix + "a", b"secret"))
    store.put(prefix + "b", store.get(prefix + "a"))
    assert envelope.unwrap_object(prefix + "a", store.get(prefix + "a")) == b"secret"
    with pytest.raises(MissingObjects):
        envelope.unwrap_object(prefix + "b", store.get(prefix + "b"))

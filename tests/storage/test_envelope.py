import hmac
import random
from compression import zstd
from contextlib import suppress

import pytest
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from hypothesis import given, seed, settings, strategies

from scaler.errors import ConfigurationError, MissingObjects
from scaler.storage import open_store
from scaler.storage.envelope import HEADER, MAGIC, SEGMENT_BYTES, TAG_BYTES, Envelope, Header
from scaler.system.memory import allocate_buffer
from tests.servers.slow_link import SlowLink

TOKEN = "a token for these tests"
TEXT = b"".join(b"row %d, price %d\n" % (index, index * 7 % 1000) for index in range(200_000))
RANDOM_BYTES = random.Random(0).randbytes(len(TEXT))
LOW_BANDWIDTH, HIGH_BANDWIDTH = 12.5e6, 2e9

# Written by an earlier release, which compressed with the zstandard package. Never regenerate them.
RELEASED_COMPRESSED_OBJECT = bytes.fromhex(
    "53434c520101000000000000000f4240000000000000007300000000000000004915fde51debcc90472f2202912f82682681cd49b53d61a0"
    "bba2e0bb7c3fefe7320b656e202e8e0d0c468b8aee7f6754a8c456d16691f700cbe2f797288f9e37be531e646dab7a77c5b59be8a82756c9"
    "0e732790ce331ce1e5b2cd7d8703e0cb81ee370a5156de66cf8ca0a90ee378796e38255be85be0dc0f1d0488691b8da94869a28c5ea35e12"
    "fc7b277100b95a43d6854784c042066b8f9cf0101851461f0ee600"
)
RELEASED_UNCOMPRESSED_OBJECT = bytes.fromhex(
    "53434c5201000000000000000000000900000000000000090000000000000000280954816309931387a91504d8cfb094780c1916b41a7579"
    "d1d953f634c8ba525d03497b3aae48fc2edae2889d134dc7ee93fe3d888eb0978c"
)

with_each_compression = pytest.mark.parametrize("compression", ["off", "zstd"])
fuzz_settings = settings(max_examples=200, deadline=None, database=None)


def assert_rejected(envelope, stored, key="key", reason=None):
    with pytest.raises(MissingObjects, match=reason):
        envelope.unwrap_object(key, stored)


def is_compressed(envelope, data):
    """Assert that `data` round-trips through `envelope`, and return whether it was stored compressed."""
    stored = envelope.wrap_object("key", data)
    assert bytes(envelope.unwrap_object("key", stored)) == data
    return Header.parse(stored).is_compressed


def create_envelope(bytes_per_second, compression="auto"):
    """Return an envelope with `compression` that has measured a bandwidth of `bytes_per_second`."""
    envelope = Envelope(compression, TOKEN)
    envelope.record_transfer(10_000_000, 10_000_000 / bytes_per_second)
    return envelope


@with_each_compression
@pytest.mark.parametrize("byte_count", [0, 1, SEGMENT_BYTES - 1, SEGMENT_BYTES, SEGMENT_BYTES + 1, len(RANDOM_BYTES)])
def test_round_trip_between_envelopes_with_the_same_token(compression, byte_count):
    stored = Envelope(compression, TOKEN).wrap_object("ключ", RANDOM_BYTES[:byte_count])
    assert bytes(Envelope("auto", TOKEN).unwrap_object("ключ", bytes(stored))) == RANDOM_BYTES[:byte_count]


def test_object_larger_than_four_gibibytes(monkeypatch):
    offsets = [0, (1 << 31) - 1, 1 << 31, (1 << 32) - 1, 1 << 32]
    data = allocate_buffer(offsets[-1] + 1)
    for byte, offset in enumerate(offsets, 1):
        data[offset] = byte
    # Untouched pages use no memory, and the plaintext overwrites the ciphertext in one buffer: 4 GiB instead of 12.
    memory = allocate_buffer(len(data) + 4 * SEGMENT_BYTES)
    buffer_offsets = iter([2 * SEGMENT_BYTES, 0])
    monkeypatch.setattr(
        "scaler.storage.envelope.allocate_buffer", lambda byte_count: memory[next(buffer_offsets) :][:byte_count]
    )
    envelope = Envelope("off", TOKEN)
    unwrapped = envelope.unwrap_object("key", envelope.wrap_object("key", data))
    assert (len(unwrapped), [unwrapped[offset] for offset in offsets]) == (len(data), [1, 2, 3, 4, 5])


def test_format_is_as_documented():
    stored = bytes(Envelope("zstd", TOKEN).wrap_object("key", TEXT[:1000]))
    assert stored[:32] == b"SCLR\1\1\0\0" + (1000).to_bytes(8) + (len(stored) - 80).to_bytes(8) + bytes(8)
    secret = hmac.digest(TOKEN.encode(), b"scaler objects", "sha256")
    payload = AESGCM(hmac.digest(secret, stored[32:64], "sha256")).decrypt(bytes(12), stored[64:], stored[:64] + b"key")
    assert zstd.decompress(payload) == TEXT[:1000]


def test_objects_stored_by_an_earlier_release_open():
    envelope = Envelope("auto", TOKEN)
    assert Header.parse(RELEASED_COMPRESSED_OBJECT).is_compressed
    assert bytes(envelope.unwrap_object("key", RELEASED_COMPRESSED_OBJECT)) == b"0123456789" * 100_000
    assert bytes(envelope.unwrap_object("key", RELEASED_UNCOMPRESSED_OBJECT)) == b"some data"


def test_encryption_hides_the_data_and_is_randomized():
    first, second = (bytes(Envelope("off", TOKEN).wrap_object("key", b"secret" * 10)) for _ in range(2))
    assert b"secret" not in first
    assert first[HEADER.size :] != second[HEADER.size :]


@with_each_compression
@pytest.mark.parametrize("data", [b"", b"some data"])
def test_every_bit_flip_and_length_change_is_rejected(compression, data):
    envelope = Envelope(compression, TOKEN)
    stored = bytes(envelope.wrap_object("key", data))
    for bit in range(8 * len(stored)):
        assert_rejected(envelope, (int.from_bytes(stored) ^ 1 << bit).to_bytes(len(stored)))
    for length in range(len(stored)):
        assert_rejected(envelope, stored[:length])
    assert_rejected(envelope, stored + b"\0")
    assert_rejected(envelope, stored, key="other", reason="another key")


def test_reordered_dropped_or_substituted_segments_are_rejected():
    envelope = Envelope("off", TOKEN)
    stored, other_stored = (bytes(envelope.wrap_object("key", bytes(2 * SEGMENT_BYTES))) for _ in range(2))
    segment_boundary = HEADER.size + SEGMENT_BYTES + TAG_BYTES
    header, first, second = stored[: HEADER.size], stored[HEADER.size : segment_boundary], stored[segment_boundary:]
    truncated_header = Header.parse(stored)._replace(object_bytes=SEGMENT_BYTES, payload_bytes=SEGMENT_BYTES).pack()
    for forged in [header + second + first, truncated_header + first, header + first + other_stored[segment_boundary:]]:
        assert_rejected(envelope, forged, reason="altered")


def test_wrong_token_magic_or_version_is_named_in_the_error():
    envelope = Envelope("off", TOKEN)
    assert_rejected(envelope, Envelope("off", "other").wrap_object("key", b"data"), reason="another token")
    assert_rejected(envelope, b"\x80\x05a pickle" * 10, reason="no Scaler header")
    assert_rejected(envelope, MAGIC + b"\2" + bytes(99), reason="version 2")


sizes = strategies.integers(0, 40) | strategies.integers(0, 2**64 - 1)
almost_valid_objects = strategies.builds(
    lambda header, body: header.pack() + body,
    strategies.builds(Header, strategies.booleans(), sizes, sizes, strategies.binary(max_size=32)),
    strategies.binary(max_size=56),
)


@seed(4)
@fuzz_settings
@given(strategies.binary() | strategies.binary(min_size=59).map((MAGIC + b"\1").__add__) | almost_valid_objects)
def test_fuzzed_bytes_are_rejected_and_parsed_headers_round_trip(stored):
    with suppress(ValueError):
        header = Header.parse(stored)
        assert (header.pack(), header.stored_bytes) == (stored[: HEADER.size], len(stored))
    assert_rejected(Envelope("off", TOKEN), stored)


@seed(4)
@fuzz_settings
@given(strategies.binary(max_size=40), sizes, strategies.binary(max_size=32))
def test_fuzzed_header_with_a_valid_length_parses_but_is_rejected(payload, object_bytes, salt):
    header = Header(True, object_bytes, len(payload), salt.ljust(32))
    stored = header.pack() + payload + bytes(TAG_BYTES)
    assert Header.parse(stored) == header
    assert_rejected(Envelope("off", TOKEN), stored)


def test_unknown_compression_is_rejected():
    with pytest.raises(ConfigurationError, match="auto, off, zstd"):
        Envelope("gzip", TOKEN)


def test_auto_compresses_only_compressible_data_on_a_slow_link():
    assert is_compressed(create_envelope(LOW_BANDWIDTH), TEXT)
    assert is_compressed(create_envelope(LOW_BANDWIDTH), TEXT[:20_000])
    assert is_compressed(create_envelope(LOW_BANDWIDTH), RANDOM_BYTES[:200_000] + TEXT)
    assert not is_compressed(create_envelope(LOW_BANDWIDTH), TEXT[:200_000] + RANDOM_BYTES)
    assert not is_compressed(create_envelope(LOW_BANDWIDTH), RANDOM_BYTES)
    assert not is_compressed(create_envelope(HIGH_BANDWIDTH), TEXT)
    assert not is_compressed(Envelope("auto", TOKEN), TEXT)


def test_off_and_zstd_ignore_the_bandwidth():
    assert not is_compressed(create_envelope(LOW_BANDWIDTH, "off"), TEXT)
    assert is_compressed(create_envelope(HIGH_BANDWIDTH, "zstd"), RANDOM_BYTES)


def test_latency_is_excluded_from_the_bandwidth_estimate():
    envelope = Envelope("auto", TOKEN)
    envelope.record_transfer(100, 0.02)
    envelope.record_transfer(20_000, 0.02)
    assert not is_compressed(envelope, TEXT)
    envelope.record_transfer(4_000_000, 0.03)
    assert not is_compressed(envelope, TEXT)


def test_auto_adapts_to_a_bandwidth_change():
    envelope = create_envelope(LOW_BANDWIDTH)
    for _ in range(16):
        envelope.record_transfer(1_000_000, 1_000_000 / HIGH_BANDWIDTH)
    assert not is_compressed(envelope, TEXT)


def test_link_is_probed_once_and_only_for_a_large_compressible_object(get_shared_server):
    server = get_shared_server("redis")
    with SlowLink(server.port, LOW_BANDWIDTH / 4) as link, open_store(server.get_proxy_url(link.port)) as store:
        envelope = Envelope("auto", TOKEN, store)
        link.uploaded_bytes = 0
        assert not is_compressed(envelope, RANDOM_BYTES)
        assert not is_compressed(envelope, TEXT[:100_000])
        assert link.uploaded_bytes == 0
        assert is_compressed(envelope, TEXT)
        probe_bytes = link.uploaded_bytes
        assert is_compressed(envelope, TEXT)
        assert link.uploaded_bytes == probe_bytes < len(TEXT) / 20
        assert store.list("key") == []

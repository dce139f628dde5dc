import random

import pytest

from scaler.storage.compression import compress, decompress, decompress_into

BLOCK_BYTES = 2**17
FRAME = compress(b"abcd")
INVALID_FRAMES = {
    "too short": compress(b"abc"),
    "too long": compress(b"abcde"),
    "many blocks too long": compress(bytes(10 * BLOCK_BYTES)),
    "not a frame": b"not a frame",
    "empty": b"",
    "truncated": FRAME[:-1],
    "trailing byte": FRAME + b"\0",
    "two frames": FRAME + FRAME,
}


@pytest.mark.parametrize("byte_count", [0, 1, BLOCK_BYTES - 1, BLOCK_BYTES, BLOCK_BYTES + 1, 4 * BLOCK_BYTES])
@pytest.mark.parametrize("make_data", [bytes, random.Random(0).randbytes], ids=["zeros", "random"])
def test_round_trip_at_block_boundaries(make_data, byte_count, monkeypatch):
    monkeypatch.setattr("scaler.storage.compression.DECOMPRESSION_BLOCK_BYTES", BLOCK_BYTES)
    data, target = make_data(byte_count), bytearray(b"?" * byte_count)
    decompress_into(compress(data), memoryview(target))
    assert target == data
    assert decompress(compress(data), byte_count) == data


@pytest.mark.parametrize("compressed", INVALID_FRAMES.values(), ids=INVALID_FRAMES)
def test_input_must_be_one_frame_of_the_stated_size(compressed):
    with pytest.raises(ValueError, match="decompress"):
        decompress(compressed, 4)
    with pytest.raises(ValueError, match="decompress"):
        decompress_into(compressed, memoryview(bytearray(4)))

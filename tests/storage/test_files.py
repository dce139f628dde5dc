import os
import random

import pytest

from scaler import system
from scaler.storage.local import files
from scaler.storage.local.directory import StoreDirectory
from scaler.system.memory import HUGE_PAGE_BYTES

RANDOM_BYTES = random.Random(0).randbytes(2**20 + 1) * 65


@pytest.mark.parametrize("wrap_chunks", [list, iter])
@pytest.mark.parametrize("cpu_count", [1, 3, 8])
@pytest.mark.parametrize(
    "size",
    [0, HUGE_PAGE_BYTES - 1, HUGE_PAGE_BYTES, files.PREALLOCATION_BYTES + 1, 2**24, 8 * files.MIN_STRIPE_BYTES + 1],
)
def test_round_trip_at_page_and_stripe_boundaries(size, cpu_count, wrap_chunks, monkeypatch):
    monkeypatch.setattr(system, "get_cpu_count", lambda: cpu_count)
    data = memoryview(RANDOM_BYTES)[:size]
    directory = StoreDirectory.create(f"test-{os.getpid()}")
    try:
        path = f"{directory.memory_path}/object"
        files.write_striped_file(path, size, wrap_chunks([data[:7], b"", data[7:]]))
        assert bytes(files.get_view(files.read_file(path))) == bytes(data)
        assert files.remove_file(path) == files.round_up_to_pages(size)
        assert list(files.scan_files(directory.memory_path)) == []
    finally:
        directory.close(remove_if_unused=True)

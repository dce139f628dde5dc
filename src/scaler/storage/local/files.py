"""Object files. An object is one file or several stripes, and is immutable once renamed, so readers can map it."""

import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
lazy from concurrent.futures import ThreadPoolExecutor

from scaler import system
from scaler.storage.interface import Bytes
from scaler.system.memory import HUGE_PAGE_BYTES, PrivateMapping, extend_with_huge_pages

MIN_MAPPED_BYTES = 2**19  # below this size, copying is faster than mapping
# The kernel serializes page allocation per file, so a large object is split into stripes written in parallel.
MIN_STRIPE_BYTES = 2**23
MAX_STRIPE_COUNT = 8
PREALLOCATION_BYTES = 4 * HUGE_PAGE_BYTES
STRIPE_SEPARATOR = "#"
TEMPORARY_PREFIX = "temporary"

ObjectBuffer = memoryview | PrivateMapping


def get_view(buffer: ObjectBuffer) -> memoryview:
    return buffer if isinstance(buffer, memoryview) else buffer.view()


def round_up_to_pages(size: int) -> int:
    return -(-size // mmap.PAGESIZE) * mmap.PAGESIZE


def write_file(path: str, size: int, chunks: Iterable[Bytes], *, in_memory: bool = False) -> None:
    """Atomically write `chunks`, of `size` bytes in total, to `path`. With `in_memory`, use huge pages.

    If `chunks` is an iterator, space is allocated first, so that ENOSPC is raised before any chunk is consumed.
    """
    temporary_path = _create_temporary_path(path)
    descriptor = os.open(temporary_path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        if size and not isinstance(chunks, list):
            if in_memory:
                extend_with_huge_pages(descriptor, 0, size)
            os.posix_fallocate(descriptor, 0, size)
        elif in_memory and size >= HUGE_PAGE_BYTES:
            chunks = _interleave_preallocation(descriptor, size, chunks)
        for chunk in chunks:
            unwritten = memoryview(chunk)
            while unwritten:
                unwritten = unwritten[os.write(descriptor, unwritten) :]
        os.rename(temporary_path, path)
    except BaseException:
        with suppress(FileNotFoundError):
            os.unlink(temporary_path)
        raise
    finally:
        os.close(descriptor)


def write_striped_file(path: str, size: int, chunks: Iterable[Bytes]) -> None:
    """Like `write_file` in shared memory, but write `chunks` of a large total `size` in parallel.

    `path` must be new.
    """
    stripe_count = min(size // MIN_STRIPE_BYTES, MAX_STRIPE_COUNT)
    if (
        stripe_count < 2
        or not isinstance(chunks, list)
        or (stripe_count := min(stripe_count, system.get_cpu_count())) < 2
    ):
        return write_file(path, size, chunks, in_memory=True)

    stripe_bytes = -(-size // (stripe_count * HUGE_PAGE_BYTES)) * HUGE_PAGE_BYTES
    offsets = range(0, size, stripe_bytes)
    paths = list(_iterate_stripe_paths(path))[: len(offsets)]
    temporary_path = _create_temporary_path(path)

    def write_stripe(stripe_path: str, offset: int) -> None:
        length = min(stripe_bytes, size - offset)
        write_file(stripe_path, length, _slice_chunks(chunks, offset, length), in_memory=True)

    try:
        with ThreadPoolExecutor(stripe_count - 1) as executor:
            futures = [executor.submit(write_stripe, *stripe) for stripe in zip(paths[1:], offsets[1:], strict=True)]
            write_stripe(temporary_path, 0)
        for future in futures:
            future.result()
        return os.rename(temporary_path, path)  # renaming the first stripe makes the object visible
    except BaseException:
        for partial_path in (temporary_path, *paths):
            with suppress(FileNotFoundError):
                os.unlink(partial_path)
        raise


def read_file(path: str) -> ObjectBuffer:
    """Return the object at `path`: a writable copy if it is small, otherwise a copy-on-write mapping."""
    with open(path, "rb", buffering=0) as first_stripe:
        size = os.fstat(first_stripe.fileno()).st_size
        if size < MIN_MAPPED_BYTES:
            buffer = bytearray(size)
            first_stripe.readinto(buffer)
            return memoryview(buffer)
        with ExitStack() as open_files:
            descriptors = [first_stripe.fileno()]
            if size >= MIN_STRIPE_BYTES:
                with suppress(FileNotFoundError):
                    for stripe_path in list(_iterate_stripe_paths(path))[1:]:
                        descriptors.append(open_files.enter_context(open(stripe_path, "rb", buffering=0)).fileno())
                if not os.path.exists(path):
                    raise FileNotFoundError(path)  # removed concurrently, so stripes may be missing
            return PrivateMapping(descriptors, [os.fstat(descriptor).st_size for descriptor in descriptors])


def remove_file(path: str) -> int:
    """Remove the object at `path`, if it exists, and return the number of bytes freed."""
    freed_bytes = 0
    with suppress(FileNotFoundError):
        for stripe_path in _iterate_stripe_paths(path):
            size = os.stat(stripe_path).st_size
            os.unlink(stripe_path)
            freed_bytes += round_up_to_pages(size)
            if size < MIN_STRIPE_BYTES:
                break
    return freed_bytes


def scan_files(directory_path: str) -> Iterator[tuple[os.DirEntry[str], os.stat_result]]:
    """Yield the entry and status of each regular file in `directory_path`."""
    for entry in os.scandir(directory_path):
        with suppress(FileNotFoundError):
            if entry.is_file(follow_symlinks=False):
                yield entry, entry.stat()


def is_incomplete(entry: os.DirEntry[str]) -> bool:
    """Return whether `entry` is a temporary file, or a stripe of an object whose first stripe does not exist."""
    first_stripe_name, separator, _ = entry.name.partition(STRIPE_SEPARATOR)
    if separator:
        return not os.path.exists(f"{os.path.dirname(entry.path)}/{first_stripe_name}")
    return entry.name.startswith(TEMPORARY_PREFIX)


def _interleave_preallocation(descriptor: int, size: int, chunks: Iterable[Bytes]) -> Iterator[Bytes]:
    """Yield `chunks` in slices, allocating the huge pages of `descriptor`, up to `size` bytes, just ahead of each
    slice.

    The kernel zeroes new pages. Allocated a few at a time, they are still in the CPU cache when they are written.
    """
    offset = 0
    for chunk in chunks:
        remaining = memoryview(chunk)
        while remaining:
            if offset % PREALLOCATION_BYTES == 0:
                extend_with_huge_pages(descriptor, offset, min(PREALLOCATION_BYTES, size - offset))
            yield (chunk_slice := remaining[: PREALLOCATION_BYTES - offset % PREALLOCATION_BYTES])
            offset, remaining = offset + len(chunk_slice), remaining[len(chunk_slice) :]


def _create_temporary_path(path: str) -> str:
    """Return a unique path for a temporary file in the directory of `path`."""
    return f"{path.rpartition('/')[0]}/{TEMPORARY_PREFIX}{os.urandom(8).hex()}"


def _iterate_stripe_paths(path: str) -> Iterator[str]:
    yield path
    yield from (f"{path}{STRIPE_SEPARATOR}{index}" for index in range(1, MAX_STRIPE_COUNT))


def _slice_chunks(chunks: Sequence[Bytes], offset: int, length: int) -> list[Bytes]:
    """Return views of the `length` bytes at `offset` in the concatenation of `chunks`."""
    views: list[Bytes] = []
    for chunk in chunks:
        views.append(memoryview(chunk)[max(0, offset) : max(0, offset + length)])
        offset -= len(chunk)
    return views

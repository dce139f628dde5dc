"""Memory mappings, huge pages and peak memory accounting."""

import ctypes
import mmap
import os
import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial

HUGE_PAGE_BYTES = 2**21
MIN_HUGE_PAGE_BUFFER_BYTES = 2 * HUGE_PAGE_BYTES  # a smaller range may contain no aligned huge page

_MAP_FIXED = 0x10
_MADV_HUGEPAGE = 14
_MADV_COLLAPSE = 25
_MFD_CLOEXEC = 1
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long)
_libc.munmap.argtypes = (ctypes.c_void_p, ctypes.c_size_t)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)

# Top bytes of the /proc/self/pagemap entries of unmodified pages: neither present nor swapped, or file-backed.
_UNMODIFIED_PAGE_FLAGS = bytes(flags for flags in range(256) if flags & 0xC0 == 0 or flags & 0x20)


class PrivateMapping:
    """A contiguous, writable, copy-on-write mapping of several files.

    It calls libc directly and keeps no descriptor open, so thousands of results do not exhaust the open file limit.
    """

    def __init__(self, descriptors: Sequence[int], sizes: Sequence[int]) -> None:
        """Map `descriptors` consecutively. Each of `sizes` except the last must be a multiple of the page size."""
        self.size = sum(sizes)
        address, unmap = _reserve_address_range(self.size)
        self._address = address
        weakref.finalize(self, unmap).atexit = False
        for descriptor, size in zip(descriptors, sizes, strict=True):
            _call_mmap(address, size, mmap.MAP_PRIVATE | _MAP_FIXED, descriptor)
            address += size
        self._exporter_reference: weakref.ref[object] | None = None

    def view(self) -> memoryview:
        """Return a view of the mapping. The view, and any object derived from it, keeps the mapping alive."""
        # ctypes permanently caches one class per array length, so the length is rounded up to a power of two.
        exporter = (ctypes.c_ubyte * (1 << self.size.bit_length())).from_address(self._address)
        exporter.__dict__["mapping"] = self
        self._exporter_reference = weakref.ref(exporter)
        return memoryview(exporter).cast("B")[: self.size]

    def is_reusable(self) -> bool:
        """Return whether the most recent view is unreferenced and no page has been modified."""
        if self._exporter_reference and self._exporter_reference() is not None:
            return False
        try:
            with open("/proc/self/pagemap", "rb", buffering=0) as pagemap:
                pagemap.seek(self._address // mmap.PAGESIZE * 8)
                entries = pagemap.read(-(-self.size // mmap.PAGESIZE) * 8)
        except OSError:
            return False
        is_complete = len(entries) * mmap.PAGESIZE >= self.size * 8
        return is_complete and not entries[7::8].translate(None, _UNMODIFIED_PAGE_FLAGS)


def extend_with_huge_pages(descriptor: int, start: int, size: int) -> None:
    """Extend the shared memory file `descriptor` at offset `start` by the whole huge pages that fit in `size` bytes.

    Huge pages are written, mapped and freed several times faster. Before Linux 6.1 the file gets regular pages.
    """
    size -= size % HUGE_PAGE_BYTES
    if not size:
        return
    os.ftruncate(descriptor, start + size)
    for offset in range(start, start + size, HUGE_PAGE_BYTES):
        os.pwrite(descriptor, b"\0", offset)  # MADV_COLLAPSE skips a range with no allocated page
    address, unmap = _reserve_address_range(size)
    try:
        _libc.madvise(_call_mmap(address, size, mmap.MAP_SHARED | _MAP_FIXED, descriptor, start), size, _MADV_COLLAPSE)
    finally:
        unmap()


def allocate_buffer(size: int) -> memoryview:
    """Return a writable buffer of `size` bytes, backed by huge pages if it is large."""
    if size < MIN_HUGE_PAGE_BUFFER_BYTES:
        return memoryview(bytearray(size))
    memory = memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    advise_huge_pages(memory)
    return memory


def advise_huge_pages(memory: memoryview) -> None:
    """Request huge pages for the buffer `memory`. Faulting in regular pages takes longer than copying into them."""
    if len(memory) >= MIN_HUGE_PAGE_BUFFER_BYTES:
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        alignment_bytes = -start % mmap.PAGESIZE
        _libc.madvise(start + alignment_bytes, len(memory) - alignment_bytes, _MADV_HUGEPAGE)


def _reserve_address_range(size: int) -> tuple[int, Callable[[], object]]:
    """Reserve `size` bytes aligned to a huge page. Return the address and a function that unmaps the range."""
    size += HUGE_PAGE_BYTES
    start = _call_mmap(None, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1)
    return start + -start % HUGE_PAGE_BYTES, partial(_libc.munmap, start, size)


def _call_mmap(address: int | None, size: int, flags: int, descriptor: int, offset: int = 0) -> int:
    mapped_address: int = _libc.mmap(address, size, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset)
    if mapped_address == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return mapped_address


def create_memfd(size: int) -> int:
    """Return the descriptor of a new memfd of `size` bytes. It has no path, so it cannot leak after a crash."""
    descriptor: int = _libc.memfd_create(b"scaler", _MFD_CLOEXEC)  # conda's builds of Python lack `os.memfd_create`
    if descriptor == -1:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    os.ftruncate(descriptor, size)
    return descriptor


def reset_peak_memory() -> None:
    os.write(_open_clear_refs(os.getpid()), b"5")


@cache
def _open_clear_refs(process_id: int) -> int:
    """Return a descriptor of /proc/self/clear_refs, cached by `process_id` because opening it is slow."""
    return os.open("/proc/self/clear_refs", os.O_WRONLY)

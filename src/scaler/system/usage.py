"""Measurement of memory and CPU usage."""

import mmap
import resource
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from scaler.system import machine

# For cgroup v2 and v1: the limit file, the usage file, and the memory.stat field for reclaimable page cache.
_CGROUP_NAMES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


class _CgroupLimit(NamedTuple):
    size_bytes: int
    usage_path: Path
    reclaimable_field: str


def get_resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_bytes().split()[1]) * mmap.PAGESIZE


def get_anonymous_bytes() -> int:
    """Return this process's resident memory, less its mapped files and shared memory."""
    _, resident_pages, shared_pages, *_ = Path("/proc/self/statm").read_bytes().split()
    return (int(resident_pages) - int(shared_pages)) * mmap.PAGESIZE


def get_process_usage() -> tuple[float, int]:
    """Return this process's CPU seconds, and its peak resident bytes since the last `reset_peak_memory` or fork."""
    usage = resource.getrusage(resource.RUSAGE_SELF)
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024


def get_memory_usage() -> tuple[int, int]:
    """Return the used bytes and the limit of this cgroup, or else of the machine. Reclaimable cache counts as free."""
    if limit := _find_effective_limit():
        reclaimable_bytes = _parse_field(limit.usage_path.with_name("memory.stat").read_text(), limit.reclaimable_field)
        return max(0, int(limit.usage_path.read_text()) - reclaimable_bytes), limit.size_bytes
    meminfo = Path("/proc/meminfo").read_text()
    total_bytes = _parse_field(meminfo, "MemTotal:") * 1024
    return max(0, total_bytes - _parse_field(meminfo, "MemAvailable:") * 1024), total_bytes


@cache
def _find_effective_limit() -> _CgroupLimit | None:
    """Return the cgroup limit that determines the available memory, or None if physical memory does."""
    limit_bytes = machine.get_memory_limit_bytes()
    for directory in machine.iterate_cgroup_directories("memory"):
        for limit_name, usage_name, reclaimable_field in _CGROUP_NAMES:
            with suppress(OSError, ValueError):  # the other cgroup version, or a cgroup with no limit
                has_statistics = (directory / usage_name).exists() and (directory / "memory.stat").exists()
                if has_statistics and int((directory / limit_name).read_text()) == limit_bytes:
                    return _CgroupLimit(limit_bytes, directory / usage_name, reclaimable_field)
    return None


def _parse_field(text: str, name: str) -> int:
    """Return the integer that follows `name` at the start of a line of `text`, or 0 if there is no such line."""
    return next((int(fields[1]) for fields in map(str.split, text.splitlines()) if fields[:1] == [name]), 0)

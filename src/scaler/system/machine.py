"""The resource limits, directories and identifiers of the current machine, container or job."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
lazy from tempfile import gettempdir

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
MOUNTS = Path("/proc/self/mounts")
CPU_FAMILIES = {"x86_64": "x86", "aarch64": "arm"}


def get_cpu_count() -> int:
    """Return the number of CPUs available to this process under its affinity mask and cgroup quotas."""
    limits = [len(os.sched_getaffinity(0))]
    quotas = [
        *_read_cgroup_limits("cpu", "cpu.max"),
        *_read_cgroup_limits("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ]
    limits += [math.floor(quota / period) for quota, period in quotas if quota > 0]
    return max(1, min(limits))


def get_platform_tags() -> tuple[str, str]:
    """Return the operating system tag and the CPU family tag of this machine."""
    architecture = os.uname().machine.lower()
    return "os:linux", f"cpu:{CPU_FAMILIES.get(architecture, architecture)}"


def get_memory_limit_bytes() -> int:
    """Return the size of physical memory or the lowest cgroup memory limit, whichever is smaller."""
    limits = [*_read_cgroup_limits("memory", "memory.max"), *_read_cgroup_limits("memory", "memory.limit_in_bytes")]
    return min([os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), *(limit for (limit,) in limits)])


def _read_cgroup_limits(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yield the integers in `file_names` for each cgroup of `controller`, skipping those that set no limit."""
    for directory in iterate_cgroup_directories(controller):
        with suppress(OSError, ValueError):
            yield [int(field) for name in file_names for field in (directory / name).read_text().split()]


def iterate_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup for `controller` and of its ancestors."""
    for line in CGROUP_MEMBERSHIP.read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        cgroup = Path(path.lstrip("/"))
        for ancestor in (cgroup, *cgroup.parents):
            yield CGROUP_ROOT / controllers / ancestor


def get_shared_memory_directory() -> str:
    return "/dev/shm"


def get_spill_directory() -> str:
    """Return the temporary directory, or /var/tmp if /tmp is a tmpfs, where spilling would free no memory."""
    is_tmpfs = "TMPDIR" not in os.environ and b" /tmp tmpfs " in MOUNTS.read_bytes()
    return "/var/tmp" if is_tmpfs and os.access("/var/tmp", os.W_OK) else gettempdir()


def get_pid_namespace_id() -> str:
    """Return an id shared by exactly the processes in this PID namespace."""
    return _get_namespace_id("pid")


def get_network_namespace_id() -> str:
    """Return an id shared by exactly the processes in this network namespace."""
    return _get_namespace_id("net")


@cache
def get_boot_id() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


@cache
def _get_namespace_id(namespace_type: str) -> str:
    return f"{get_boot_id()}/{os.stat(f'/proc/self/ns/{namespace_type}').st_ino}"

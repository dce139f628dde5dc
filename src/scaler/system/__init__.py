"""The platform interface, implemented for Linux."""

from scaler.system.machine import (
    get_boot_id,
    get_cpu_count,
    get_memory_limit_bytes,
    get_network_namespace_id,
    get_pid_namespace_id,
    get_shared_memory_directory,
    get_spill_directory,
)

__all__ = [
    "get_boot_id",
    "get_cpu_count",
    "get_memory_limit_bytes",
    "get_network_namespace_id",
    "get_pid_namespace_id",
    "get_shared_memory_directory",
    "get_spill_directory",
]

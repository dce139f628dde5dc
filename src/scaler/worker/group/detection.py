"""Detects the machine's resources and divides them among a group's workers, as tags and environment variables."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from scaler import system
from scaler.system.machine import get_platform_tags
from scaler.tags import format_memory_tag

# The kernel reserves some memory, so a "64 GB" machine reports a few percent less.
MEMORY_ROUNDING_FACTOR = 1.07
NVIDIA_SMI_TIMEOUT_SECONDS = 20
THREAD_COUNT_VARIABLES = tuple(
    f"{library}_NUM_THREADS" for library in ("OMP", "OPENBLAS", "MKL", "BLIS", "NUMEXPR", "NUMBA", "RAYON")
)


class Gpu(NamedTuple):
    device_id: str  # as written in CUDA_VISIBLE_DEVICES
    tag: str


class Machine(NamedTuple):
    cpu_count: int
    memory_bytes: int
    gpus: list[Gpu]


class WorkerShare(NamedTuple):
    tags: tuple[str, ...]
    environment: dict[str, str]
    memory_bytes: int


def detect_machine() -> Machine:
    return Machine(system.get_cpu_count(), system.get_memory_limit_bytes(), _detect_nvidia_gpus())


def partition_resources(
    machine: Machine,
    worker_count: int,
    given_tags: Sequence[str],
    environment: Mapping[str, str],
    *,
    share_gpus: bool = False,
) -> list[WorkerShare]:
    """Partition `machine` among `worker_count` workers. With `share_gpus`, every worker gets every GPU.

    Each worker gets `given_tags`, minus the `gpu:` tags if all GPUs are assigned to other workers. Thread counts
    that are set in `environment` are kept.
    """
    memory_bytes = machine.memory_bytes // worker_count
    detected_tags = [f"python:{platform.python_version()}", *get_platform_tags()]
    if not any(tag.startswith("memory:") for tag in given_tags):
        detected_tags.append(round_to_memory_tag(memory_bytes))
    # The other libraries default to OMP_NUM_THREADS, so a value that the user set applies to all of them.
    thread_count = environment.get("OMP_NUM_THREADS") or str(max(1, machine.cpu_count // worker_count))
    thread_variables = {name: thread_count for name in THREAD_COUNT_VARIABLES if name not in environment}
    shares = []
    for index in range(worker_count):
        gpus = machine.gpus if share_gpus else machine.gpus[index::worker_count]
        tags = [tag for tag in given_tags if gpus or not machine.gpus or tag.partition(":")[0] != "gpu"]
        tags += [*detected_tags, *(gpu.tag for gpu in gpus)]
        gpu_variables = {"CUDA_VISIBLE_DEVICES": ",".join(gpu.device_id for gpu in gpus)} if machine.gpus else {}
        shares.append(WorkerShare(tuple(dict.fromkeys(tags)), thread_variables | gpu_variables, memory_bytes))
    return shares


def round_to_memory_tag(memory_bytes: int) -> str:
    """Return the tag for `memory_bytes` times MEMORY_ROUNDING_FACTOR, rounded down to a power of two."""
    megabytes = 1 << max(0, (int(memory_bytes * MEMORY_ROUNDING_FACTOR) >> 20).bit_length() - 1)
    return format_memory_tag(megabytes << 20)


def _detect_nvidia_gpus() -> list[Gpu]:
    if not shutil.which("nvidia-smi"):
        return []
    try:
        completed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, timeout=NVIDIA_SMI_TIMEOUT_SECONDS)
    except OSError, subprocess.TimeoutExpired:
        return []
    return parse_gpus(completed.stdout.decode(errors="replace"), os.environ.get("CUDA_VISIBLE_DEVICES"))


def parse_gpus(listing: str, visible_devices: str | None) -> list[Gpu]:
    """Parse the `listing` of `nvidia-smi -L`, and keep the GPUs in `visible_devices` (CUDA_VISIBLE_DEVICES) if set."""
    cards = re.findall(r"^GPU (\d+): (.*) \(UUID: (.*)\)$", listing, re.MULTILINE)
    if visible_devices is None:  # CUDA's indexes may differ from those of nvidia-smi, so use the UUIDs
        return [Gpu(uuid, _format_gpu_tag(name)) for _, name, uuid in cards]
    all_names = [name for _, name, _ in cards]
    gpus = []
    for device_id in map(str.strip, visible_devices.split(",") if cards else ()):
        is_uuid = device_id.startswith("GPU-") and device_id != "GPU-"
        names = [name for index, name, uuid in cards if device_id == index or (is_uuid and uuid.startswith(device_id))]
        if not names and not device_id.startswith("MIG-"):
            break  # CUDA also stops at the first invalid entry
        tags = set(map(_format_gpu_tag, names if is_uuid else all_names))
        gpus.append(Gpu(device_id, tags.pop() if len(tags) == 1 else "gpu:nvidia"))
    return gpus


def _format_gpu_tag(product_name: str) -> str:
    model = re.search(r"[a-z]*\d+[a-z]*", product_name.lower())
    return f"gpu:nvidia:{model[0]}" if model else "gpu:nvidia"

"""What workers detect, and how a machine is divided among them. `nvidia-smi` is a fake."""

import os
import platform

import pytest

from scaler import Client, SchedulerClusterCombo
from scaler.system import machine
from scaler.worker.group.detection import (
    Gpu,
    Machine,
    detect_machine,
    parse_gpus,
    partition_resources,
    round_to_memory_tag,
)
from tests.support import get_status

GIGABYTE = 2**30
LISTING = """\
GPU 0: NVIDIA H100 80GB HBM3 (UUID: GPU-aaaa-1)
  MIG 1g.10gb     Device  0: (UUID: MIG-cccc-3)
GPU 1: Tesla V100-SXM2-16GB (UUID: GPU-bbbb-2)
"""
GPUS = [Gpu("GPU-aaaa-1", "gpu:nvidia:h100"), Gpu("GPU-bbbb-2", "gpu:nvidia:v100")]


@pytest.fixture
def install_nvidia_smi(tmp_path, monkeypatch):
    def write_script(output, exit_status=0):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{output}'\nexit {exit_status}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return write_script


def get_gpu_tags(share):
    return [tag for tag in share.tags if tag.startswith("gpu")]


def test_each_gpu_is_assigned_to_one_worker(install_nvidia_smi):
    install_nvidia_smi(LISTING)
    with SchedulerClusterCombo(3, tags=["gpu:fast"]) as cluster, Client(cluster.get_address()) as client:

        def get_devices(**options):
            return client.options(**options).submit(os.getenv, "CUDA_VISIBLE_DEVICES").result()

        assert get_devices() == ""
        assert get_devices(tags=["gpu:nvidia:v100", "gpu:fast"]) == "GPU-bbbb-2"
        assert get_devices(prefer=["gpu:nvidia:h100"]) == "GPU-aaaa-1"
        assert get_devices(tags=["python:3", f"python:{platform.python_version()}", "os:linux", "cpu", "memory"]) == ""
        assert list(map(get_gpu_tags, get_status(client.address).groups[0].workers))[2] == []


@pytest.mark.parametrize("output", ["NVIDIA-SMI has failed because it could not reach the driver", "\\377\\376"])
def test_no_gpu_is_detected_with_a_broken_driver(install_nvidia_smi, output):
    install_nvidia_smi(output, 9)
    assert detect_machine().gpus == []


@pytest.mark.parametrize(
    ("visible_devices", "expected"),
    [
        (None, GPUS),
        ("", []),
        ("-1", []),
        ("GPU-bbbb", [Gpu("GPU-bbbb", "gpu:nvidia:v100")]),
        ("1, 7, 0", [Gpu("1", "gpu:nvidia")]),
        ("MIG-cccc-3", [Gpu("MIG-cccc-3", "gpu:nvidia")]),
    ],
)
def test_only_visible_devices_are_detected(visible_devices, expected):
    assert parse_gpus(LISTING, visible_devices) == expected


@pytest.mark.parametrize(("worker_count", "share_gpus"), [(1, False), (3, True)])
def test_all_gpus_are_visible_with_one_worker_or_share_gpus(worker_count, share_gpus):
    for share in partition_resources(Machine(8, GIGABYTE, GPUS), worker_count, [], {}, share_gpus=share_gpus):
        assert share.environment["CUDA_VISIBLE_DEVICES"] == "GPU-aaaa-1,GPU-bbbb-2"
        assert get_gpu_tags(share) == [gpu.tag for gpu in GPUS]


def test_given_tags_are_kept_when_no_gpu_is_detected():
    for share in partition_resources(Machine(8, GIGABYTE, []), 2, ["gpu:amd", "memory:64gb"], {}):
        assert [tag for tag in share.tags if tag.startswith(("gpu", "memory"))] == ["gpu:amd", "memory:64gb"]
        assert "CUDA_VISIBLE_DEVICES" not in share.environment


@pytest.mark.parametrize(("gigabytes", "tag"), [(64, "64gb"), (61, "64gb"), (59, "32gb"), (96, "64gb"), (0.6, "512mb")])
def test_memory_is_rounded_down_to_a_power_of_two(gigabytes, tag):
    assert round_to_memory_tag(int(gigabytes * GIGABYTE)) == f"memory:{tag}"


def test_memory_and_threads_are_divided_unless_thread_counts_are_set():
    large_machine = Machine(64, 256 * GIGABYTE, [])
    share = partition_resources(large_machine, 16, [], {})[0]
    assert ("memory:16gb" in share.tags, share.environment["OPENBLAS_NUM_THREADS"]) == (True, "4")
    assert share.memory_bytes == 16 * GIGABYTE
    environment = partition_resources(large_machine, 16, [], {"OMP_NUM_THREADS": "2", "MKL_NUM_THREADS": "3"})[
        0
    ].environment
    assert (environment["OPENBLAS_NUM_THREADS"], environment.get("MKL_NUM_THREADS")) == ("2", None)


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        ("0::/pod/task", {"pod/cpu.max": "100000 100000", "pod/task/cpu.max": "max 100000", "memory.max": "1048576"}),
        (
            "2:cpu,cpuacct:/\n1:memory:/",
            {
                "cpu,cpuacct/cpu.cfs_quota_us": "50000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
                "memory/memory.limit_in_bytes": "1048576",
            },
        ),
    ],
)
def test_cgroup_limits_override_the_host_resources(tmp_path, monkeypatch, membership, files):
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (machine.get_cpu_count(), machine.get_memory_limit_bytes()) == (1, 2**20)

"""Validates the simulator against one workload on real local groups under `scaler up`."""

import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import suppress
from pathlib import Path
from random import Random
from statistics import fmean

from benchmarks.scaling import scaler_policy
from benchmarks.scaling.workloads import Batch, Platform, Scale
from benchmarks.scaling.world import Result
from scaler import Client
from scaler.cli.status import fetch_status
from scaler.errors import DisconnectedError, TaskWaitingWarning
from scaler.transport.address import Address

RESPONSIVENESS = 0.5
GROUP_WORKERS = 4
POLL_SECONDS = 0.1
SIMULATED_RUNS = 10
# Groups sleep before they start, as on a provider, so that the start-up time is independent of machine load.
CLUSTER = """
[scheduler]
address = "{address}"
responsiveness = {responsiveness}

[[pool]]
name = "local"
backend = "local"
workers = {workers}
max_groups = 32
setup = ["sleep 4"]
"""


def compare_with_simulator() -> tuple[Result, Result]:
    """Return the real and simulated results. The simulator's only measured input is the mean startup time."""
    scale = Scale(task_seconds=3, time_unit_seconds=0, random=Random(1))
    batches = [Batch(at, scale.sample_durations(tasks)) for at, tasks in ((0, 40), (25, 20), (50, 40))]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = Address(*probe.getsockname())
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "cluster.toml")
        file.write_text(CLUSTER.format(address=address, responsiveness=RESPONSIVENESS, workers=GROUP_WORKERS))
        with subprocess.Popen([sys.executable, "-m", "scaler", "up", file], stderr=subprocess.DEVNULL) as cluster:
            try:
                _wait_for_scheduler(address, cluster)
                real, startup_seconds = _run_workload(address, batches)
            finally:
                cluster.send_signal(signal.SIGINT)
    platform = Platform(startup_seconds, GROUP_WORKERS)
    runs = [scaler_policy.simulate(RESPONSIVENESS, batches, platform, seed) for seed in range(SIMULATED_RUNS)]
    return real, Result(*map(fmean, zip(*runs, strict=True)))


def _wait_for_scheduler(address: Address, cluster: subprocess.Popen[bytes]) -> None:
    while cluster.poll() is None:
        with suppress(DisconnectedError):
            fetch_status(address)
            return
        time.sleep(POLL_SECONDS)
    raise RuntimeError(f"`scaler up` exited with status {cluster.returncode}")


def _run_workload(address: Address, batches: list[Batch]) -> tuple[Result, float]:
    def run_timed_task(submitted_at: float, seconds: float) -> float:
        wait_seconds = time.monotonic() - submitted_at
        time.sleep(seconds)
        return wait_seconds

    warnings.simplefilter("ignore", TaskWaitingWarning)
    first_seen_at, joined_at, last_seen_at, futures, pending = {}, {}, {}, [], list(batches)
    with Client(str(address)) as client:
        started_at = time.monotonic()
        while (groups := fetch_status(address).groups) or pending or not all(future.done() for future in futures):
            now = time.monotonic()
            for group in groups:
                first_seen_at.setdefault(group.id, now)
                last_seen_at[group.id] = now
                if group.workers:
                    joined_at.setdefault(group.id, now)
            if pending and now - started_at >= pending[0].at:
                futures += [client.submit(run_timed_task, now, seconds) for seconds in pending.pop(0).durations_seconds]
            time.sleep(POLL_SECONDS)
        wait_seconds = fmean(future.result() for future in futures)
    cost_seconds = GROUP_WORKERS * sum(last_seen_at[id] - at for id, at in first_seen_at.items())
    return Result(wait_seconds, cost_seconds), fmean(at - first_seen_at[id] for id, at in joined_at.items())

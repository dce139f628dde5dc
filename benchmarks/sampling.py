"""The entry points of a suite's script, which start a cluster, warm it up and sample the workloads.

`Runner` passes the script these arguments: `WORKLOAD[,WORKLOAD...] ADAPTER_CLASS SAMPLE_COUNT SAMPLES_PATH`.
"""

import gc
import json
import pkgutil
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from benchmarks.adapters import WORKER_COUNT, Adapter
from benchmarks.workload import Suite, Workload

# Enough to fill every cache. A full-size warm-up would add minutes on the slower peers.
MAX_WARM_UP_SIZE = 1_000

# Engines free objects in the background. Without a pause, that work would count toward the next sample.
PAUSE_BEFORE_SAMPLE_SECONDS = 0.1


def run_on_new_cluster(suite: Suite, **adapter_options: str) -> None:
    """Sample the selected workload of `suite` on a local cluster that is started with `adapter_options`."""
    (workload,), adapter_name, sample_count, samples_path = _parse_arguments(suite)

    import_start_time = time.perf_counter()
    adapter: Adapter = pkgutil.resolve_name(adapter_name)(**adapter_options)
    adapter.import_start_time = import_start_time
    with closing(adapter):
        if workload.is_cold_start:
            samples = [workload.measure(adapter, workload.size)]
        else:
            wait_for_workers(adapter)
            samples = _take_samples(adapter, workload, sample_count)
    _append_samples(samples, samples_path)


def run_without_cluster(suite: Suite) -> None:
    """Sample the selected workload of `suite`, which starts its own processes. Its adapter argument is None."""
    (workload,), _, sample_count, samples_path = _parse_arguments(suite)
    _append_samples([workload.measure(None, workload.size) for _ in range(sample_count)], samples_path)


def run_on_shared_cluster(suite: Suite) -> None:
    """Sample the selected workloads of `suite` in sequence, on the `SharedCluster` that they have in common."""
    workloads, adapter_name, sample_count, samples_path = _parse_arguments(suite)
    with workloads[0].cluster.start(pkgutil.resolve_name(adapter_name)) as adapter:
        for workload in workloads:
            _append_samples(_take_samples(adapter, workload, sample_count), samples_path)


@contextmanager
def start_warm_cluster(adapter_class: type[Adapter], **adapter_options: Any) -> Iterator[Adapter]:
    """Yield `adapter_class(**adapter_options)` once all its workers have run a task, and close it afterwards."""
    with closing(adapter_class(**adapter_options)) as adapter:
        wait_for_workers(adapter)
        yield adapter


def wait_for_workers(adapter: Adapter) -> None:
    """Block until every worker of `adapter` has run a task. Engines accept tasks before all workers have started."""

    def get_worker_pid(sleep_seconds: float) -> int:
        import os
        import time

        time.sleep(sleep_seconds)
        return os.getpid()

    worker_pids: set[int] = set()
    while len(worker_pids) < WORKER_COUNT:
        worker_pids.update(adapter.map(get_worker_pid, [0.02] * 4 * WORKER_COUNT))


def _parse_arguments(suite: Suite) -> tuple[list[Workload], str, int, str]:
    """Return the selected workloads of `suite`, the adapter's class name, the sample count and the output path."""
    workload_names, adapter_name, sample_count, samples_path = sys.argv[1:]
    workloads = [workload for workload in suite.workloads if workload.name in workload_names.split(",")]
    return workloads, adapter_name, int(sample_count), samples_path


def _append_samples(samples: list[float], path: str) -> None:
    """Append one workload's `samples` to `path` as a JSON line, so that they survive a later workload's failure."""
    with open(path, "a") as file:
        print(json.dumps(samples), file=file)


def _take_samples(adapter: Adapter, workload: Workload, sample_count: int) -> list[float]:
    if workload.warm_up_size != 0:
        workload.measure(adapter, workload.warm_up_size or min(workload.size, MAX_WARM_UP_SIZE))
    return [_take_sample(adapter, workload) for _ in range(sample_count)]


def _take_sample(adapter: Adapter, workload: Workload) -> float:
    gc.collect()
    time.sleep(PAUSE_BEFORE_SAMPLE_SECONDS)
    return workload.measure(adapter, workload.size)

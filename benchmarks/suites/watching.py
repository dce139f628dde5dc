"""Scaler only: the dashboard's effect on throughput, and the time to build the status of a large cluster."""

import functools
import itertools
import json
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from benchmarks import sampling
from benchmarks.adapters import Adapter
from benchmarks.adapters.scaler import ScalerAdapter
from benchmarks.dashboard import open_dashboard_update
from benchmarks.internals.scheduler_core import CoreDriver
from benchmarks.measurement import Stopwatch, check_equal, measure_median_ratio
from benchmarks.suites import peers
from benchmarks.targets import UpperBound
from benchmarks.workload import Suite, Workload

PAIR_COUNT = 9
MEASUREMENT_SECONDS = 1.0  # the page's usual polling interval, so each measurement includes at least one update
WORKERS_PER_GROUP = 10


@functools.cache
def get_dashboard_cluster() -> ScalerAdapter:
    """Return a cluster that has a dashboard. It starts on the first call and runs until this process exits."""
    adapter = ScalerAdapter(dashboard=True)
    sampling.wait_for_workers(adapter)
    return adapter


@contextmanager
def poll_dashboard(dashboard_link: str) -> Iterator[None]:
    """Poll `dashboard_link` from a thread for the duration of the block, as a newly opened page does.

    Rendering is excluded, because the browser need not run on the cluster's machine.
    """
    base_url, _, credential = dashboard_link.partition("#")
    stop_event, updates = threading.Event(), []

    def poll_updates() -> None:
        query, interval_seconds = "", 0.0
        while not stop_event.wait(interval_seconds):
            with open_dashboard_update(base_url, credential, query) as response:
                updates.append(update := json.load(response))
                interval_seconds = float(response.headers["Scaler-Poll-Seconds"])
            query = f"since={update['now']}&period={update['period']}"

    thread = threading.Thread(target=poll_updates)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
    check_equal(bool(updates), True)


def measure_mean(workload: Workload, adapter: Adapter, size: int) -> float:
    """On `adapter`, repeat `workload` at `size` for `MEASUREMENT_SECONDS`, and return the mean sample.

    The median would hide dashboard updates, which delay only a few of the samples.
    """
    deadline, samples = time.monotonic() + MEASUREMENT_SECONDS, []
    while time.monotonic() < deadline:
        samples.append(workload.measure(adapter, size))
    return statistics.mean(samples)


def measure_dashboard_overhead(workload: Workload, baseline_adapter: Adapter, size: int) -> float:
    """Return the time of `workload` at `size` with a polled dashboard, divided by its time on `baseline_adapter`."""
    dashboard_adapter = get_dashboard_cluster()

    def measure_with_dashboard() -> float:
        with poll_dashboard(dashboard_adapter.cluster.dashboard_link):
            return measure_mean(workload, dashboard_adapter, size)

    return measure_median_ratio(
        measure_with_dashboard, lambda: measure_mean(workload, baseline_adapter, size), PAIR_COUNT
    )


def time_status(_: Adapter, group_count: int) -> float:
    """Return the seconds to build, encode and decode the status of `group_count` busy groups.

    Each group adds a distinct tag set, one queue that it serves, and one queue that no worker can serve.
    """
    driver, task_ids = CoreDriver(), itertools.count(1)
    for index in range(group_count):
        tags = (f"set:{index}", "cpu:x86", "os:linux", "memory:4gb", "python:3.15.1")
        driver.add_group(str(index), WORKERS_PER_GROUP, tags)
        for tag in tags[0], f"absent:{index}":
            driver.submit_tasks(f"task-{index}", itertools.islice(task_ids, 2 * WORKERS_PER_GROUP), (tag,))
    driver.schedule_tasks()
    with Stopwatch() as elapsed:
        status = driver.round_trip_status()
    check_equal((status.busy_workers, len(status.queues)), (group_count * WORKERS_PER_GROUP, 2 * group_count))
    return elapsed.seconds


SUITE = Suite(
    name="watching",
    module=__name__,
    engines=("scaler",),
    workloads=(
        *(
            Workload(
                f"dashboard-{workload.name}",
                workload.title,
                "time with dashboard / without",
                functools.partial(measure_dashboard_overhead, workload),
                workload.size,
                UpperBound(1.05),
            )
            for workload in peers.SUITE.workloads
            if workload.name in ("submit", "map")
        ),
        Workload("status", "status of 10,000 workers in 1,000 groups", "s", time_status, 1000, UpperBound(1)),
    ),
)

if __name__ == "__main__":
    sampling.run_on_new_cluster(SUITE)

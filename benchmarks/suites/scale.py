"""Scaler only: a real scheduler process and a real client, with up to 10,000 fake workers in 1,000 groups."""

import functools
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from benchmarks import sampling
from benchmarks.internals.cluster import (
    PING_INTERVAL_SECONDS,
    POLL_INTERVAL_SECONDS,
    TIMEOUT_SECONDS,
    Cluster,
    retry_connection,
)
from benchmarks.internals.fake_groups import RESULT, TRIVIAL, WORKERS_PER_GROUP, TaskTiming
from benchmarks.measurement import Stopwatch, check_equal, get_cpu_seconds, measure_cpu_percent
from benchmarks.suites.peers import increment
from benchmarks.targets import MAX_GROWTH_FACTOR, RelativeBound, UpperBound
from benchmarks.workload import Suite, Workload
from scaler import Client

# A task that is reported as slow is not batched. Returning its result immediately keeps the scheduler saturated.
UNBATCHED = TaskTiming(reported_seconds=1)
ONE_SECOND = TaskTiming(reported_seconds=1, actual_seconds=1)

LARGE_GROUP_COUNT = 1000

RunTasks = Callable[[Client, int], list[int]]
"""Takes a client and a task count, runs that many tasks and returns their results."""


def run_map(client: Client, task_count: int) -> list[int]:
    return client.map(increment, range(task_count))


def run_submits(client: Client, task_count: int) -> list[int]:
    futures = [client.submit(increment, number) for number in range(task_count)]
    return [future.result() for future in futures]


def run_round_trips(client: Client, task_count: int) -> list[int]:
    return [client.submit(increment, number).result() for number in range(task_count)]


def run_chain(client: Client, task_count: int) -> list[int]:
    futures = [client.submit(increment, 0)]
    while len(futures) < task_count:
        futures.append(client.submit(increment, futures[-1]))
    futures[-1].result()
    return [future.result() for future in futures]


def measure_cpu_per_task(run_tasks: RunTasks, timing: TaskTiming, task_count: int, _: None, group_count: int) -> float:
    """Return the scheduler's CPU microseconds per task while `run_tasks` runs `task_count` tasks.

    The cluster has `group_count` fake groups with `timing`. The measurement includes pings, and lasts from the first
    submission until the scheduler has released the last result.
    """
    with Cluster() as cluster:
        cluster.start(group_count, timing)
        with cluster.connect_client() as client:
            run_tasks(client, min(task_count, sampling.MAX_WARM_UP_SIZE))
            initial_cpu_seconds = get_cpu_seconds([cluster.scheduler_process])
            results = run_tasks(client, task_count)
        cpu_seconds = get_cpu_seconds([cluster.scheduler_process]) - initial_cpu_seconds
    check_equal(results, [RESULT] * task_count)
    return cpu_seconds / task_count * 1e6


def measure_idle_cpu(_: None, group_count: int) -> float:
    """Return the scheduler's CPU usage with `group_count` idle groups, as a percentage of one core."""
    with Cluster() as cluster:
        cluster.start(group_count)
        time.sleep(PING_INTERVAL_SECONDS)
        return measure_cpu_percent([cluster.scheduler_process], 4 * PING_INTERVAL_SECONDS)


def time_queueing(_: None, task_count: int) -> float:
    """Return the seconds to submit `task_count` tasks to a cluster without workers, until the status counts them.

    The client buffers most of the tasks and reports only their number.
    """
    with Cluster() as cluster:
        cluster.start()
        with cluster.connect_client() as client, Stopwatch() as elapsed:
            for number in range(task_count):
                client.submit(increment, number)
            cluster.wait_until(lambda status: status.tasks.queued == task_count)
    return elapsed.seconds


def measure_raw_queueing(task_count: int, *, chained: bool = False) -> tuple[float, float]:
    """Queue `task_count` tasks in the scheduler. Return the elapsed seconds and its RSS growth in bytes per task.

    With `chained`, each task has its own message and depends on the previous task, which maximizes memory per task.
    """
    with Cluster() as cluster:
        cluster.start()
        raw_client = cluster.connect_raw_client()
        initial_rss_bytes = cluster.scheduler_process.memory_info().rss
        with Stopwatch() as elapsed:
            raw_client.submit_tasks(task_count, chained=chained)
            cluster.wait_until(lambda status: status.tasks.queued + status.tasks.blocked == task_count)
            rss_growth_bytes = cluster.scheduler_process.memory_info().rss - initial_rss_bytes
    return elapsed.seconds, rss_growth_bytes / task_count


def measure_restart(group_count: int, timing: TaskTiming = ONE_SECOND, tasks_per_worker: int = 5) -> dict[str, float]:
    """Restart the scheduler while `group_count` groups with `timing` run `tasks_per_worker` tasks per worker.

    Return three durations in seconds. "groups" is the time from the kill until every group has reconnected. "status"
    and "dashboard" are the maximum latencies of those requests, from when the new scheduler's port opens until the
    last task has finished.
    """
    worker_count = group_count * WORKERS_PER_GROUP
    durations = {"status": 0.0, "dashboard": 0.0}

    def time_request(metric: str, request: Callable[[], Any]) -> Any:
        start_time = time.perf_counter()
        try:
            return request()
        finally:
            durations[metric] = max(durations[metric], time.perf_counter() - start_time)

    with ThreadPoolExecutor(1) as executor, Cluster(dashboard=True) as cluster:
        cluster.start(group_count, timing)
        with cluster.connect_client() as client:
            map_future = executor.submit(run_map, client, tasks_per_worker * worker_count)
            cluster.wait_until(lambda status: status.tasks.done >= worker_count or map_future.done())
            kill_time = time.perf_counter()
            cluster.restart_scheduler()
            while "groups" not in durations or not map_future.done():
                if time.perf_counter() > kill_time + TIMEOUT_SECONDS:
                    raise TimeoutError(f"the cluster did not recover within {TIMEOUT_SECONDS} s of the restart")
                if retry_connection(lambda: time_request("status", cluster.fetch_status)).workers == worker_count:
                    durations.setdefault("groups", time.perf_counter() - kill_time)
                time_request("dashboard", cluster.fetch_dashboard_update)
                time.sleep(POLL_INTERVAL_SECONDS)
    check_equal(map_future.result(), [RESULT] * tasks_per_worker * worker_count)
    return durations


def make_cpu_workloads(
    name: str, title: str, run_tasks: RunTasks, timing: TaskTiming, task_count: int, target: UpperBound | None
) -> tuple[Workload, Workload]:
    """Return `measure_cpu_per_task` workloads for 10 workers, with `target`, and for 10,000, relative to the first."""
    measure, unit = functools.partial(measure_cpu_per_task, run_tasks, timing, task_count), "µs of CPU per task"
    growth_target = RelativeBound(MAX_GROWTH_FACTOR, f"{name}-10")
    return (
        Workload(f"{name}-10", f"{title}, 10 workers", unit, measure, 1, target),
        Workload(f"{name}-10000", f"{title}, 10,000 workers", unit, measure, LARGE_GROUP_COUNT, growth_target),
    )


def make_restart_workload(metric: str, title: str, limit_seconds: float) -> Workload:
    """Return the workload `title`, which reports the `metric` of `measure_restart`, with a target of
    `limit_seconds`.
    """
    return Workload(
        f"restart-{metric}",
        title,
        "s",
        lambda _, group_count: measure_restart(group_count)[metric],
        LARGE_GROUP_COUNT,
        UpperBound(limit_seconds),
    )


SUITE = Suite(
    name="scale",
    module=__name__,
    engines=("scaler",),
    workloads=(
        *make_cpu_workloads("mapped", "map over 500,000 trivial tasks", run_map, TRIVIAL, 500_000, UpperBound(10)),
        *make_cpu_workloads("submitted", "submit 100,000 trivial tasks", run_submits, TRIVIAL, 100_000, UpperBound(10)),
        *make_cpu_workloads("unbatched", "map over 100,000, unbatched", run_map, UNBATCHED, 100_000, UpperBound(10)),
        *make_cpu_workloads("chained", "chain of 10,000", run_chain, TRIVIAL, 10_000, None),
        *make_cpu_workloads("single", "5,000 round trips", run_round_trips, TRIVIAL, 5_000, None),
        Workload(
            "one-second-10000",
            "map over 50,000 tasks of 1 s, 10,000 workers",
            "µs of CPU per task",
            functools.partial(measure_cpu_per_task, run_map, ONE_SECOND, 50_000),
            LARGE_GROUP_COUNT,
        ),
        Workload("idle-10000", "10,000 idle workers", "% of a core", measure_idle_cpu, LARGE_GROUP_COUNT),
        Workload("queue-submit", "submit a million tasks with no workers", "s", time_queueing, 10**6, UpperBound(20)),
        Workload(
            "queue-time",
            "queue a million tasks over a raw connection",
            "s",
            lambda _, task_count: measure_raw_queueing(task_count)[0],
            10**6,
            UpperBound(20),
        ),
        Workload(
            "queue-memory",
            "scheduler memory, independent tasks",
            "bytes per task",
            lambda _, task_count: measure_raw_queueing(task_count)[1],
            10**6,
            UpperBound(1000),
        ),
        Workload(
            "queue-memory-chained",
            "scheduler memory, chained tasks",
            "bytes per task",
            lambda _, task_count: measure_raw_queueing(task_count, chained=True)[1],
            10**6,
            UpperBound(1000),
        ),
        make_restart_workload("groups", "1,000 groups reconnect after a restart", 30),
        make_restart_workload("status", "maximum status latency after a restart", 1),
        make_restart_workload("dashboard", "maximum dashboard latency after a restart", 1),
        Workload(
            "restart-overloaded",
            "maximum status latency after a restart, scheduler saturated",
            "s",
            lambda _, group_count: measure_restart(group_count, UNBATCHED, tasks_per_worker=30)["status"],
            LARGE_GROUP_COUNT,
            UpperBound(1),
        ),
    ),
)

if __name__ == "__main__":
    sampling.run_without_cluster(SUITE)

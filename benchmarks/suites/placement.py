"""The scheduler core only: the cost of placing a task should not depend on the number of workers and tag sets."""

import functools
import random
import time

from benchmarks import sampling
from benchmarks.adapters import Adapter
from benchmarks.internals.scheduler_core import CoreDriver
from benchmarks.measurement import check_equal
from benchmarks.targets import RelativeBound
from benchmarks.workload import Suite, Workload

TASK_COUNT = 30_000
WORKERS_PER_TAG_SET = 10
FUNCTION_NAME = "task"
# Tasks of this duration are not batched, so each is placed separately.
TASK_SECONDS = 1.0


def time_placement(tasks_per_worker: float, _: Adapter, tag_set_count: int) -> float:
    """Return the core's CPU microseconds to submit, place, finish and release one task.

    There is one group for each of `tag_set_count` tag sets, and a constant backlog of `tasks_per_worker` unfinished
    tasks per worker. Each task requires one whole tag set, one tag that many sets share, or no tags.
    """
    driver = CoreDriver()
    tag_sets = [(f"rack:{index // 10}", f"set:{index}", f"site:{index % 7}") for index in range(tag_set_count)]
    for index, tags in enumerate(tag_sets):
        driver.add_group(str(index), WORKERS_PER_TAG_SET, tags)
    backlog_size = int(tasks_per_worker * tag_set_count * WORKERS_PER_TAG_SET)
    rng = random.Random(1)
    required_tags = [rng.choice(tag_sets) for _ in range(backlog_size + TASK_COUNT)]
    if tag_set_count > 1:
        required_tags = [rng.choices((tags, tags[-1:], ()), (8, 1, 1))[0] for tags in required_tags]

    for task_id, tags in enumerate(required_tags, 1):
        if task_id == backlog_size + 1:
            initial_cpu_seconds = time.process_time()
        driver.submit_tasks(FUNCTION_NAME, (task_id,), tags)
        driver.schedule_tasks()
        if task_id > backlog_size:
            driver.finish_oldest_task(TASK_SECONDS)
    cpu_seconds = time.process_time() - initial_cpu_seconds
    check_equal(driver.count_finished_tasks(FUNCTION_NAME), TASK_COUNT)
    return cpu_seconds / TASK_COUNT * 1e6


def make_workloads(name: str, title: str, tasks_per_worker: float) -> tuple[Workload, Workload]:
    """Return workloads with a backlog of `tasks_per_worker` for 1 tag set, and for 1,000 relative to the first.

    They are labelled with `name` and `title`.
    """
    measure = functools.partial(time_placement, tasks_per_worker)
    small_title, large_title = f"{title}, 1 tag set and 10 workers", f"{title}, 1,000 tag sets and 10,000 workers"
    return (
        Workload(f"{name}-1", small_title, "µs per task", measure, 1),
        Workload(f"{name}-1000", large_title, "µs per task", measure, 1000, RelativeBound(2, f"{name}-1")),
    )


SUITE = Suite(
    name="placement",
    module=__name__,
    engines=("scaler",),
    workloads=(
        *make_workloads("place-free", "half the workers free", 0.5),
        *make_workloads("place-busy", "all busy, with a queue", 3),
    ),
)

if __name__ == "__main__":
    sampling.run_on_new_cluster(SUITE)

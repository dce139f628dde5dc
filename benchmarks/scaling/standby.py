"""A lower bound on mean wait at a given cost, for any policy that cannot predict batch arrivals.

Each batch independently selects a number of standby groups, and is charged their idle cost. At any price per
worker-second, the best selections minimize wait plus priced cost. docs/scaling.md lists the assumptions.
"""

from collections.abc import Iterator, Sequence
from heapq import heapify, heapreplace, nlargest
from itertools import accumulate
from math import ceil
from typing import NamedTuple

import numpy

from benchmarks.scaling.workloads import Batch, Platform
from benchmarks.scaling.world import STARTUP_SPREAD

PRICES = numpy.geomspace(1e4, 1e-12, 800)  # seconds of mean wait per worker-second; descending, so costs ascend


class StandbyOption(NamedTuple):
    wait_seconds: float  # summed over the batch's tasks
    cost_seconds: float  # excluding task execution time


class StandbyBound:
    def __init__(self, workloads: Sequence[Sequence[Batch]], platform: Platform) -> None:
        self._waits, self._costs = numpy.zeros((2, len(PRICES)))
        for batches in workloads:
            if any(batch.follows_previous for batch in batches):
                continue  # arrival times depend on the policy, so the bound does not apply
            task_count = sum(len(batch.durations_seconds) for batch in batches)
            self._costs += sum(sum(batch.durations_seconds) for batch in batches) / len(workloads)
            for tags in {batch.tags for batch in batches}:
                for options in _StandbyModel(platform).iterate_options(
                    [batch for batch in batches if batch.tags == tags]
                ):
                    waits, costs = numpy.array(options).T
                    best_indices = (waits / task_count + numpy.outer(PRICES, costs)).argmin(axis=1)
                    self._waits += waits[best_indices] / task_count / len(workloads)
                    self._costs += costs[best_indices] / len(workloads)

    def get_wait_seconds(self, cost_seconds: float) -> float:
        return float(numpy.interp(cost_seconds, self._costs, self._waits))


class _TaskInterval(NamedTuple):
    """The earliest possible execution interval of a task from a previous batch."""

    ready_at: float
    start: float
    end: float


class _StandbyModel:
    def __init__(self, platform: Platform) -> None:
        self._group_size = platform.group_workers
        self._min_startup_seconds = platform.startup_seconds * (1 - STARTUP_SPREAD)
        self._max_startup_seconds = platform.startup_seconds * (1 + STARTUP_SPREAD)
        self._intervals: list[_TaskInterval] = []
        # Groups are requested only for queued tasks, so a running nth group has accrued idle cost since the last
        # batch that could use n groups.
        self._unneeded_seconds: list[float] = []

    def iterate_options(self, batches: list[Batch]) -> Iterator[list[StandbyOption]]:
        first_start = batches[0].at + self._min_startup_seconds
        # A policy cannot identify the last batch, so it incurs one extra standby period.
        last_batch_factor = len(batches) / max(1, len(batches) - 1)
        for batch in batches:
            # With Poisson arrivals, a standby group's expected idle time is the mean inter-arrival time.
            mean_gap_seconds = batch.mean_gap_seconds if self._intervals else 0
            all_done_at = max(
                (interval.end + self._max_startup_seconds for interval in self._intervals), default=batch.at
            )
            standby_seconds = (mean_gap_seconds or max(0, batch.at - all_done_at)) * last_batch_factor
            self._intervals = [
                interval for interval in self._intervals if interval.end + self._max_startup_seconds >= batch.at
            ]
            max_groups = ceil((len(self._intervals) + len(batch.durations_seconds)) / self._group_size)
            start = max(batch.at, first_start)
            running_count = sum(interval.start <= batch.at < interval.end for interval in self._intervals)
            # Without a standby worker, these tasks exceed the wait that was charged to their own batch.
            overdue_count = sum(
                interval.ready_at + self._max_startup_seconds <= batch.at < interval.end for interval in self._intervals
            )
            yield [
                StandbyOption(
                    wait + standby_seconds * max(0, overdue_count - worker_count),
                    cost + standby_seconds * (worker_count - running_count),
                )
                for worker_count, (wait, cost) in (
                    *self._iterate_warm_options(batch, start, max_groups),
                    *self._iterate_cold_options(batch, mean_gap_seconds, max_groups),
                )
            ]
            surplus_seconds = self._unneeded_seconds[max_groups:]
            self._unneeded_seconds = [0] * max_groups + [seconds + standby_seconds for seconds in surplus_seconds]
            self._intervals += [_TaskInterval(batch.at, start, start + seconds) for seconds in batch.durations_seconds]

    def _iterate_warm_options(self, batch: Batch, start: float, max_groups: int) -> Iterator[tuple[int, StandbyOption]]:
        """Yield the worker counts and options of `batch` at `start`, for up to `max_groups` standby groups.

        New groups are assumed free.
        """
        for group_count, unneeded_seconds in enumerate(accumulate(self._unneeded_seconds[:max_groups]), 1):
            worker_count = group_count * self._group_size
            free_at = nlargest(worker_count, [*(interval.end for interval in self._intervals), *[start] * worker_count])
            free_at += [
                batch.at + seconds for seconds in self._estimate_startups(max_groups - group_count)
            ] * self._group_size
            yield (
                worker_count,
                StandbyOption(self._compute_total_wait(batch, free_at), unneeded_seconds * self._group_size),
            )

    def _iterate_cold_options(
        self, batch: Batch, mean_gap_seconds: float, max_groups: int
    ) -> Iterator[tuple[int, StandbyOption]]:
        """Yield the options of `batch` for up to `max_groups` groups, none on standby, given `mean_gap_seconds`.

        Concurrent batches share the startup cost.
        """
        for group_count in range(1, max_groups + 1):
            first_seconds = self._estimate_startups(group_count)[0]
            free_at = [
                batch.at + max(first_seconds, seconds) for seconds in self._estimate_startups(max_groups)
            ] * self._group_size
            concurrent_batches = first_seconds / mean_gap_seconds if mean_gap_seconds else 0
            wait_seconds = (
                self._compute_total_wait(batch, free_at) * (1 + concurrent_batches / 2) / (1 + concurrent_batches)
            )
            yield (
                0,
                StandbyOption(wait_seconds, group_count * self._group_size * first_seconds / (1 + concurrent_batches)),
            )

    def _estimate_startups(self, group_count: int) -> list[float]:
        """Return the expected startup times, in ascending order, of `group_count` concurrently requested groups."""
        return numpy.linspace(self._min_startup_seconds, self._max_startup_seconds, group_count + 2)[1:-1].tolist()

    def _compute_total_wait(self, batch: Batch, free_at: list[float]) -> float:
        """Sum the waits of `batch` on workers free at `free_at`, each capped at the maximum startup time."""
        heapify(free_at)
        total_seconds = 0.0
        for seconds in batch.durations_seconds:
            start = heapreplace(free_at, free_at[0] + seconds)
            total_seconds += min(start - batch.at, self._max_startup_seconds)
        return total_seconds

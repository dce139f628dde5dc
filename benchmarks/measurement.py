"""Utilities that workloads use to measure time and CPU usage, and to verify results."""

import reprlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    import psutil

MEGABYTE = 1_000_000
FLOATS_PER_MEGABYTE = MEGABYTE // 8


class WrongResultError(Exception):
    pass


def check_equal(actual: object, expected: object) -> None:
    if actual != expected:
        raise WrongResultError(f"expected {reprlib.repr(expected)}, got {reprlib.repr(actual)}")


class Stopwatch:
    """A context manager that measures the wall-clock time of its block."""

    seconds: float

    def __enter__(self) -> Self:
        self._start_time = time.perf_counter()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.seconds = time.perf_counter() - self._start_time

    @property
    def milliseconds(self) -> float:
        return self.seconds * 1e3

    @property
    def microseconds(self) -> float:
        return self.seconds * 1e6


def measure_median_ratio(measure: Callable[[], float], measure_baseline: Callable[[], float], pair_count: int) -> float:
    """Return the median of `pair_count` ratios `measure() / measure_baseline()`.

    The two calls alternate, so that changes in machine load affect both equally.
    """
    return statistics.median(measure() / measure_baseline() for _ in range(pair_count))


def get_cpu_seconds(processes: Sequence[psutil.Process]) -> float:
    """Return the total user and system CPU time of `processes`."""
    return sum(times.user + times.system for times in (process.cpu_times() for process in processes))


def measure_cpu_percent(processes: Sequence[psutil.Process], duration_seconds: float) -> float:
    """Sleep for `duration_seconds`, and return the CPU usage of `processes` meanwhile as a percentage of one core."""
    initial_cpu_seconds = get_cpu_seconds(processes)
    time.sleep(duration_seconds)
    return 100 * (get_cpu_seconds(processes) - initial_cpu_seconds) / duration_seconds


def list_cluster_processes() -> list[psutil.Process]:
    """Return this process and all its live descendants, including daemons that its parent shell has adopted."""
    import psutil

    parent_shell = psutil.Process(psutil.Process().ppid())
    return [process for process in parent_shell.children(recursive=True) if process.status() != psutil.STATUS_ZOMBIE]

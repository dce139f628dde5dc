"""Scaler only: the time to return a large array, compared with the machine's lower bound without any engine."""

from concurrent.futures import ThreadPoolExecutor

from benchmarks import sampling
from benchmarks.adapters import WORKER_COUNT, Adapter
from benchmarks.measurement import FLOATS_PER_MEGABYTE, Stopwatch, check_equal, measure_median_ratio
from benchmarks.suites import peers
from benchmarks.workload import Suite, Workload

PAIR_COUNT = 15


def time_local_array(_: Adapter, megabytes: int) -> float:
    """Return the milliseconds to fill an array of `megabytes`, copy it with all cores, and sum the copy.

    NumPy requests huge pages for both arrays.
    """
    import numpy

    length, fill_value = megabytes * FLOATS_PER_MEGABYTE, peers.generate_fill_value()
    with ThreadPoolExecutor(WORKER_COUNT) as executor, Stopwatch() as elapsed:
        array = peers.make_array(length, fill_value)
        copy = numpy.empty_like(array)
        list(executor.map(numpy.copyto, numpy.array_split(copy, WORKER_COUNT), numpy.array_split(array, WORKER_COUNT)))
        result = peers.sum_array(copy)
    check_equal(result, length * fill_value)
    return elapsed.milliseconds


def measure_return_overhead(adapter: Adapter, megabytes: int) -> float:
    """On `adapter`, return the time for a task to return an array of `megabytes`, divided by `time_local_array`."""
    return measure_median_ratio(
        lambda: peers.time_returned_array(adapter, megabytes), lambda: time_local_array(adapter, megabytes), PAIR_COUNT
    )


SUITE = Suite(
    name="floor",
    module=__name__,
    engines=("scaler",),
    workloads=(
        Workload("floor-local", "fill, copy and sum 200 MB in one process", "ms", time_local_array, 200),
        Workload("floor-return", "a task returns 200 MB", "time / single-process time", measure_return_overhead, 200),
    ),
)

if __name__ == "__main__":
    sampling.run_on_new_cluster(SUITE)

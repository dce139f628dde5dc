"""Executors, joblib, Dask collections, parfun and pargraph on Scaler, compared with their usual backends."""

import functools
import os
from collections.abc import Callable
from typing import Any

from benchmarks import sampling
from benchmarks.adapters import WORKER_COUNT, Adapter
from benchmarks.measurement import FLOATS_PER_MEGABYTE, MEGABYTE, Stopwatch, check_equal
from benchmarks.suites.task_patterns import build_binary_tree, time_increments
from benchmarks.targets import NO_SLOWER_THAN_PEERS, Speedup
from benchmarks.workload import Suite, Workload

LARGE_CALL_COUNT = 8
CHUNK_MEGABYTES = 8
SMALL_TABLE_ROW_COUNT = 100
BYTES_PER_ROW = 20
NUMBERS_PER_PARTITION = 10

ENGINES_WITHOUT_EXECUTOR = ("dask-collections", "opengris-parfun")
ENGINES_WITHOUT_JOBLIB = ("process-pool", "dask-collections", "opengris-parfun")
ENGINES_WITHOUT_PARFUN = ("loky", "dask-collections")
ENGINES_WITHOUT_DASK = ("process-pool", "loky", "opengris-parfun")


def increment(number: int) -> int:
    return number + 1


def add(left: int, right: int) -> int:
    return left + right


def sum_values(values: Any) -> float:
    return float(values.to_numpy().sum() if hasattr(values, "columns") else values.sum())


def generate_array(megabytes: int) -> Any:
    """Return a float array of `megabytes` with a random offset. Its elements are integers, so its sums are exact."""
    import numpy

    return numpy.arange(megabytes * FLOATS_PER_MEGABYTE, dtype=float) % 1000 + os.urandom(1)[0]


def time_executor_small(adapter: Adapter, task_count: int) -> float:
    """On `adapter`, return the microseconds per task for `Executor.map` over `task_count` numbers."""
    return time_increments(lambda: list(adapter.get_executor().map(increment, range(task_count))), task_count)


def time_executor_frames(adapter: Adapter, megabytes: int) -> float:
    """On `adapter`, return the milliseconds for `Executor.map` over `LARGE_CALL_COUNT` data frames of `megabytes`
    each.
    """
    import pandas

    frames = [pandas.DataFrame(generate_array(megabytes).reshape(-1, 10)) for _ in range(LARGE_CALL_COUNT)]
    with Stopwatch() as elapsed:
        results = list(adapter.get_executor().map(sum_values, frames))
    check_equal(results, list(map(sum_values, frames)))
    return elapsed.milliseconds


def compute_column_maxima(table: Any) -> Any:
    import pyarrow.compute

    return pyarrow.table({name: [pyarrow.compute.max(table[name])] for name in table.column_names})


def time_tables(adapter: Adapter, table_count: int, row_count: int) -> Stopwatch:
    """On `adapter`, time `Executor.map` over `table_count` Arrow tables of `row_count` rows each."""
    import numpy
    import pyarrow

    numbers = numpy.arange(row_count) + 10**7 + os.urandom(1)[0]
    columns = (pyarrow.array(numbers + index) for index in range(table_count))
    tables = [pyarrow.table({"number": column, "text": column.cast("string")}) for column in columns]
    with Stopwatch() as elapsed:
        results = list(adapter.get_executor().map(compute_column_maxima, tables))
    check_equal(results, [table.slice(row_count - 1) for table in tables])
    return elapsed


def time_small_tables(adapter: Adapter, table_count: int) -> float:
    """On `adapter`, return the microseconds per task for `table_count` Arrow tables of `SMALL_TABLE_ROW_COUNT` rows."""
    return time_tables(adapter, table_count, SMALL_TABLE_ROW_COUNT).microseconds / table_count


def time_large_tables(adapter: Adapter, megabytes: int) -> float:
    """On `adapter`, return the milliseconds for `LARGE_CALL_COUNT` Arrow tables of `megabytes` each."""
    return time_tables(adapter, LARGE_CALL_COUNT, megabytes * MEGABYTE // BYTES_PER_ROW).milliseconds


def time_with_joblib(adapter: Adapter, run_job: Callable[[], Any], expected: Any) -> Stopwatch:
    """Time `run_job()` with `adapter` as the joblib backend. Its result must equal `expected`."""
    import joblib

    with joblib.parallel_config(adapter.get_joblib_backend(), n_jobs=WORKER_COUNT), Stopwatch() as elapsed:
        result = run_job()
    check_equal(result, expected)
    return elapsed


def map_with_joblib(function: Callable[[Any], Any], items: Any) -> list[Any]:
    from joblib import Parallel, delayed

    return Parallel()(delayed(function)(item) for item in items)


def time_joblib_small(adapter: Adapter, call_count: int) -> float:
    """On `adapter`, return the microseconds per call for `call_count` trivial joblib calls."""
    run_job = functools.partial(map_with_joblib, increment, range(call_count))
    return time_with_joblib(adapter, run_job, list(range(1, call_count + 1))).microseconds / call_count


def time_joblib_large(adapter: Adapter, megabytes: int) -> float:
    """On `adapter`, return the milliseconds for `LARGE_CALL_COUNT` joblib calls that sum one array of `megabytes`."""
    array = generate_array(megabytes)
    run_job = functools.partial(map_with_joblib, sum_values, [array] * LARGE_CALL_COUNT)
    return time_with_joblib(adapter, run_job, [sum_values(array)] * LARGE_CALL_COUNT).milliseconds


def get_first_value(values: Any) -> float:
    return float(values[0])


def time_joblib_shared_array(adapter: Adapter, call_count: int) -> float:
    """On `adapter`, return the microseconds per call for `call_count` trivial joblib calls that share one array
    argument.
    """
    array = generate_array(CHUNK_MEGABYTES)
    run_job = functools.partial(map_with_joblib, get_first_value, [array] * call_count)
    return time_with_joblib(adapter, run_job, [get_first_value(array)] * call_count).microseconds / call_count


def time_grid_search(adapter: Adapter, row_count: int) -> float:
    """On `adapter`, return the milliseconds for a scikit-learn grid search on a data set of `row_count` rows."""
    from sklearn.datasets import make_classification
    from sklearn.model_selection import GridSearchCV
    from sklearn.tree import DecisionTreeClassifier

    data = make_classification(row_count, random_state=0)

    def run_search() -> list[float]:
        grid = GridSearchCV(DecisionTreeClassifier(random_state=0), {"max_depth": [1, 2, 3, 4]}, refit=False)
        return list(grid.fit(*data).cv_results_["mean_test_score"])

    return time_with_joblib(adapter, run_search, run_search()).milliseconds


def time_with_dask(adapter: Adapter, collection: Any, expected: Any) -> Stopwatch:
    """Time `collection.compute()` with `adapter` as the Dask scheduler. Its result must equal `expected`."""
    with Stopwatch() as elapsed:
        result = collection.compute(scheduler=adapter.get_dask_scheduler())
    check_equal(result, expected)
    return elapsed


def time_delayed(adapter: Adapter, addition_count: int) -> float:
    """On `adapter`, return the microseconds per task for a binary tree of `addition_count` `dask.delayed` additions."""
    import dask

    nodes = build_binary_tree(range(addition_count + 1), lambda left, right: dask.delayed(add)(left, right))
    return time_with_dask(adapter, nodes[-1], sum(range(addition_count + 1))).microseconds / addition_count


def time_bag(adapter: Adapter, partition_count: int) -> float:
    """On `adapter`, return the milliseconds to map and sum a Dask bag of `partition_count` partitions."""
    import dask.bag

    numbers = range(NUMBERS_PER_PARTITION * partition_count)
    bag = dask.bag.from_sequence(numbers, npartitions=partition_count).map(increment).sum()
    return time_with_dask(adapter, bag, sum(numbers) + len(numbers)).milliseconds


def time_array(chunk_length: int, adapter: Adapter, axis_length: int) -> float:
    """On `adapter`, return the milliseconds for `(x + x.T).sum()` on a square Dask array of `axis_length` and
    `chunk_length`.
    """
    import dask.array

    fill_value = float(os.urandom(1)[0])
    array = dask.array.full((axis_length, axis_length), fill_value, chunks=chunk_length).map_blocks(increment)
    return time_with_dask(adapter, (array + array.T).sum(), 2 * (fill_value + 1) * axis_length**2).milliseconds


def time_data_frame(adapter: Adapter, megabytes: int) -> float:
    """On `adapter`, return the milliseconds for a group-by on a Dask data frame of `megabytes`."""
    import dask.dataframe
    import pandas

    values = generate_array(megabytes // 2)
    frame = pandas.DataFrame({"key": values.astype(int) % 100, "value": values})
    dask_frame = dask.dataframe.from_pandas(frame, npartitions=megabytes // CHUNK_MEGABYTES)
    max_group_sum = dask_frame.groupby("key").value.sum().max()
    return time_with_dask(adapter, max_group_sum, frame.groupby("key").value.sum().max()).milliseconds


def time_with_parfun(
    adapter: Adapter,
    function: Any,
    partition_function: Any,
    values: Any,
    partition_count: int,
    allow_nested_tasks: bool = True,
) -> Stopwatch:
    """On `adapter`, time `function` under parfun, with `values` split into `partition_count` parts by
    `partition_function`.

    With `allow_nested_tasks`, which is parfun's default, parfun also sends its backend to each task and initializes it.
    """
    import parfun
    from parfun.kernel.parallel_function import ParallelFunction

    if not parfun.get_parallel_backend():
        parfun.set_parallel_backend(adapter.create_parfun_backend(allow_nested_tasks))
    # Equivalent to parfun's decorator, which would make every engine's worker processes import parfun.
    parallel_function = ParallelFunction(
        function,
        "sum",
        parfun.per_argument(values=partition_function),
        sum,
        fixed_partition_size=len(values) // partition_count,
    )
    with Stopwatch() as elapsed:
        result = parallel_function(values)
    check_equal(result, function(values))
    return elapsed


def sum_list(values: list[int]) -> int:
    return sum(values)


def time_parfun_small(adapter: Adapter, partition_count: int, allow_nested_tasks: bool = True) -> float:
    """Return the microseconds per task for parfun to sum a list in `partition_count` partitions.

    `adapter` and `allow_nested_tasks` are passed to `time_with_parfun`.
    """
    from parfun.py_list import by_chunk

    numbers = list(range(NUMBERS_PER_PARTITION * partition_count))
    elapsed = time_with_parfun(adapter, sum_list, by_chunk, numbers, partition_count, allow_nested_tasks)
    return elapsed.microseconds / partition_count


def time_parfun_large(adapter: Adapter, megabytes: int) -> float:
    """On `adapter`, return the milliseconds for parfun to sum a data frame in `LARGE_CALL_COUNT` partitions of
    `megabytes` each.
    """
    import pandas
    from parfun.dataframe import by_row

    frame = pandas.DataFrame(generate_array(LARGE_CALL_COUNT * megabytes).reshape(-1, 10))
    return time_with_parfun(adapter, sum_values, by_row, frame, LARGE_CALL_COUNT).milliseconds


def time_with_pargraph(adapter: Adapter, value: Any, addition_count: int) -> Stopwatch:
    """On `adapter`, time a pargraph binary tree of `addition_count` additions, in which every leaf is `value`."""
    import numpy
    import pargraph

    @pargraph.graph
    def sum_tree(leaf: Any) -> Any:
        leaves = [leaf] * (addition_count + 1)
        return build_binary_tree(leaves, lambda left, right: pargraph.delayed(add)(left, right))[-1]

    tasks, keys = sum_tree.to_graph().to_dict(leaf=value)
    with Stopwatch() as elapsed:
        (result,) = pargraph.GraphEngine(adapter).get(tasks, keys)
    check_equal(numpy.array_equal(result, value * (addition_count + 1)), True)
    return elapsed


def time_pargraph_small(adapter: Adapter, addition_count: int) -> float:
    """On `adapter`, return the microseconds per task for a pargraph tree of `addition_count` integer additions."""
    return time_with_pargraph(adapter, 1, addition_count).microseconds / addition_count


def time_pargraph_large(adapter: Adapter, megabytes: int) -> float:
    """On `adapter`, return the milliseconds for a pargraph tree that adds `LARGE_CALL_COUNT` arrays of `megabytes`
    each.
    """
    return time_with_pargraph(adapter, generate_array(megabytes), LARGE_CALL_COUNT - 1).milliseconds


make_executor_workload = functools.partial(
    Workload, target=NO_SLOWER_THAN_PEERS, unsupported_by=ENGINES_WITHOUT_EXECUTOR
)
make_joblib_workload = functools.partial(Workload, target=NO_SLOWER_THAN_PEERS, unsupported_by=ENGINES_WITHOUT_JOBLIB)
make_parfun_workload = functools.partial(Workload, target=NO_SLOWER_THAN_PEERS, unsupported_by=ENGINES_WITHOUT_PARFUN)
make_dask_workload = functools.partial(Workload, target=NO_SLOWER_THAN_PEERS, unsupported_by=ENGINES_WITHOUT_DASK)
make_fine_grained_dask_workload = functools.partial(make_dask_workload, target=Speedup(3))

time_small_chunks = functools.partial(time_array, 100)
time_large_chunks = functools.partial(time_array, 1_000)
time_parfun_without_nesting = functools.partial(time_parfun_small, allow_nested_tasks=False)

SUITE = Suite(
    name="integrations",
    module=__name__,
    engines=("scaler", "process-pool", "loky", "dask-collections", "opengris-parfun"),
    workloads=(
        make_executor_workload("executor-small", "executor: map over 3,000", "µs per task", time_executor_small, 3_000),
        make_executor_workload("executor-large", "executor: 8 data frames of 16 MB", "ms", time_executor_frames, 16),
        make_executor_workload(
            "arrow-small", "executor: 1,000 Arrow tables of 2 kB", "µs per task", time_small_tables, 1_000
        ),
        make_executor_workload("arrow-large", "executor: 8 Arrow tables of 16 MB", "ms", time_large_tables, 16),
        make_joblib_workload("joblib-small", "joblib: 5,000 trivial calls", "µs per call", time_joblib_small, 5_000),
        make_joblib_workload(
            "joblib-mixed", "joblib: 3,000 trivial calls share 8 MB", "µs per call", time_joblib_shared_array, 3_000
        ),
        make_joblib_workload("joblib-large", "joblib: 8 calls share 100 MB", "ms", time_joblib_large, 100),
        make_joblib_workload("joblib-search", "scikit-learn: grid search, 20 fits", "ms", time_grid_search, 2_000),
        make_fine_grained_dask_workload(
            "dask-delayed", "Dask: tree of 511 delayed additions", "µs per task", time_delayed, 511
        ),
        make_fine_grained_dask_workload("dask-bag", "Dask: bag of 300 partitions", "ms", time_bag, 300),
        make_fine_grained_dask_workload(
            "dask-array-small", "Dask: (x + x.T).sum(), 225 chunks of 80 kB", "ms", time_small_chunks, 1_500
        ),
        make_dask_workload(
            "dask-array-large", "Dask: (x + x.T).sum(), 25 chunks of 8 MB", "ms", time_large_chunks, 5_000
        ),
        make_dask_workload("dask-frame", "Dask: group a data frame of 64 MB", "ms", time_data_frame, 64),
        make_parfun_workload("parfun-small", "parfun: 500 partitions of a list", "µs per task", time_parfun_small, 500),
        make_parfun_workload(
            "parfun-flat", "parfun: 500 partitions, without nesting", "µs per task", time_parfun_without_nesting, 500
        ),
        make_parfun_workload(
            "parfun-few", "parfun: 10 partitions, without nesting", "µs per task", time_parfun_without_nesting, 10
        ),
        make_parfun_workload(
            "parfun-large", "parfun: 8 partitions of 16 MB of a data frame", "ms", time_parfun_large, 16
        ),
        make_executor_workload(
            "pargraph-small", "pargraph: tree of 511 additions", "µs per task", time_pargraph_small, 511
        ),
        make_executor_workload(
            "pargraph-large", "pargraph: tree of 7 additions of 16 MB", "ms", time_pargraph_large, 16
        ),
    ),
)

if __name__ == "__main__":
    sampling.run_on_new_cluster(SUITE)

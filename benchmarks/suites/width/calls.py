"""Workloads that vary functions, arguments, results and task options. Each returns microseconds per task."""

import os
import random
from collections.abc import Callable
from typing import Any

from benchmarks.adapters import Adapter, Function
from benchmarks.measurement import Stopwatch, check_equal
from benchmarks.suites.task_patterns import time_increments

TAGS = tuple(f"site{index}" for index in range(10))
FRAME_ROW_COUNT = 1_000
FRAME_COLUMNS = ("open", "high", "low", "close")


def time_submissions(adapter: Adapter, task_count: int, submit: Callable[[int], Any]) -> float:
    """On `adapter`, time `task_count` calls of `submit(number)`, which returns a future of `number + 1`, and their
    results.
    """
    return time_increments(lambda: adapter.gather([submit(number) for number in range(task_count)]), task_count)


def time_new_functions(make_adder: Callable[[int], Function], adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time `task_count` tasks, each with a new function from `make_adder`."""
    return time_submissions(adapter, task_count, lambda number: adapter.submit_single_use(make_adder(number), 1))


def time_keyword_calls(add: Function, adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time `task_count` calls of `add` with keyword arguments."""
    return time_submissions(adapter, task_count, lambda number: adapter.submit(add, left=number, right=1))


def time_tagged_tasks(increment: Function, adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time `task_count` calls of `increment` whose required tag cycles through `TAGS`."""
    return time_submissions(
        adapter, task_count, lambda number: adapter.submit_with_tag(TAGS[number % len(TAGS)], increment, number)
    )


def time_prioritized_tasks(increment: Function, priority_count: int, adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time `task_count` calls of `increment`, each with a random priority in `range(priority_count)`."""
    priorities = random.Random(0).choices(range(priority_count), k=task_count)
    return time_submissions(
        adapter, task_count, lambda number: adapter.submit_with_priority(priorities[number], increment, number)
    )


def time_user_class(trade_class: type, double_trade: Function, adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time `task_count` calls of `double_trade`, whose argument and result are instances of
    `trade_class`.
    """
    trades = [trade_class(f"bond-{number}", number) for number in range(task_count)]
    with Stopwatch() as elapsed:
        results = adapter.submit_and_gather(double_trade, trades)
    # Compare fields, because some engines return instances of a copy of the class.
    check_equal(
        [(trade.name, trade.quantity) for trade in results], [(trade.name, 2 * trade.quantity) for trade in trades]
    )
    return elapsed.microseconds / task_count


def time_frames(get_first_half: Function, adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time `task_count` calls of `get_first_half`, whose argument and result are data frames."""
    import numpy
    import pandas

    tables = numpy.random.default_rng().random((task_count, FRAME_ROW_COUNT, len(FRAME_COLUMNS)))
    frames = [pandas.DataFrame(table, columns=FRAME_COLUMNS) for table in tables]
    with Stopwatch() as elapsed:
        results = adapter.submit_and_gather(get_first_half, frames)
    check_equal(
        [result.equals(get_first_half(frame)) for result, frame in zip(results, frames, strict=True)],
        [True] * task_count,
    )
    return elapsed.microseconds / task_count


def time_results(repeat_bytes: Function, byte_count: int, adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time `task_count` calls of `repeat_bytes`, each of which returns `byte_count` bytes."""
    # Distinct seeds prevent a content-addressed store from deduplicating the results.
    seeds = [os.urandom(8) for _ in range(task_count)]
    with Stopwatch() as elapsed:
        results = adapter.gather([adapter.submit(repeat_bytes, seed, byte_count) for seed in seeds])
    check_equal(
        [result == repeat_bytes(seed, byte_count) for result, seed in zip(results, seeds, strict=True)],
        [True] * task_count,
    )
    return elapsed.microseconds / task_count

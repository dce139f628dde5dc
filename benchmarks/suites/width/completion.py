"""Workloads for failure, cancellation and the APIs that wait for results. Each returns microseconds per task."""

import asyncio
from typing import Any

from benchmarks.adapters import Adapter, Function
from benchmarks.measurement import Stopwatch, check_equal
from benchmarks.suites.task_patterns import time_increments

# Long enough that nearly all tasks are still queued, but short, because some engines let a running task finish.
CANCELLED_TASK_SECONDS = 0.02


def time_failures(raise_error: Function, adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time `task_count` calls of `raise_error`, until the client has received every exception."""

    def get_error_message(future: Any) -> str:
        try:
            adapter.get_result(future)
        except ValueError as error:
            return str(error)
        return ""

    with Stopwatch() as elapsed:
        messages = [
            get_error_message(future)
            for future in [adapter.submit(raise_error, number) for number in range(task_count)]
        ]
    check_equal([f"error {number}." in message for number, message in enumerate(messages)], [True] * task_count)
    return elapsed.microseconds / task_count


def time_cancellation(sleep: Function, adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time the cancellation of `task_count` calls of `sleep`, until a task submitted after them has
    finished.
    """
    first_future, *futures = (adapter.submit(sleep, CANCELLED_TASK_SECONDS) for _ in range(1 + task_count))
    check_equal(adapter.get_result(first_future), CANCELLED_TASK_SECONDS)
    with Stopwatch() as elapsed:
        adapter.cancel(futures)
        result = adapter.get_result(adapter.submit(sleep, 0))
    check_equal(result, 0)
    uncancelled = [future for future in futures if not adapter.is_cancelled(future)]
    check_equal(adapter.gather(uncancelled), [CANCELLED_TASK_SECONDS] * len(uncancelled))
    check_equal(len(uncancelled) < task_count, True)
    return elapsed.microseconds / task_count


def time_as_completed(increment: Function, adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time `task_count` calls of `increment` whose results are read in completion order."""
    with Stopwatch() as elapsed:
        results = list(
            adapter.iterate_as_completed([adapter.submit(increment, number) for number in range(task_count)])
        )
    check_equal(sorted(results), list(range(1, task_count + 1)))
    return elapsed.microseconds / task_count


def time_imap(increment: Function, adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time a streaming map of `increment` over `task_count` numbers."""
    return time_increments(lambda: list(adapter.imap(increment, range(task_count))), task_count)


def time_await(increment: Function, adapter: Adapter, task_count: int) -> float:
    """On `adapter`, time `task_count` coroutines, each of which awaits one call of `increment`."""

    async def await_task(number: int) -> int:
        return await adapter.make_awaitable(adapter.submit(increment, number))

    async def await_all_tasks() -> list[int]:
        return await asyncio.gather(*map(await_task, range(task_count)))

    return time_increments(lambda: adapter.run_coroutine(await_all_tasks), task_count)

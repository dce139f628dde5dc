"""Estimates the duration of queued tasks, from finished tasks and from the ages of running ones."""

from collections.abc import Iterable
from dataclasses import dataclass

from scaler.scheduler.core.state import FunctionStatistics, ReadyQueue, Worker

MIN_TASK_SECONDS = 1e-5  # about the engine's own overhead per task
WINDOW_CALLS = 32  # enough for a stable mean, and few enough to follow a function whose arguments change
# Tuned. Until a call has ended, the oldest one's age is only a lower bound, and durations span orders of magnitude.
UNFINISHED_AGE_FACTOR = 20
SAMPLES_PER_QUEUE = 4  # a queue may mix functions


@dataclass(slots=True)
class _MovingWindow:
    """The count and total duration of about the last `WINDOW_CALLS` calls of one function."""

    call_count: float = 0
    total_seconds: float = 0
    seen_call_count: int = 0
    seen_seconds: float = 0

    def add_new_calls(self, function: FunctionStatistics) -> None:
        call_count = self.call_count + function.measured_call_count - self.seen_call_count
        total_seconds = self.total_seconds + function.measured_seconds - self.seen_seconds
        scale = WINDOW_CALLS / max(call_count, WINDOW_CALLS)
        self.call_count, self.total_seconds = call_count * scale, total_seconds * scale
        self.seen_call_count, self.seen_seconds = function.measured_call_count, function.measured_seconds


class DurationEstimator:
    def __init__(self) -> None:
        self._windows: dict[FunctionStatistics, _MovingWindow] = {}
        self._ages_seconds: dict[FunctionStatistics, list[float]] = {}

    def sample_running_tasks(self, workers: Iterable[Worker], now: float) -> None:
        """Record the age at `now` of the first task on each of `workers`."""
        self._ages_seconds = {}
        for worker in workers:
            if worker.tasks and (submission := next(iter(worker.tasks.values())).submission):
                self._ages_seconds.setdefault(submission.function, []).append(now - worker.busy_since)
        self._windows = {function: window for function, window in self._windows.items() if function.unfinished_count}

    def estimate_mean_seconds(self, queues: Iterable[ReadyQueue], default_seconds: float) -> float:
        """Return the mean duration of the tasks in `queues`. An unmeasured function takes `default_seconds` or more."""
        task_counts: dict[FunctionStatistics, float] = {}
        for queue in queues:
            tasks = queue.tasks
            for index in (indices := range(0, len(tasks), len(tasks) // SAMPLES_PER_QUEUE + 1)):
                if queue.queued_count and (submission := tasks[index].submission):
                    function = submission.function
                    task_counts[function] = task_counts.get(function, 0) + queue.queued_count / len(indices)
        total_seconds = sum(
            count * self._estimate_function_seconds(function, default_seconds)
            for function, count in task_counts.items()
        )
        return total_seconds / sum(task_counts.values()) if task_counts else default_seconds

    def _estimate_function_seconds(self, function: FunctionStatistics, default_seconds: float) -> float:
        ages_seconds = self._ages_seconds.get(function, [0.0])
        if not function.measured_call_count:
            return max(default_seconds, UNFINISHED_AGE_FACTOR * max(ages_seconds))
        window = self._windows.setdefault(function, _MovingWindow())
        window.add_new_calls(function)
        # Short tasks finish first, so the mean of finished tasks alone would be biased low.
        call_count = max(window.call_count, min(len(ages_seconds), function.measured_call_count))
        return max((window.total_seconds + sum(ages_seconds)) / call_count, min(ages_seconds), MIN_TASK_SECONDS)

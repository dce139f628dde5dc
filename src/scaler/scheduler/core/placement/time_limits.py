"""Keeps tasks off groups whose time limit would end before the tasks do."""

from collections.abc import Iterable

from scaler.scheduler.core.state import Group, Task, TaskRequirements, Worker

# A task that was interrupted after this fraction of a group's lifetime would not finish on the next group either.
FULL_LIFETIME_FRACTION = 0.8


def fits_time_limit(task: Task, worker: Worker, groups: Iterable[Group], now: float) -> bool:
    """Return whether `worker` should start `task` at `now`, given its time limit and those of all `groups`."""
    assert task.submission
    group, function = worker.group, task.submission.function
    seconds = function.estimated_seconds or function.measured_seconds / max(1, function.measured_call_count)
    # A worker with a waiting parent accepts any task, because that parent cannot end otherwise.
    if now + seconds <= group.ends_at or not seconds or worker.waiting_parents:
        return True
    # Replacement groups would have the same limit, and the estimate may be wrong, so a new group is the last resort.
    is_new = group.ends_at - now >= FULL_LIFETIME_FRACTION * group.lifetime_seconds
    is_last_resort = group.from_butler and seconds > group.lifetime_seconds and is_new
    requirements = task.submission.queue.requirements
    return is_last_resort and not any(_can_serve_until(other, requirements, now + seconds) for other in groups)


def _can_serve_until(group: Group, requirements: TaskRequirements, deadline: float) -> bool:
    return deadline <= group.ends_at and any(
        worker.is_in_service and requirements in worker.base_class.requirements for worker in group.workers
    )

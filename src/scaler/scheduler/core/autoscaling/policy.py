"""Computes how many workers to request, and how long to keep idle groups.

The responsiveness sets a price: the worker-seconds that it is worth paying to save one task one second of waiting. Both
decisions minimize the total cost at that price, from measured task durations and start-up times. Constants that are
marked as tuned come from the simulator in `benchmarks/scaling`.
"""

from collections.abc import Sequence
from math import ceil, inf, sqrt
from typing import NamedTuple

DEFAULT_RESPONSIVENESS = 0.5
# Tuned, so that equal steps of the responsiveness have about equal effects. The price ranges from 0 to infinity.
MIDPOINT_PRICE = 0.3
PRICE_EXPONENT = 2.5

# A group is paid for until its last task ends. Tuned: the fraction of a task's duration that its other workers idle.
DRAIN_FRACTION = 0.3
# Tuned: the assumed duration, in start-up times, of a function that has never run, at responsiveness 1. An
# underestimate costs a second start-up of waiting, and an overestimate costs idle groups.
DEFAULT_TASK_STARTUPS = 0.6

MIN_IDLE_TIMEOUT_SECONDS = 0.5  # lets a client respond to a result with its next task
MAX_IDLE_PRICE = 1500  # tuned: even at responsiveness 1, a group that would save almost no waiting is released
MAX_IDLE_TIMEOUT_STARTUPS = 27  # so that a group that starts in a second is released within 30
IDLE_TIMEOUT_STEP = 1.4  # the ratio between consecutive candidate timeouts
# The next idle period is modelled as a mixture of log-logistic distributions, with weight 1 for each observed period.
# Tuned: the weights of the prior, and of a period that never ends.
PRIOR_WEIGHT, ENDLESS_WEIGHT = 0.5, 0.3
PRIOR_SHAPE = 0.7  # tuned: under the prior, a period may well be ten times shorter or longer than a start-up
OBSERVED_SHAPE = 4  # tuned: one period in 2**4 + 1 is over twice as long as the observed one that it resembles


class Load(NamedTuple):
    """The queued tasks of one demand key, and the capacity for them."""

    queued_count: int
    worker_count: int  # connected workers that can run them
    task_seconds: float
    startup_seconds: float
    group_size: int


class IdleGroup(NamedTuple):
    """An idle group, and the demand that may return for it."""

    worker_count: int
    other_worker_count: int  # in the other groups that were started for the same demand key
    startup_seconds: float
    idle_periods_seconds: Sequence[float]  # of this group and of those that it replaced
    burst_size: float  # the recent peak of concurrently runnable tasks
    task_seconds: float


class Policy:
    def __init__(self, responsiveness: float) -> None:
        self.responsiveness = responsiveness
        self._price = (
            inf if responsiveness == 1 else MIDPOINT_PRICE * (responsiveness / (1 - responsiveness)) ** PRICE_EXPONENT
        )

    def get_default_task_seconds(self, startup_seconds: float) -> float:
        """Return the assumed duration of a function that has never run, where groups start in `startup_seconds`."""
        return DEFAULT_TASK_STARTUPS * self.responsiveness * startup_seconds

    def compute_additional_workers(self, load: Load) -> int:
        """Return how many workers `load` should have beyond the connected ones, including any that are starting."""
        min_count = 0 if load.worker_count else 1
        if not (task_value_seconds := self._price * load.task_seconds):
            return min_count
        idle_seconds = load.startup_seconds + DRAIN_FRACTION * load.task_seconds * (1 - 1 / load.group_size)
        # With k tasks per worker, one more worker saves k * (k + 1) / 2 task durations of waiting.
        tasks_per_worker = max(1, sqrt(0.25 + 2 * idle_seconds / task_value_seconds) - 0.5)
        # New tasks may keep the connected workers busy, so a higher responsiveness discounts them more.
        effective_workers = load.worker_count * (1 - self.responsiveness)
        remaining_tasks = load.queued_count - effective_workers * load.startup_seconds / load.task_seconds
        return max(min_count, ceil((remaining_tasks - effective_workers * (tasks_per_worker - 1)) / tasks_per_worker))

    def compute_idle_timeout(self, group: IdleGroup) -> float:
        """Return the idle timeout of `group`, in seconds, with the least expected cost of idling and cold starts."""
        startup_seconds, timeout = group.startup_seconds, MIN_IDLE_TIMEOUT_SECONDS
        # On a loaded machine, a one-second start-up can be measured as two.
        max_timeout = MAX_IDLE_TIMEOUT_STARTUPS * max(min(startup_seconds, 1), startup_seconds - 1)
        saved_seconds = (_estimate_wait(group, 0) - _estimate_wait(group, group.worker_count)) / group.worker_count
        # Under continuous demand, idling would have cost as much as the new start-up, so at 0 a start-up is free.
        miss_cost = startup_seconds * sqrt(self.responsiveness) + min(self._price, MAX_IDLE_PRICE) * saved_seconds
        idle_cost, tail_weight = 0.0, _compute_tail_weight(timeout, group)
        costs = {timeout: tail_weight * miss_cost}
        while timeout < max_timeout:
            previous_timeout, previous_weight = timeout, tail_weight
            timeout = min(timeout * IDLE_TIMEOUT_STEP, max_timeout)
            tail_weight = _compute_tail_weight(timeout, group)
            idle_cost += (timeout - previous_timeout) * (ENDLESS_WEIGHT + (previous_weight + tail_weight) / 2)
            costs[timeout] = idle_cost + tail_weight * miss_cost
        return min(costs, key=costs.__getitem__)


def _compute_tail_weight(seconds: float, group: IdleGroup) -> float:
    """Return the mixture weight of the finite idle periods of `group` that are longer than `seconds`."""
    prior_median_seconds = max(group.startup_seconds, group.task_seconds)
    prior_weight: float = PRIOR_WEIGHT / (1 + (seconds / prior_median_seconds) ** PRIOR_SHAPE)
    return prior_weight + sum([1 / (1 + (seconds / period) ** OBSERVED_SHAPE) for period in group.idle_periods_seconds])


def _estimate_wait(group: IdleGroup, kept_worker_count: int) -> float:
    """Return the next burst's total wait in seconds, if `kept_worker_count` workers of `group` are kept."""
    worker_count = group.other_worker_count + kept_worker_count
    queued_count = max(0, group.burst_size - worker_count)
    mean_wait_seconds = (queued_count / worker_count + 1) * group.task_seconds / 2 if worker_count else inf
    return queued_count * min(mean_wait_seconds, group.startup_seconds)

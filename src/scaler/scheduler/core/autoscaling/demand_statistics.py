"""The measurements that the policy uses for one demand key: start-up times, burst sizes and idle periods."""

from collections import deque
from dataclasses import dataclass, field

from scaler.scheduler.core.autoscaling.policy import MIN_IDLE_TIMEOUT_SECONDS, Load

STARTUP_SMOOTHING = 0.3  # the weight of the latest start-up in the moving average
BURST_DECAY = 0.8  # applied at each new burst, so that one large burst is not expected indefinitely
MAX_IDLE_PERIODS = 12
MAX_RELEASED_HISTORIES = 1000


@dataclass(slots=True)
class IdleHistory:
    """A group's idle periods. Its replacement inherits them, so that the policy learns from a premature release."""

    last_needed_at: float  # when the group last had a task, or counted toward queued demand
    periods_seconds: deque[float] = field(default_factory=lambda: deque(maxlen=MAX_IDLE_PERIODS))

    def end_idle_period(self, ended_at: float) -> None:
        if ended_at - self.last_needed_at > MIN_IDLE_TIMEOUT_SECONDS:
            self.periods_seconds.append(ended_at - self.last_needed_at)
        self.last_needed_at = ended_at


@dataclass(slots=True)
class DemandStatistics:
    startup_seconds: float | None = None
    group_size: int = 1  # the workers in the latest group
    burst_size: float = 0  # in tasks
    task_seconds: float = 0
    running_group_ids: set[str] = field(default_factory=set)
    # A stack: work is packed onto the oldest groups, so the group that was released last is the first needed again.
    released_histories: deque[IdleHistory] = field(default_factory=lambda: deque(maxlen=MAX_RELEASED_HISTORIES))

    def record_startup(self, seconds: float, worker_count: int) -> None:
        self.group_size = max(1, worker_count)
        previous_seconds = seconds if self.startup_seconds is None else self.startup_seconds
        self.startup_seconds = previous_seconds + STARTUP_SMOOTHING * (seconds - previous_seconds)

    def record_load(self, load: Load, *, is_new_burst: bool) -> None:
        decayed_size = self.burst_size * (BURST_DECAY if is_new_burst else 1)
        self.burst_size = max(decayed_size, load.queued_count + load.worker_count)
        self.task_seconds = load.task_seconds

    def take_idle_history(self, now: float) -> IdleHistory:
        """Return the history for a group that is requested at `now`: that of the last released group, or a new one."""
        history = self.released_histories.pop() if self.released_histories else IdleHistory(now)
        history.end_idle_period(now)
        return history

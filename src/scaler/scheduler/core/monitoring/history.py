"""The cluster's recent time series and group events, for a dashboard that is opened later."""

from collections import deque

from scaler.protocol.status import GroupEvent, RunningTask, Sample, Update
from scaler.scheduler.core.monitoring.status import StatusReporter
from scaler.scheduler.core.monitoring.timeline import Timeline
from scaler.scheduler.core.state import ClusterState

MAX_SAMPLES = 1200  # ten minutes of ticks
MAX_GROUP_EVENTS = 200


class History:
    def __init__(self, state: ClusterState, status: StatusReporter) -> None:
        self.timeline = Timeline(state)
        self._state = state
        self._status = status
        self._samples: deque[Sample] = deque(maxlen=MAX_SAMPLES)
        self._group_events: deque[GroupEvent] = deque(maxlen=MAX_GROUP_EVENTS)
        self._group_states: dict[str, str] = {}

    def record_sample(self) -> None:
        """Append a sample, and an event for each group whose state has changed since the last one."""
        now, previous_states, states = self._state.now, self._group_states, self._status.get_group_states()
        self._samples.append(self._status.get_sample())
        self._group_events.extend(GroupEvent(now, id, "gone") for id in previous_states if id not in states)
        self._group_events.extend(
            GroupEvent(now, id, state) for id, state in states.items() if previous_states.get(id) != state
        )
        self._group_states = states

    def get_update(self, now: float, *, since: float, from_period: int) -> Update:
        """Return the status at `now`, the samples after the time `since`, and the spans from `from_period` on."""
        running_tasks = [
            RunningTask(worker.group.id, worker.index, task.submission.function.name, worker.busy_since)
            for worker in self._state.list_workers()
            if (task := next(iter(worker.tasks.values()), None)) and task.submission
        ]
        return Update(
            now=now,
            status=self._status.get_status(),
            samples=[sample for sample in self._samples if sample.at > since],
            events=list(self._group_events),
            period=self.timeline.period,
            spans=self.timeline.list_spans(from_period),
            running=running_tasks,
        )

"""What each worker has run, recorded per batch. Only a scheduler with a dashboard has a timeline."""

from collections import deque
from itertools import takewhile
from math import inf

from scaler.protocol.messages import TasksFinished
from scaler.protocol.status import Span
from scaler.protocol.values import FailureKind
from scaler.scheduler.core.state import ClusterState, FunctionStatistics, Worker

MAX_SPANS = 50_000  # about 10 MB
# A worker's batches of one function within a period share a span. Periods grow with the number of workers, so that the
# spans cover at least a hundred seconds on any cluster.
MIN_PERIOD_SECONDS = 0.1
MAX_SPANS_PER_SECOND = 500


class Timeline:
    def __init__(self, state: ClusterState) -> None:
        self.period = 0  # the spans of earlier periods are final
        self._state = state
        self._period_ends_at = -inf
        self._spans: deque[Span] = deque(maxlen=MAX_SPANS)
        self._open_spans: dict[tuple[Worker, FunctionStatistics], Span] = {}

    def record_batch(self, worker: Worker, function: FunctionStatistics, report: TasksFinished) -> None:
        """Add the calls of `function` that `worker` has reported in `report` to the current period's span."""
        now = self._state.now
        if now >= self._period_ends_at:
            self._period_ends_at = now + max(MIN_PERIOD_SECONDS, self._state.worker_count / MAX_SPANS_PER_SECOND)
            self.period += 1
            self._open_spans.clear()
        busy_seconds = report.seconds if report.seconds > 0 else now - worker.busy_since
        if (span := self._open_spans.get((worker, function))) is None:
            span = Span(self.period, worker.group.id, worker.index, function.name, now - busy_seconds)
            self._open_spans[worker, function] = span
            self._spans.append(span)
        span.ended_at = now
        span.busy_seconds += busy_seconds
        span.tasks += len(report.values)
        for value in report.values.values():
            if value.failure and value.failure.kind is not FailureKind.CANCELLED:
                span.failed += 1

    def list_spans(self, from_period: int) -> list[Span]:
        return list(takewhile(lambda span: span.period >= from_period, reversed(self._spans)))[::-1]

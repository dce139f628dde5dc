"""Backpressure: a client holds runnable tasks back once it has used its quota of the scheduler's memory.

Tasks with equal terms share a backlog, and each backlog keeps enough tasks in the scheduler to occupy every worker. So
unschedulable tasks never block others, and low priorities never block high ones. The scheduler is sent the length of
each backlog, and counts it as demand.
"""

from collections import deque
from collections.abc import Iterator

from scaler.client.core.records import Submission
from scaler.protocol.messages import BacklogReport
from scaler.protocol.values import TaskOptions

QUOTA_BYTES = 24 * 2**20
MIN_SENT_TASKS = 256  # per backlog, in addition to two per worker


class Backlog:
    """The submissions with the same `task_options` that were made while the quota was exhausted."""

    def __init__(self, task_options: TaskOptions) -> None:
        self.task_options = task_options
        self.submissions: deque[Submission] = deque()  # an entry that is no longer held back is skipped
        self.held_count = 0
        self.sent_count = 0
        self.reported_count = 0  # the `held_count` that the scheduler last received

    def on_task_ended(self, submission: Submission) -> None:
        if submission.is_held_back:
            self.held_count -= 1
        else:
            self.sent_count -= 1


class BacklogTable:
    """The backlogs of one session, and its use of the quota."""

    def __init__(self) -> None:
        self.by_task_options: dict[tuple[object, ...], Backlog] = {}
        self.sent_bytes = 0  # of all the session's unfinished tasks in the scheduler
        self.quota_bytes = QUOTA_BYTES
        self.worker_count = 0

    def hold_back(self, submission: Submission, task_options: TaskOptions) -> Backlog:
        """Append `submission` to the backlog for `task_options`, and return that backlog."""
        key = task_options.runtime, task_options.tags, task_options.preferred_tags, task_options.priority
        backlog = submission.backlog = self.by_task_options.get(key) or self.by_task_options.setdefault(
            key, Backlog(task_options)
        )
        submission.is_held_back = True
        backlog.submissions.append(submission)
        backlog.held_count += len(submission.calls)
        return backlog

    def pop_sendable(self, backlog: Backlog) -> Iterator[Submission]:
        """Yield the submissions of `backlog` that may be sent. The caller must send each before it takes the next."""
        min_sent_count = MIN_SENT_TASKS + 2 * self.worker_count
        while backlog.submissions and (
            not backlog.held_count or backlog.sent_count < min_sent_count or self.sent_bytes < self.quota_bytes
        ):
            if (submission := backlog.submissions.popleft()).is_held_back:
                yield submission

    def take_reports(self) -> Iterator[BacklogReport]:
        """Yield a message for each backlog whose length has changed, and remove the backlogs that have no tasks."""
        for key, backlog in list(self.by_task_options.items()):
            if backlog.held_count != backlog.reported_count:
                backlog.reported_count = backlog.held_count
                yield BacklogReport(backlog.task_options, backlog.held_count)
            if not backlog.held_count and not backlog.sent_count:
                del self.by_task_options[key]

"""Rebuilds the state after a restart, from what reconnecting clients and groups report. There is no journal.

During the *grace period*, a few seconds long, resubmitted tasks are not assigned and locks are not granted, because a
peer that has yet to reconnect may be running or holding them. During the *recovery window*, which lasts for as long
as a client may stay disconnected, tasks and results that groups report are kept until their clients claim them.
"""

from collections.abc import Iterable

from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.protocol.values import CANCELLED, SEQUENCE_BITS, Id, Origin
from scaler.scheduler.core.object_directory import MISSING, ObjectDirectory
from scaler.scheduler.core.ownership import Ownership
from scaler.scheduler.core.state import ClusterState, ObjectRecord, Session
from scaler.scheduler.core.transitions import Transitions

GRACE_PERIOD_SECONDS = 2.5
# Thousands of groups take longer to reconnect, so each extends the grace period by this much, up to a limit.
GRACE_EXTENSION_SECONDS = 1.0
MAX_GRACE_PERIOD_SECONDS = 30.0
# A running nested task is stopped if no client has claimed it by then: its submitting process has probably died.
NESTED_CLAIM_TIMEOUT_SECONDS = 10.0


def is_nested_session(number: int) -> bool:
    """Return whether the session `number` belongs to a nested client.

    Nested clients get even session numbers, so that a restarted scheduler can recognize their tasks' ids.
    """
    return number % 2 == 0


class Recovery:
    def __init__(
        self,
        state: ClusterState,
        objects: ObjectDirectory,
        ownership: Ownership,
        transitions: Transitions,
        *,
        is_first_start: bool,
    ) -> None:
        """With `is_first_start`, no earlier scheduler can have existed, so there is no grace period."""
        self.is_window_open = True
        self.holder = Session(0, Origin())  # holds the unclaimed objects while the window is open
        self.has_resumed_client = False
        self.grace_period_ends_at = state.now + (0 if is_first_start else GRACE_PERIOD_SECONDS)
        self._state = state
        self._objects = objects
        self._ownership = ownership
        self._transitions = transitions
        self._started_at = state.now
        self._claimed_ids: dict[int, set[Id]] = {}  # by session number, from each client's `Resume`
        self._client_deadlines: dict[int, float] = {}  # of clients with long timeouts, by session number
        self._ended_sessions: set[int] = set()

    @property
    def is_dispatch_paused(self) -> bool:
        """Without a resumed client there is no resubmitted task, so dispatching need not wait."""
        return self.has_resumed_client and self._state.now < self.grace_period_ends_at

    @property
    def is_awaiting_clients(self) -> bool:
        """Whether a client from before the restart may still reconnect and claim objects in the store."""
        return self.is_window_open or self._has_pending_deadline()

    def _has_pending_deadline(self) -> bool:
        return any(self._state.now <= deadline for deadline in self._client_deadlines.values())

    def may_resume(self, number: int) -> bool:
        """Return whether the objects of the unknown session `number` are still in the store."""
        return self.is_awaiting_clients and number not in self._ended_sessions

    def get_remaining_seconds(self, number: int) -> float:
        """Return how long the client `number` has left to reconnect, or 0 if no timeout was saved for it."""
        return max(0, self._client_deadlines.get(number, self._state.now) - self._state.now)

    def retain_object(self, id: Id) -> ObjectRecord:
        """Keep the object `id` until its client claims it or the window closes. It is created if it is unknown."""
        self._ownership.retain_object(self.holder, record := self._objects.ensure_record(id))
        return record

    def on_client_timeouts_loaded(self, timeouts_seconds: dict[int, float]) -> None:
        for number, timeout_seconds in timeouts_seconds.items():
            session = self._state.sessions.get(number)
            is_new = session and session.connection is not None and not session.is_resumed
            if not (is_new or number in self._claimed_ids or number in self._ended_sessions):
                self._client_deadlines[number] = self._started_at + timeout_seconds

    def on_group_reconnected(self) -> None:
        if (now := self._state.now) < self.grace_period_ends_at:
            ends_at = max(self.grace_period_ends_at, now + GRACE_EXTENSION_SECONDS)
            self.grace_period_ends_at = min(ends_at, self._started_at + MAX_GRACE_PERIOD_SECONDS)

    def on_client_reconnected(self, session: Session) -> None:
        if self.is_window_open and not session.held_objects:
            session.is_resumed = self.has_resumed_client = True

    def on_resume(self, session: Session, claimed_ids: set[Id]) -> None:
        self._client_deadlines.pop(session.number, None)
        if not self.is_window_open:
            return
        self._claimed_ids[session.number] = claimed_ids
        if session.is_nested and session.is_resumed:
            # It may have transferred these to a client that has not reconnected, so they must outlive its release.
            for id in sorted(claimed_ids):
                self.retain_object(id)

    def on_session_removed(self, session: Session) -> None:
        self._client_deadlines.pop(session.number, None)
        if self.is_window_open:
            self._claimed_ids.get(session.number, set()).clear()
            self._ended_sessions.add(session.number)

    def on_tick(self) -> None:
        if not self.is_window_open:
            return
        if self._state.now - self._started_at > RECONNECT_SECONDS and not self._has_pending_deadline():
            self._close_window()
            return
        records = list(self.holder.held_objects.values())
        self._release_decided_objects(record for record in records if not is_nested_session(record.id >> SEQUENCE_BITS))
        if self._state.now >= self.grace_period_ends_at:
            self._stop_unclaimed_tasks(record for record in records if is_nested_session(record.id >> SEQUENCE_BITS))

    def _release_decided_objects(self, records: Iterable[ObjectRecord]) -> None:
        """Release those of `records` whose client has resumed. Cancel those that it has not claimed."""
        decided_ids = []
        for record in records:
            number = record.id >> SEQUENCE_BITS
            if (claimed_ids := self._claimed_ids.get(number)) is None:
                continue
            if any(holder.number == number for holder in record.holders):
                decided_ids.append(record.id)
            elif record.id not in claimed_ids and len(record.holders) == 1:
                self._transitions.resolve_object(record, CANCELLED)
                decided_ids.append(record.id)
        self._ownership.release_objects(self.holder, decided_ids)

    def _stop_unclaimed_tasks(self, records: Iterable[ObjectRecord]) -> None:
        """Stop the running nested tasks among the producers of `records` that no client has claimed.

        They become placeholders and are not cancelled, because a client that reconnects later may have been given
        their futures. They then run again.
        """
        has_timed_out = self._state.now >= self.grace_period_ends_at + NESTED_CLAIM_TIMEOUT_SECONDS
        for record in records:
            task = record.producer
            if not (task and task.worker) or task.call or record.reference_count or len(record.holders) > 1:
                continue
            claimed_ids = self._claimed_ids.get(record.id >> SEQUENCE_BITS)
            if has_timed_out or (claimed_ids is not None and record.id not in claimed_ids):
                self._transitions.requeue_task(task)

    def _close_window(self) -> None:
        self.is_window_open = False
        self._claimed_ids.clear()
        self._ended_sessions.clear()
        for record in list(self.holder.held_objects.values()):
            if not (record.producer and record.producer.call):
                self._transitions.resolve_object(record, MISSING)
        self._ownership.release_objects(self.holder, list(self.holder.held_objects))

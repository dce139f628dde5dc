"""The state machine for the worker groups of one pool. It takes events and emits commands, with no I/O and no clock.

A group is desired until it is released or found terminated. It is then stopped whatever its state, because a provider
may retain a stopped VM or an exited container. It counts toward `max_groups` while the provider may be running it.
At most one command per group is in flight; events that arrive meanwhile take effect when the command completes.

Listings are the only source of provider state, and they are eventually consistent. A group's absence, or its presence
after a stop, therefore counts only in a listing that began `listing_lag_seconds` after the group's last command.
A failed listing changes no group.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from scaler.butler.backend import Sighting, State
from scaler.butler.group_sizing import GroupShape, get_worker_tags, make_shape
from scaler.butler.provisioner import Provisioner
from scaler.protocol.webhooks import GroupState
from scaler.transport.backoff import compute_backoff_seconds

INITIAL_BACKOFF_SECONDS = 2
MAX_BACKOFF_SECONDS = 300
# How long a pool ranks last after its backoff. The scheduler backs off too, and without this period its next request
# could select the failing pool every time.
DEPRIORITIZATION_SECONDS = 120
# How long a terminated group's record is kept: the scheduler reads its reason, and a timed-out start may yet be listed.
RETENTION_SECONDS = 300
# Multiplies the listing interval of an empty pool, whose listings only detect orphan groups.
IDLE_LISTING_FACTOR = 10
# A group exits at its time limit. The Butler stops it this much later, which allows for a slow boot.
TIME_LIMIT_GRACE_SECONDS = 60
# Caps the minimum uptime, which derives from the startup deadline: for a batch pool that includes a day of queueing.
MIN_UPTIME_CAP_SECONDS = 600


@dataclass(eq=False)
class GroupRecord:
    """The Butler's record of one worker group."""

    id: str
    shape: GroupShape | None  # None if a previous Butler process started the group
    created_at: float
    handle: str | None = None
    state: State = "starting"
    reason: str = ""
    is_desired: bool = True
    counts_toward_limit: bool = True
    has_pending_command: bool = False
    command_completed_at: float = -math.inf
    seen_starting_at: float = -math.inf
    running_since: float | None = None
    is_stopped: bool = False
    stop_error: str = ""
    caused_backoff: bool = False


class Command(NamedTuple):
    """A back-end call for the service to make."""

    action: Literal["start", "read_log", "stop"]
    group: GroupRecord


class PoolState:
    """Tracks the groups of `provisioner`'s pool. `generate_seed` returns unique seeds for the ids of `min_groups`."""

    def __init__(self, provisioner: Provisioner, generate_seed: Callable[[], str]) -> None:
        self.provisioner = provisioner
        self.groups: dict[str, GroupRecord] = {}
        self.listing_error = ""
        self._commands: list[Command] = []
        self._generate_seed = generate_seed
        self._has_listing = False  # the group count is unknown until a listing succeeds
        self._listing_started_at: float | None = None
        self._listing_finished_at = -math.inf
        self._failure_count = 0
        self._failed_at = -math.inf
        self._failure_reason = ""
        self._is_closing = False

    # Queries

    @property
    def is_first_listing_pending(self) -> bool:
        return not self._has_listing and not self.listing_error

    @property
    def free_capacity(self) -> int:
        """The number of groups that can start before the pool reaches `max_groups`."""
        return max(0, self.provisioner.max_groups - sum(group.counts_toward_limit for group in self.groups.values()))

    @property
    def is_closed(self) -> bool:
        """After `on_close`: whether every group is stopped, or blocked by a stop error or a listing error."""
        return not self.is_first_listing_pending and not any(
            group.has_pending_command or (group.counts_toward_limit and not group.stop_error and not self.listing_error)
            for group in self.groups.values()
        )

    def get_unavailable_reason(self, now: float) -> str | None:
        """Return the reason that the pool cannot start a group at `now`, or None if it can."""
        if self._is_closing:
            return "is shutting down"
        if not self._has_listing:
            return f"cannot list its groups: {self.listing_error or 'the first listing is pending'}"
        if now < self._retry_at:
            return f"failed, and is retried in {math.ceil(self._retry_at - now)} s: {self._failure_reason}"
        return None if self.free_capacity else f"is full, at max_groups = {self.provisioner.max_groups}"

    def is_deprioritized(self, now: float) -> bool:
        """Return whether the pool failed recently enough, at `now`, to rank behind other pools."""
        return now < self._retry_at + DEPRIORITIZATION_SECONDS

    def get_group_states(self) -> list[GroupState]:
        """Return the pool's entries for `GET /groups`. The first `min_groups` desired groups have `keep` set."""
        kept = [group for group in self.groups.values() if group.is_desired][: self.provisioner.pool.min_groups]
        listing_error = f"its pool cannot be listed: {self.listing_error}" if self.listing_error else ""
        return [
            GroupState(
                group.id,
                group.state,
                (group.is_desired and listing_error) or group.reason,
                keep=group in kept,
                workers=group.shape.worker_count if group.shape else None,
                tags=get_worker_tags(self.provisioner, group.shape) if group.shape else None,
            )
            for group in self.groups.values()
        ]

    # Commands

    def start_group(self, group_id: str, shape: GroupShape, now: float) -> GroupRecord:
        """Record a new group with `group_id` and `shape`, and queue its start command."""
        group = self.groups[group_id] = GroupRecord(group_id, shape, now)
        self._queue_command(Command("start", group))
        return group

    def pop_commands(self) -> list[Command]:
        commands, self._commands = self._commands, []
        return commands

    def begin_listing_if_due(self, now: float) -> bool:
        """Return whether a listing is due at `now`, and if so mark it as in flight."""
        is_idle = self._has_listing and all(group.is_stopped for group in self.groups.values())
        interval_seconds = self.provisioner.backend.listing_interval_seconds * (IDLE_LISTING_FACTOR if is_idle else 1)
        if self._listing_started_at is not None or now < self._listing_finished_at + interval_seconds:
            return False
        self._listing_started_at = now
        return True

    # Events

    def on_tick(self, now: float) -> None:
        """Start groups up to `min_groups`, if the pool is available at `now`."""
        provisioner = self.provisioner
        missing_count = provisioner.pool.min_groups - sum(group.is_desired for group in self.groups.values())
        if missing_count > 0 and not self.get_unavailable_reason(now):
            for _ in range(min(missing_count, self.free_capacity)):
                group_id = provisioner.scope.make_group_id(self._generate_seed())
                self.start_group(group_id, make_shape(provisioner, provisioner.pool.workers), now)

    def on_started(self, group: GroupRecord, handle: str, now: float) -> None:
        group.handle = handle
        self._complete_command(group, now)

    def on_start_unconfirmed(self, group: GroupRecord, message: str, now: float) -> None:
        """Record `message`, and let a listing show whether `group` exists. A retry could create a duplicate."""
        group.reason = message
        self._complete_command(group, now)

    def on_start_rejected(self, group: GroupRecord, message: str, now: float) -> None:
        """Mark `group` as failed with the provider's `message`, and back off."""
        group.is_desired = group.counts_toward_limit = False
        group.state, group.reason = "failed", message
        self._back_off(group, now)
        self._complete_command(group, now)

    def on_log_read(self, group: GroupRecord, log: str, now: float) -> None:
        """Append `log` to the reason of `group` and mark it as failed, so that both are reported together."""
        group.state = "failed"
        if log.strip():
            group.reason += f"; its log ends:\n{log.strip()}"
        if group.caused_backoff:
            self._failure_reason = group.reason
        self._complete_command(group, now)

    def on_stopped(self, group: GroupRecord, now: float) -> None:
        group.is_stopped, group.counts_toward_limit, group.stop_error = True, False, ""
        self._complete_command(group, now)

    def on_stop_failed(self, group: GroupRecord, message: str) -> None:
        """Record `message` as the stop error of `group`. The next listing or release retries the stop."""
        group.has_pending_command, group.stop_error = False, message

    def on_release(self, group_id: str, now: float) -> GroupRecord:
        """Stop `group_id` as soon as its handle is known, and return its record."""
        if group_id not in self.groups:
            # A previous Butler process may have started the group too recently for it to be listed.
            self.groups[group_id] = GroupRecord(
                group_id, None, now, command_completed_at=now, counts_toward_limit=False
            )
        group = self.groups[group_id]
        if group.is_desired and not group.has_pending_command and self._is_past_startup_deadline(group, now):
            self._on_startup_timeout(group, now)
        elif group.is_desired:
            group.is_desired, group.state = False, "ended"
        self._stop_if_undesired(group)
        return group

    def on_close(self, now: float) -> None:
        """Release every group, including any that later listings find, and reject further starts."""
        self._is_closing = True
        for group_id in self.groups:
            self.on_release(group_id, now)

    def on_listing_failed(self, message: str, now: float) -> None:
        self._listing_started_at, self._listing_finished_at, self.listing_error = None, now, message

    def on_listed(self, sightings: Iterable[Sighting], now: float) -> None:
        """Reconcile the group records with `sightings`, a complete listing of the pool."""
        assert self._listing_started_at is not None
        consistent_before = self._listing_started_at - self.provisioner.backend.listing_lag_seconds
        self._listing_started_at, self._listing_finished_at, self.listing_error = None, now, ""
        self._has_listing = True

        sightings_by_id = {sighting.group_id: sighting for sighting in sightings}
        for group_id in sightings_by_id:
            self.groups.setdefault(group_id, GroupRecord(group_id, None, now))
        for group in list(self.groups.values()):
            if group.has_pending_command:
                continue
            is_consistent = group.command_completed_at < consistent_before
            if sighting := sightings_by_id.get(group.id):
                self._on_present(group, sighting, is_consistent, now)
            elif is_consistent:
                self._on_absent(group, now)
            self._stop_if_undesired(group)

    # Transitions

    def _on_present(self, group: GroupRecord, sighting: Sighting, is_consistent: bool, now: float) -> None:
        """Update `group` from `sighting`. `is_consistent` means that the listing reflects the group's last command."""
        group.handle = sighting.handle
        is_alive = sighting.state in ("starting", "running")
        if not group.is_desired:
            if is_alive and (is_consistent or not group.is_stopped):
                group.is_stopped, group.counts_toward_limit = False, True
            return
        group.reason = sighting.reason
        if self._is_closing:
            self.on_release(group.id, now)
        elif not is_alive:
            self._on_terminated(group, now, failed=sighting.state == "failed")
        else:
            group.state = sighting.state
            if sighting.state == "starting":
                group.seen_starting_at = now
            elif group.running_since is None:
                group.running_since = now
            if self._is_past_startup_deadline(group, now):
                self._on_startup_timeout(group, now)
            elif self._is_past_time_limit(group, now):
                group.is_desired, group.state, group.reason = False, "ended", "it exceeded its time limit"

    def _on_absent(self, group: GroupRecord, now: float) -> None:
        """Treat the unlisted `group` as terminated, and delete its record after `RETENTION_SECONDS`."""
        if group.is_desired:
            if group.handle is not None:
                group.reason = "the provider no longer lists it"
            self._on_terminated(group, now, failed=group.handle is None)
        elif group.handle is None:
            group.counts_toward_limit = False
        is_finished = not group.has_pending_command and (group.is_stopped or group.handle is None)
        if is_finished and now > group.command_completed_at + RETENTION_SECONDS:
            del self.groups[group.id]

    def _on_terminated(self, group: GroupRecord, now: float, *, failed: bool) -> None:
        """Record the exit of `group`, and read its log if it `failed`.

        Many providers report no exit status, so an exit before the minimum uptime also counts as a failure.
        """
        pool, backend = self.provisioner.pool, self.provisioner.backend
        min_uptime_seconds = min(backend.startup_deadline_seconds, pool.seconds_until_drain / 2, MIN_UPTIME_CAP_SECONDS)
        up_since = max(group.created_at, group.seen_starting_at) if group.running_since is None else group.running_since
        exited_early = now - up_since < min_uptime_seconds or (failed and group.running_since is None)
        group.is_desired = group.counts_toward_limit = False
        group.reason = group.reason or "it exited"
        if exited_early and group.shape is not None:
            self._back_off(group, now)
        if failed or group.caused_backoff:
            self._queue_command(Command("read_log", group))
        else:
            group.state = "ended"

    def _on_startup_timeout(self, group: GroupRecord, now: float) -> None:
        """Fail `group`, which is still starting at `now`, and back off."""
        message = f"it did not start within {self.provisioner.backend.startup_deadline_seconds:g} s"
        group.reason = f"{message}: {group.reason}" if group.reason else message
        group.is_desired = False
        self._back_off(group, now)
        self._queue_command(Command("read_log", group))

    def _is_past_startup_deadline(self, group: GroupRecord, now: float) -> bool:
        return group.state == "starting" and now >= group.created_at + self.provisioner.backend.startup_deadline_seconds

    def _is_past_time_limit(self, group: GroupRecord, now: float) -> bool:
        limit_seconds = self.provisioner.pool.time_limit_seconds or math.inf
        return group.running_since is not None and now > group.running_since + limit_seconds + TIME_LIMIT_GRACE_SECONDS

    def _back_off(self, group: GroupRecord, now: float) -> None:
        """Begin or double the pool's backoff at `now`, because `group` failed."""
        group.caused_backoff, self._failure_reason = True, group.reason
        if group.created_at <= self._failed_at:
            return  # groups that were started concurrently count as one failure
        self._failure_count = self._failure_count + 1 if now < self._retry_at + MAX_BACKOFF_SECONDS else 1
        self._failed_at = now

    @property
    def _retry_at(self) -> float:
        delay_seconds = compute_backoff_seconds(self._failure_count, INITIAL_BACKOFF_SECONDS, MAX_BACKOFF_SECONDS)
        return self._failed_at + delay_seconds

    def _stop_if_undesired(self, group: GroupRecord) -> None:
        if not (group.is_desired or group.has_pending_command or group.is_stopped or group.handle is None):
            self._queue_command(Command("stop", group))

    def _queue_command(self, command: Command) -> None:
        command.group.has_pending_command = True
        self._commands.append(command)

    def _complete_command(self, group: GroupRecord, now: float) -> None:
        """Mark the pending command of `group` as completed at `now`, and apply any release that arrived meanwhile."""
        group.has_pending_command, group.command_completed_at = False, now
        self._stop_if_undesired(group)

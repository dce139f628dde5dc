"""The agent's decisions: which process runs a batch, and what is reported for each call. No I/O and no clock.

Every call is reported exactly once, in `TasksFinished` or in `TasksReturned`. A slow call, a revocation, a drain, a
cancellation and a timeout are all handled in the same steps:

1. `RevokeCalls` forbids the process to start any further call that it has been sent.
2. After REVOCATION_DELAY_SECONDS, `ReadProgress` shows its current call. The calls before that one are reported from
   the journal, and the calls after it are returned to the scheduler.
3. If the current call is cancelled or past its deadline, `InterruptCall` raises an exception in it. The process
   exits when the call has cleaned up, or is killed after CLEANUP_TIMEOUT_SECONDS. Only then is the call reported, so
   that the worker's next task does not compete with it for memory or a GPU.
"""

from collections.abc import Callable, Iterable
from itertools import count
from math import inf
from operator import attrgetter
from typing import Any

from scaler.errors import DisconnectedError, ScalerError
from scaler.protocol import messages
from scaler.protocol.messages import Draining, Evict, GroupHello, Message, TasksFinished, TasksReturned
from scaler.protocol.process import MIN_CACHED_MAPPING_BYTES, CallBatch, Finished, Preloaded, Skipped
from scaler.protocol.values import CANCELLED, FailureKind, Stored, Value, create_failure
from scaler.worker.group import events
from scaler.worker.group.events import Command, Event
from scaler.worker.group.outbox import Outbox
from scaler.worker.group.process_state import ProcessPhase, ProcessState

POLL_INTERVAL_SECONDS = 0.005
REVOCATION_DELAY_SECONDS = 0.001  # far longer than a store takes to become visible to another core
CLEANUP_TIMEOUT_SECONDS = 2.0
IDLE_TIMEOUT_SECONDS = 10.0  # of a process that was started for nested tasks

_get_timeout_seconds = attrgetter("timeout_seconds")


class GroupStateMachine:
    def __init__(self, worker_count: int, *, waits_for_preload: bool = False) -> None:
        """Manage `worker_count` workers.

        With `waits_for_preload`, the group joins only after each initial process has sent `Preloaded`.
        """
        self._worker_count = worker_count
        self._waits_for_preload = waits_for_preload
        self._now = 0.0
        self._commands: list[Command] = []
        self._timer_deadline = inf
        self._process_numbers = count(1)
        self._processes: dict[int, ProcessState] = {}
        self._active_processes: dict[tuple[int, int], ProcessState] = {}  # not retired; by worker index and level
        self._preloading_processes: set[int] = set()
        self._owners: set[int] = set()
        self._outbox = Outbox(worker_count)
        self._inline_limit_bytes = 0
        self._must_store_results = False
        self._is_connected = False
        self._has_scheduler_closed = False  # it has ended its clients, so unsent results have no reader
        self._is_draining = False
        self._shutdown: events.ShutdownRequested | None = None
        self._handlers: dict[type, Callable[[Any], None]] = {
            events.Started: self._on_started,
            events.DrainRequested: self._on_drain_requested,
            events.ShutdownRequested: self._on_shutdown_requested,
            events.TimerFired: self._on_timer_fired,
            events.SchedulerConnected: self._on_scheduler_connected,
            events.SchedulerDisconnected: self._on_scheduler_disconnected,
            events.ProcessReported: self._on_process_reported,
            events.ProcessExited: self._on_process_exited,
            events.DeadlineRead: self._on_deadline_read,
            events.ProgressRead: self._on_progress_read,
            events.InputsFetched: self._on_inputs_fetched,
            events.ResultsStored: self._on_results_stored,
            messages.AssignTasks: self._on_assign_tasks,
            messages.RevokeTasks: self._on_revoke_tasks,
            messages.StopTasks: self._on_stop_tasks,
            messages.Prefetch: self._on_prefetch,
            messages.Evict: self._on_evict,
            messages.Ping: self._on_ping,
            messages.ShuttingDown: self._on_shutting_down,
            messages.Refused: self._on_refused,
        }

    def handle(self, incoming: Iterable[Event | Message], now: float) -> list[Command]:
        """Apply the events `incoming` at the monotonic time `now`, and return the commands to execute in order."""
        self._now = now
        for event in incoming:
            self._handlers[type(event)](event)
        if self._is_connected and self._outbox.unsent:
            self._commands.append(events.SendToScheduler(self._outbox.take_unsent()))
        if self._is_draining and self.is_idle and (self._has_scheduler_closed or not self._outbox.has_unsent_results):
            self._on_shutdown_requested(events.ShutdownRequested())
        if self._shutdown and self.is_idle:
            self._commands.append(events.Exit(self._shutdown.error))
        commands, self._commands = self._commands, []
        return commands

    @property
    def is_idle(self) -> bool:
        return not any(process.calls for process in self._processes.values())

    def add_recovery_state(self, hello: GroupHello) -> None:
        """Set the fields of `hello` from which a scheduler recovers the group's tasks, results and owners."""
        hello.assigned = {}
        for process in self._processes.values():
            hello.assigned.setdefault(process.worker_index, []).extend(call.id for call in process.calls.values())
        for worker_index, task_id in self._outbox.list_unreported_tasks():
            hello.assigned.setdefault(worker_index, []).append(task_id)
        hello.reported = self._outbox.get_recent_results()
        hello.owners = sorted(self._owners)

    # The group's lifecycle.

    def _on_started(self, _: events.Started) -> None:
        for worker_index in range(self._worker_count):
            self._ensure_process(worker_index, 0)
        if self._waits_for_preload:
            self._preloading_processes.update(self._processes)
        else:
            self._commands.append(events.JoinCluster([]))

    def _on_drain_requested(self, _: events.DrainRequested) -> None:
        if self._is_draining:
            return
        self._is_draining = True
        self._outbox.unsent.append(Draining())
        for process in self._processes.values():
            process.predates_drain = True
            if len(process.calls) > 1:
                self._revoke_calls(process)

    def _on_shutdown_requested(self, event: events.ShutdownRequested) -> None:
        """Record `event` and leave the cluster, then stop the calls, so that the scheduler reruns them uncancelled."""
        if self._shutdown:
            return
        self._shutdown = event
        self._is_connected = self._must_store_results = False
        self._commands.append(events.LeaveCluster())
        for process in self._processes.values():
            if process.calls:
                process.stop_outcomes.update(dict.fromkeys(process.calls, CANCELLED))
                self._revoke_calls(process)

    def _on_timer_fired(self, _: events.TimerFired) -> None:
        self._timer_deadline = inf
        now = self._now
        for process in self._processes.values():
            inactive_seconds = now - process.last_active_at
            if process.kill_at is not None:
                if now >= process.kill_at:
                    self._kill_process(process)
            elif process.revoked_at is not None:
                if now - process.revoked_at >= REVOCATION_DELAY_SECONDS:
                    self._commands.append(events.ReadProgress(process.number))
            elif process.has_queued_calls and inactive_seconds > process.revoke_after_seconds:
                self._revoke_calls(process)
            elif process.may_time_out:
                self._commands.append(events.ReadDeadline(process.number))
            elif process.level and not process.calls and inactive_seconds > IDLE_TIMEOUT_SECONDS:
                self._kill_if_idle(process)
            self._schedule_timer(process)

    # The scheduler.

    def _on_scheduler_connected(self, event: events.SchedulerConnected) -> None:
        if self._shutdown:
            return
        self._is_connected, self._has_scheduler_closed = True, False
        self._must_store_results = event.must_store_results
        if self._is_draining:
            self._outbox.unsent.insert(0, Draining())

    def _on_scheduler_disconnected(self, _: events.SchedulerDisconnected) -> None:
        self._is_connected = False

    def _on_assign_tasks(self, assignment: messages.AssignTasks) -> None:
        is_refused = self._shutdown or (self._is_draining and not assignment.level)
        if (
            is_refused
            or (process := self._ensure_process(assignment.worker, assignment.level)).phase
            is not ProcessPhase.ACCEPTING
        ):
            self._outbox.unsent.append(TasksReturned(assignment.worker, [call.id for call in assignment.calls]))
            return
        if not process.calls:
            process.last_active_at, process.has_timeouts = self._now, False
        first_call = process.next_call_number
        process.next_call_number += len(assignment.calls)
        process.calls.update(enumerate(assignment.calls, first_call))
        process.revoke_after_seconds = assignment.return_timeout_seconds
        process.has_timeouts = process.has_timeouts or any(map(_get_timeout_seconds, assignment.calls))
        if assignment.owner not in process.owners:
            process.owners.add(assignment.owner)
            self._owners.add(assignment.owner)
        self._inline_limit_bytes = assignment.inline_limit_bytes
        uncached_objects = []
        for value in assignment.inputs.values():
            if type(stored := value.data) is Stored and stored.key not in process.cached_keys:
                uncached_objects.append(stored)
                if value.identity or stored.size >= MIN_CACHED_MAPPING_BYTES:
                    process.cached_keys.add(stored.key)
        if uncached_objects:  # the batch waits here, so that a download is not mistaken for a slow call
            process.fetching_batches.add(first_call)
            self._commands.append(events.FetchInputs(process.number, first_call, uncached_objects))
        process.unsent_batches.append(
            CallBatch(
                first_call,
                assignment.calls,
                assignment.inputs,
                assignment.owner,
                assignment.depth,
                assignment.inline_limit_bytes,
            )
        )
        self._send_ready_batches(process)

    def _on_revoke_tasks(self, revocation: messages.RevokeTasks) -> None:
        for process in self._processes.values():
            if process.worker_index == revocation.worker and len(process.calls) > 1:
                self._revoke_calls(process)

    def _on_stop_tasks(self, request: messages.StopTasks) -> None:
        task_ids = set(request.ids)
        for process in self._processes.values():
            if outcomes := {number: CANCELLED for number, call in process.calls.items() if call.id in task_ids}:
                process.stop_outcomes.update(outcomes)
                self._revoke_calls(process)
            elif process.last_finished_task in task_ids:
                self._kill_if_idle(process)

    def _on_prefetch(self, prefetch: messages.Prefetch) -> None:
        self._commands.append(events.PrefetchObjects(prefetch.objects))

    def _on_evict(self, eviction: Evict) -> None:
        self._owners.difference_update(eviction.owners)
        for process in self._active_processes.values():
            keys, owners = process.cached_keys.intersection(eviction.keys), process.owners.intersection(eviction.owners)
            if keys or owners:
                process.cached_keys -= keys
                process.owners -= owners
                self._commands.append(events.SendToProcess(process.number, Evict(sorted(keys), sorted(owners))))
        self._commands.append(events.EvictObjects(eviction.keys))

    def _on_ping(self, ping: messages.Ping) -> None:
        self._outbox.unsent.append(ping)
        self._commands.append(events.ReportMemoryUse())

    def _on_shutting_down(self, notice: messages.ShuttingDown) -> None:
        self._has_scheduler_closed = True
        if notice.stop_groups:
            self._on_shutdown_requested(events.ShutdownRequested())

    def _on_refused(self, refused: messages.Refused) -> None:
        error = DisconnectedError(f"the scheduler refused this group: {refused.reason}")
        self._on_shutdown_requested(events.ShutdownRequested(error))

    # Stored objects.

    def _on_inputs_fetched(self, event: events.InputsFetched) -> None:
        if process := self._processes.get(event.process_number):
            process.fetching_batches.discard(event.first_call)
            if next(iter(process.calls), None) == event.first_call:  # the process has been idle until now
                process.last_active_at = self._now
            self._send_ready_batches(process)

    def _on_results_stored(self, event: events.ResultsStored) -> None:
        self._outbox.mark_stored(event.report)

    # Worker processes.

    def _on_process_reported(self, event: events.ProcessReported) -> None:
        if (process := self._processes.get(event.process_number)) is None:
            return
        process.last_active_at = self._now
        if type(message := event.message) is Finished:
            self._report_finished(process, message.first, message.values, message.seconds)
        elif type(message) is Skipped:
            self._on_skipped(process, message)
        elif type(message) is Preloaded:
            self._on_preloaded(process, message)

    def _on_skipped(self, process: ProcessState, skipped: Skipped) -> None:
        """Handle `skipped`.

        If those calls were not revoked, `process` is about to exit, and is replaced immediately.
        """
        if skipped.first < process.revoked_below:
            self._return_calls(process, range(skipped.first, skipped.first + skipped.count))
            return
        self._retire_process(process)
        self._schedule_kill(process)
        if process.last_finished_task:  # otherwise its exit counts as a crash, which bounds the restarts
            self._return_calls(process, [number for number in process.calls if number >= skipped.first])

    def _on_preloaded(self, process: ProcessState, preloaded: Preloaded) -> None:
        if preloaded.error:
            self._on_shutdown_requested(events.ShutdownRequested(ScalerError(preloaded.error)))
        elif process.number in self._preloading_processes:
            self._preloading_processes.remove(process.number)
            if not self._preloading_processes and not self._shutdown:
                self._commands.append(events.JoinCluster(preloaded.names))

    def _on_process_exited(self, event: events.ProcessExited) -> None:
        """Fail the running call of the process in `event`, and return its other calls. The scheduler limits retries."""
        process, progress = self._processes.pop(event.process_number), event.progress
        if process.number in self._preloading_processes:
            error = ScalerError(f"a worker process {event.reason} before it was ready for tasks")
            self._on_shutdown_requested(events.ShutdownRequested(error))
        self._retire_process(process)
        self._report_finished(process, progress.journal_first_call, progress.journal_values)
        # Blaming the first call when none was started bounds the restarts of a process that cannot start.
        failed_call = progress.current_call or 1
        if outcome := process.stop_outcomes.get(failed_call):
            self._report_finished(process, failed_call, [outcome])
        elif not process.predates_drain:  # the signal that drains a group often kills its processes too
            crash = create_failure(FailureKind.PROCESS_DIED, f"its process {event.reason}")
            self._report_finished(process, failed_call, [crash])
        self._return_calls(process, list(process.calls))
        if process.level == 0 and progress.current_call and not (self._is_draining or self._shutdown):
            self._ensure_process(process.worker_index, 0)

    def _on_deadline_read(self, event: events.DeadlineRead) -> None:
        process = self._processes.get(event.process_number)
        if process and 0 < event.deadline < self._now and event.current_call in process.calls:
            process.overdue_call = event.current_call  # the deadline could still be the previous call's
            self._revoke_calls(process)

    def _on_progress_read(self, event: events.ProgressRead) -> None:
        process, progress = self._processes.get(event.process_number), event.progress
        if process is None or process.revoked_at is None:
            return
        process.revoked_at = None
        current_call = progress.current_call
        self._report_finished(process, progress.journal_first_call, progress.journal_values)
        self._return_calls(process, [number for number in process.calls if number > current_call])
        if (call := process.calls.get(current_call)) is None:
            return
        if current_call == process.overdue_call and 0 < progress.deadline < self._now:
            timeout = create_failure(FailureKind.TIMEOUT, f"ran past its timeout of {call.timeout_seconds:g} seconds")
            process.stop_outcomes.setdefault(current_call, timeout)
        if current_call in process.stop_outcomes and process.phase is ProcessPhase.REVOKING:
            process.phase, process.interrupted_call = ProcessPhase.INTERRUPTED, current_call
            self._commands.append(events.InterruptCall(process.number, current_call))
            self._schedule_kill(process)

    # Transitions of a process.

    def _ensure_process(self, worker_index: int, level: int) -> ProcessState:
        """Return the active process of the worker `worker_index` at `level`, spawning one if there is none."""
        if (process := self._active_processes.get((worker_index, level))) is None:
            process = ProcessState(next(self._process_numbers), worker_index, level)
            self._processes[process.number] = self._active_processes[worker_index, level] = process
            self._commands.append(events.SpawnProcess(process.number, worker_index))
        return process

    def _revoke_calls(self, process: ProcessState) -> None:
        if process.phase in (ProcessPhase.ACCEPTING, ProcessPhase.REVOKING):
            process.phase = ProcessPhase.REVOKING
            process.revoked_below, process.revoked_at = process.next_call_number, self._now
            self._commands.append(events.RevokeCalls(process.number, process.revoked_below))
            self._schedule_timer(process)

    def _on_calls_exhausted(self, process: ProcessState) -> None:
        if process.phase is ProcessPhase.REVOKING:
            process.phase, process.revoked_at = ProcessPhase.ACCEPTING, None
            process.stop_outcomes.clear()
        elif process.phase is ProcessPhase.INTERRUPTED:
            self._kill_process(process)

    def _retire_process(self, process: ProcessState) -> None:
        if process.phase is not ProcessPhase.RETIRED:
            process.phase, process.revoked_at = ProcessPhase.RETIRED, None
            del self._active_processes[process.worker_index, process.level]

    def _schedule_kill(self, process: ProcessState) -> None:
        process.kill_at = process.kill_at or self._now + CLEANUP_TIMEOUT_SECONDS
        self._schedule_timer(process)

    def _kill_process(self, process: ProcessState) -> None:
        self._retire_process(process)
        process.kill_at = None
        self._commands.append(events.KillProcess(process.number))

    def _kill_if_idle(self, process: ProcessState) -> None:
        """Kill `process`, and so its descendants, unless it has calls or is already exiting."""
        if not process.calls and process.phase is not ProcessPhase.RETIRED:
            self._kill_process(process)

    def _schedule_timer(self, process: ProcessState) -> None:
        """Make the timer fire no later than `process` next needs attention."""
        if process.kill_at is not None:
            delay_seconds = process.kill_at - self._now
        elif process.revoked_at is not None:
            delay_seconds = REVOCATION_DELAY_SECONDS
        elif process.has_queued_calls or process.may_time_out:
            delay_seconds = POLL_INTERVAL_SECONDS
        elif process.level:
            delay_seconds = IDLE_TIMEOUT_SECONDS / 4
        else:
            return
        if self._now + delay_seconds < self._timer_deadline:
            self._timer_deadline = self._now + delay_seconds
            self._commands.append(events.SetTimer(delay_seconds))

    # Transitions of calls.

    def _send_ready_batches(self, process: ProcessState) -> None:
        """Send the batches of `process` in order, up to one that lacks inputs. Discard those that were returned."""
        while process.unsent_batches:
            first_call = process.unsent_batches[0].first
            if first_call in process.fetching_batches and first_call in process.calls:
                break
            work = process.unsent_batches.popleft()
            if first_call in process.calls:
                self._commands.append(events.SendToProcess(process.number, work))
        self._schedule_timer(process)

    def _report_finished(
        self, process: ProcessState, first_call: int, values: list[Value], run_seconds: float = 0
    ) -> None:
        """Report `values`, which took `run_seconds`, for the unreported calls of `process` from `first_call` on."""
        # An external program may return a partial result after its interrupt. It never returns a stored one.
        index = process.interrupted_call - first_call
        if process.interrupted_call and 0 <= index < len(values) and type(values[index].data) is not Stored:
            values[index] = process.stop_outcomes[process.interrupted_call]
        outcomes = {}
        for call_number, value in enumerate(values, first_call):
            if call := process.calls.pop(call_number, None):
                outcomes[call.id] = value
        if outcomes:
            process.last_finished_task = next(reversed(outcomes))
            if first_call + len(values) - 1 in process.stop_outcomes:
                self._kill_if_idle(process)  # it ended before the interrupt, and may have left subprocesses
            report = TasksFinished(process.worker_index, outcomes, run_seconds)
            if self._must_store_results:
                self._outbox.hold_until_stored(report)
                self._commands.append(events.StoreResults(report, self._inline_limit_bytes))
            else:
                self._outbox.unsent.append(report)
        if process.phase is not ProcessPhase.ACCEPTING and not process.calls:
            self._on_calls_exhausted(process)

    def _return_calls(self, process: ProcessState, call_numbers: Iterable[int]) -> None:
        if task_ids := [call.id for number in call_numbers if (call := process.calls.pop(number, None))]:
            self._outbox.unsent.append(TasksReturned(process.worker_index, task_ids))
            self._send_ready_batches(process)
        if not process.calls:
            self._on_calls_exhausted(process)

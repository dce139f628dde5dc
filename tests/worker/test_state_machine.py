"""The agent's decisions. Each test plays the scheduler and the worker processes."""

import pytest

from scaler.protocol import messages
from scaler.protocol.messages import Draining, Evict, StopTasks, TasksFinished, TasksReturned
from scaler.protocol.process import Finished, Preloaded, Progress, Skipped
from scaler.protocol.values import CANCELLED, Call, FailureKind, Origin, Stored, Value
from scaler.worker.group import events
from scaler.worker.group.state_machine import (
    CLEANUP_TIMEOUT_SECONDS,
    IDLE_TIMEOUT_SECONDS,
    REVOCATION_DELAY_SECONDS,
    GroupStateMachine,
)

RESULT = Value(b"result")
STORED = Stored("key", 10**7)
REVOKE_AFTER_SECONDS = 0.5
PROCESS = 1


class FakeAgent:
    """Records the state machine's commands, and answers its reads of a control block from `progress`."""

    def __init__(self, **options):
        self.state_machine = GroupStateMachine(1, **options)
        self.progress = Progress(0, 0, 0, [])
        self.commands = []
        self.now = 0
        self.handle_events(events.Started(), events.SchedulerConnected(must_store_results=False))

    def handle_events(self, *incoming):
        for command in self.state_machine.handle(incoming, self.now):
            self.commands.append(command)
            if isinstance(command, events.ReadProgress):
                self.handle_events(events.ProgressRead(command.process_number, self.progress))
            elif isinstance(command, events.ReadDeadline):
                self.handle_events(events.DeadlineRead(command.process_number, *self.progress[:2]))

    def run_tasks(self, *task_ids, level=0, timeout_seconds=0, inputs=None, owner=1):
        calls = [Call(task_id, 0, b"", (), timeout_seconds) for task_id in task_ids]
        self.handle_events(
            messages.AssignTasks(0, level, calls, inputs or {}, owner, level, 4096, REVOKE_AFTER_SECONDS)
        )

    def start_call(self, call_number, deadline=0):
        """Start `call_number` with `deadline`.

        The calls before `call_number` have finished, and their results are only in the journal.
        """
        self.progress = Progress(call_number, deadline, 1, [RESULT] * (call_number - 1))

    def finish_calls(self, first_call, count=1, value=RESULT, process=PROCESS):
        self.handle_events(events.ProcessReported(process, Finished(first_call, [value] * count, 0)))

    def exit_process(self, process=PROCESS):
        self.handle_events(events.ProcessExited(process, "exited with status 1", self.progress))

    def advance_clock(self, seconds=0):
        for step_seconds in (seconds, 2 * REVOCATION_DELAY_SECONDS):
            self.now += step_seconds
            self.handle_events(events.TimerFired())

    def take_commands(self, command_type):
        taken = [command for command in self.commands if type(command) is command_type]
        self.commands = [command for command in self.commands if type(command) is not command_type]
        return taken

    def take_reports(self):
        return [message for command in self.take_commands(events.SendToScheduler) for message in command.messages]

    def take_process_numbers(self, command_type):
        return [command.process_number for command in self.take_commands(command_type)]

    def take_sent_tasks(self):
        return [call.id for command in self.take_commands(events.SendToProcess) for call in command.message.calls]

    def build_hello(self):
        hello = messages.GroupHello(Origin(), "group", [])
        self.state_machine.add_recovery_state(hello)
        return hello


@pytest.fixture
def agent():
    agent = FakeAgent()
    assert agent.take_process_numbers(events.SpawnProcess) == [PROCESS]
    return agent


def test_slow_call_does_not_delay_earlier_results_or_later_tasks(agent):
    agent.run_tasks(11, 12, 13, 14)
    agent.start_call(2)
    agent.advance_clock(REVOKE_AFTER_SECONDS / 2)
    assert agent.take_reports() == []
    agent.advance_clock(REVOKE_AFTER_SECONDS)
    assert agent.take_reports() == [TasksFinished(0, {11: RESULT}), TasksReturned(0, [13, 14])]
    assert agent.take_commands(events.RevokeCalls) == [events.RevokeCalls(PROCESS, below_call_number=5)]
    agent.finish_calls(1, 2)
    assert agent.take_reports() == [TasksFinished(0, {12: RESULT})]
    assert agent.state_machine.is_idle


def test_no_timer_is_set_for_a_single_call(agent):
    agent.run_tasks(11)
    assert agent.take_commands(events.SetTimer) == []


def test_crash_fails_only_the_running_call(agent):
    agent.run_tasks(11, 12, 13)
    agent.start_call(2)
    agent.exit_process()
    finished, crashed, returned = agent.take_reports()
    assert (finished, returned) == (TasksFinished(0, {11: RESULT}), TasksReturned(0, [13]))
    assert crashed.values[12].failure.kind is FailureKind.PROCESS_DIED
    assert agent.take_process_numbers(events.SpawnProcess) == [PROCESS + 1]


@pytest.mark.parametrize("skips_calls", [True, False])
def test_unfit_process_is_replaced_and_no_call_fails(agent, skips_calls):
    agent.run_tasks(11, 12, 13)
    agent.run_tasks(14)
    finished_count = 1 if skips_calls else 3
    agent.start_call(finished_count)
    agent.finish_calls(1, finished_count)
    if skips_calls:
        agent.handle_events(events.ProcessReported(PROCESS, Skipped(2, 2)))
    agent.exit_process()
    assert agent.take_reports()[1:] == [TasksReturned(0, [12, 13, 14] if skips_calls else [14])]
    assert agent.take_process_numbers(events.SpawnProcess) == [PROCESS + 1]


def test_unfit_process_gets_no_more_calls_and_is_killed_if_it_hangs(agent):
    agent.run_tasks(11, 12)
    agent.finish_calls(1)
    agent.handle_events(events.ProcessReported(PROCESS, Skipped(2, 1)))
    agent.run_tasks(13)
    assert agent.take_process_numbers(events.SendToProcess) == [PROCESS, PROCESS + 1]
    agent.advance_clock(CLEANUP_TIMEOUT_SECONDS)
    assert agent.take_process_numbers(events.KillProcess) == [PROCESS]


@pytest.mark.parametrize("skips_calls", [True, False])
def test_process_that_exits_without_running_a_call_fails_one_and_is_not_restarted(agent, skips_calls):
    agent.run_tasks(11, 12)
    if skips_calls:
        agent.handle_events(events.ProcessReported(PROCESS, Skipped(1, 2)))
    agent.exit_process()
    crashed, returned = agent.take_reports()
    assert (crashed.values[11].failure.kind, returned) == (FailureKind.PROCESS_DIED, TasksReturned(0, [12]))
    assert agent.take_commands(events.SpawnProcess) == []


def test_cancelled_call_is_interrupted_and_its_process_is_replaced(agent):
    agent.run_tasks(11, 12)
    agent.start_call(1)
    agent.handle_events(StopTasks([11]))
    agent.advance_clock()
    assert agent.take_commands(events.InterruptCall) == [events.InterruptCall(PROCESS, 1)]
    agent.run_tasks(13)
    agent.exit_process()
    assert agent.take_reports() == [TasksReturned(0, [12]), TasksReturned(0, [13]), TasksFinished(0, {11: CANCELLED})]
    agent.run_tasks(14)
    assert agent.take_process_numbers(events.SendToProcess) == [PROCESS, PROCESS + 1]
    assert agent.take_commands(events.KillProcess) == []


@pytest.mark.parametrize(
    ("message", "expected_report"),
    [(Finished(1, [RESULT], 0), TasksFinished(0, {11: CANCELLED})), (Skipped(1, 1), TasksReturned(0, [11]))],
)
def test_interrupted_process_that_reports_its_call_is_killed_and_gives_no_result(agent, message, expected_report):
    agent.run_tasks(11)
    agent.start_call(1)
    agent.handle_events(StopTasks([11]))
    agent.advance_clock()
    agent.handle_events(events.ProcessReported(PROCESS, message))
    assert agent.take_reports() == [expected_report]
    assert agent.take_process_numbers(events.KillProcess) == [PROCESS]


def test_call_that_ignores_its_interrupt_is_killed_after_the_cleanup_timeout(agent):
    agent.run_tasks(11)
    agent.start_call(1)
    agent.handle_events(StopTasks([11]))
    agent.advance_clock()
    agent.handle_events(StopTasks([11]))
    agent.advance_clock(CLEANUP_TIMEOUT_SECONDS - 0.1)
    assert (agent.take_process_numbers(events.InterruptCall), agent.take_commands(events.KillProcess)) == ([1], [])
    agent.advance_clock(0.1)
    assert agent.take_process_numbers(events.KillProcess) == [PROCESS]
    agent.exit_process()
    assert agent.take_reports() == [TasksFinished(0, {11: CANCELLED})]


def test_cancelling_an_unstarted_call_does_not_interrupt_the_running_one(agent):
    agent.run_tasks(11, 12)
    agent.start_call(1)
    agent.handle_events(StopTasks([12]))
    agent.advance_clock()
    agent.finish_calls(1)
    assert agent.take_commands(events.InterruptCall) == agent.take_commands(events.KillProcess) == []
    assert agent.take_reports() == [TasksReturned(0, [12]), TasksFinished(0, {11: RESULT})]


@pytest.mark.parametrize("order", [1, -1])
def test_process_is_killed_when_its_call_finishes_concurrently_with_a_cancel(agent, order):
    agent.run_tasks(11)
    agent.start_call(1)
    agent.handle_events(*[StopTasks([11]), events.ProcessReported(PROCESS, Finished(1, [RESULT], 0))][::order])
    assert agent.take_process_numbers(events.KillProcess) == [PROCESS]


def test_late_cancel_does_not_affect_the_next_call(agent):
    agent.run_tasks(11)
    agent.finish_calls(1)
    agent.run_tasks(12)
    agent.start_call(2)
    agent.handle_events(StopTasks([11]))
    agent.advance_clock()
    assert agent.take_commands(events.InterruptCall) == agent.take_commands(events.KillProcess) == []


def test_timeout_counts_from_the_start_of_the_call(agent):
    agent.run_tasks(11, timeout_seconds=1)
    agent.advance_clock(60)
    agent.start_call(1, deadline=agent.now + 1)
    agent.advance_clock(0.9)
    assert agent.take_commands(events.InterruptCall) == []
    agent.advance_clock(0.2)
    assert agent.take_process_numbers(events.InterruptCall) == [PROCESS]
    agent.exit_process()
    (done,) = agent.take_reports()
    assert done.values[11].failure.kind is FailureKind.TIMEOUT


def test_stale_deadline_of_the_previous_call_causes_no_timeout(agent):
    agent.run_tasks(11, 12, timeout_seconds=1)
    agent.now = 0.2
    agent.handle_events(events.DeadlineRead(PROCESS, current_call=2, deadline=0.1))
    agent.start_call(2, deadline=1.2)
    agent.advance_clock()
    assert agent.take_commands(events.InterruptCall) == []


def test_nested_tasks_share_one_process_which_is_killed_when_idle(agent):
    agent.run_tasks(11)
    for call_number in range(1, 10):
        agent.run_tasks(100 + call_number, level=1)
        agent.finish_calls(call_number, process=PROCESS + 1)
    assert agent.take_process_numbers(events.SpawnProcess) == [PROCESS + 1]
    agent.advance_clock(IDLE_TIMEOUT_SECONDS + 1)
    assert agent.take_process_numbers(events.KillProcess) == [PROCESS + 1]


def test_draining_group_finishes_running_calls_and_returns_the_others(agent):
    agent.run_tasks(11, 12)
    agent.start_call(1)
    agent.handle_events(events.DrainRequested())
    agent.advance_clock()
    agent.run_tasks(13)
    assert agent.take_commands(events.Exit) == []
    agent.finish_calls(1)
    assert agent.commands[-2:] == [events.LeaveCluster(), events.Exit(None)]
    assert agent.take_reports() == [
        Draining(),
        TasksReturned(0, [12]),
        TasksReturned(0, [13]),
        TasksFinished(0, {11: RESULT}),
    ]


def test_crash_during_a_drain_fails_its_call_only_in_a_process_started_afterwards(agent):
    agent.run_tasks(11)
    agent.start_call(1)
    agent.handle_events(events.DrainRequested())
    agent.run_tasks(12, level=1)
    agent.exit_process(PROCESS + 1)
    agent.exit_process(PROCESS)
    _, crashed, returned = agent.take_reports()
    assert (crashed.values[12].failure.kind, returned) == (FailureKind.PROCESS_DIED, TasksReturned(0, [11]))


def test_draining_group_waits_until_its_results_are_stored_and_sent(agent):
    agent.handle_events(events.SchedulerConnected(must_store_results=True))
    agent.run_tasks(11)
    agent.finish_calls(1, value=Value(STORED))
    agent.handle_events(events.SchedulerDisconnected(), events.DrainRequested())
    assert agent.build_hello().assigned == {0: [11]}
    (command,) = agent.take_commands(events.StoreResults)
    agent.handle_events(events.ResultsStored(command.report))
    assert agent.take_reports() == agent.take_commands(events.Exit) == []
    agent.handle_events(events.SchedulerConnected(must_store_results=True))
    assert agent.take_reports()[-1] == TasksFinished(0, {11: Value(STORED)})
    assert agent.take_commands(events.Exit) == [events.Exit(None)]
    assert agent.build_hello().reported == {11: Value(STORED)}


def test_shutdown_interrupts_running_calls_without_reporting_them(agent):
    agent.run_tasks(11, 12)
    agent.start_call(1)
    agent.handle_events(events.ShutdownRequested())
    assert agent.take_commands(events.LeaveCluster)
    agent.advance_clock()
    assert (agent.take_process_numbers(events.InterruptCall), agent.take_commands(events.Exit)) == ([PROCESS], [])
    agent.exit_process()
    assert (agent.take_reports(), agent.take_commands(events.Exit)) == ([], [events.Exit(None)])


def test_group_joins_after_preloading_and_exits_if_that_fails():
    agent = FakeAgent(waits_for_preload=True)
    assert agent.take_commands(events.JoinCluster) == []
    agent.handle_events(events.ProcessReported(PROCESS, Preloaded("", ["price"])))
    assert agent.take_commands(events.JoinCluster) == [events.JoinCluster(["price"])]
    failing_agent = FakeAgent(waits_for_preload=True)
    failing_agent.exit_process()
    (command,) = failing_agent.take_commands(events.Exit)
    assert str(command.error) == "a worker process exited with status 1 before it was ready for tasks"


def test_forget_reaches_only_the_processes_that_have_its_keys_or_owners(agent):
    agent.run_tasks(11, owner=7)
    agent.run_tasks(12, owner=8, level=1, inputs={1: Value(STORED)})
    agent.take_commands(events.SendToProcess)
    assert agent.build_hello().owners == [7, 8]
    agent.handle_events(Evict([STORED.key, "other"], [7, 9]), Evict([STORED.key], [7]))
    assert agent.take_commands(events.SendToProcess) == [
        events.SendToProcess(PROCESS, Evict([], [7])),
        events.SendToProcess(PROCESS + 1, Evict([STORED.key], [])),
    ]
    assert agent.build_hello().owners == [8]


def test_batches_wait_in_order_for_their_inputs_and_are_not_revoked(agent):
    agent.run_tasks(11, 12, inputs={1: Value(STORED)})
    agent.run_tasks(13)
    assert agent.take_commands(events.FetchInputs) == [events.FetchInputs(PROCESS, 1, [STORED])]
    agent.advance_clock(10)
    assert agent.take_sent_tasks() == []
    agent.handle_events(events.InputsFetched(PROCESS, 1))
    agent.advance_clock(0.01)
    assert (agent.take_sent_tasks(), agent.take_reports()) == ([11, 12, 13], [])


def test_cancelled_batch_that_waits_for_inputs_does_not_block_the_next(agent):
    agent.run_tasks(11, inputs={1: Value(STORED)})
    agent.handle_events(StopTasks([11]))
    agent.advance_clock()
    agent.run_tasks(12)
    assert (agent.take_sent_tasks(), agent.take_reports()) == ([12], [TasksReturned(0, [11])])
    agent.handle_events(events.InputsFetched(PROCESS, 1))
    assert agent.take_sent_tasks() == agent.take_commands(events.KillProcess) == []

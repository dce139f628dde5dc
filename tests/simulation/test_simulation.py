"""The real cores under simulated faults. `python -m tests.simulation SEED 1` replays a failure, with a trace."""

import pytest

from scaler.client.core.state_machine import ClientStateMachine
from scaler.scheduler.core.autoscaling.allocations import AllocationTable
from scaler.scheduler.core.group_events import GroupEvents
from scaler.scheduler.core.object_directory import ObjectDirectory
from scaler.scheduler.core.state import WorkerClass
from scaler.worker.group.state_machine import GroupStateMachine
from tests.simulation import server
from tests.simulation.world import World

SEEDS = 300
SEEDS_PER_TEST = 25


@pytest.mark.parametrize("first_seed", range(0, SEEDS, SEEDS_PER_TEST))
def test_cluster_converges_after_faults(first_seed):
    for seed in range(first_seed, first_seed + SEEDS_PER_TEST):
        print("seed", seed)
        World(seed).run()


def test_simulation_is_deterministic_for_a_seed():
    def run_seed(seed):
        world = World(seed)
        world.run()
        return world.clock.now, world.clock.random.random(), world.start_counts

    assert [run_seed(seed) for seed in range(10)] == [run_seed(seed) for seed in range(10)]


def do_nothing(*_, **__):
    pass


def return_running_call(self, event):
    process = self._processes[event.process_number]
    process.revoked_at = None
    self._return_calls(process, list(process.calls))


def release_busy_groups(self, now, plan_release_calls=AllocationTable.plan_release_calls, **options):
    for allocation in self.by_id.values():
        if allocation.group and any(worker.tasks for worker in allocation.group.workers):
            self.release_allocation(allocation)
    return plan_release_calls(self, now, **options)


def remove_group_without_requeuing(self, group, remove_group=GroupEvents.remove_group, **options):
    for worker in group.workers:
        worker.tasks.clear()
    remove_group(self, group, **options)


def reverse_results(self, process, first_call, values, seconds=0, report=GroupStateMachine._report_finished):
    report(self, process, first_call, values[::-1], seconds)


INJECTED_BUGS = [
    (WorkerClass, "satisfies", lambda self, requirements: requirements.depth >= self.level, "without its tags"),
    (GroupEvents, "remove_group", remove_group_without_requeuing, "never end"),
    (ClientStateMachine, "on_reconnected", do_nothing, "never end"),
    (ObjectDirectory, "_release_stored_data", do_nothing, "left in the store"),
    (GroupStateMachine, "_on_progress_read", return_running_call, "ran twice"),
    (GroupStateMachine, "_report_finished", reverse_results, "wrong result"),
    (AllocationTable, "plan_release_calls", release_busy_groups, "busy group was released"),
    (AllocationTable, "release_allocation", do_nothing, "never released"),
]


@pytest.mark.parametrize(
    ("owner", "name", "replacement", "expected_error"), INJECTED_BUGS, ids=[bug[1] for bug in INJECTED_BUGS]
)
def test_injected_bug_is_detected(monkeypatch, owner, name, replacement, expected_error):
    monkeypatch.setattr(owner, name, replacement)
    # The invariants would catch most of these first, and this tests the end-to-end checks.
    monkeypatch.setattr(server, "check_invariants", do_nothing)
    monkeypatch.setattr("tests.simulation.world.CONVERGENCE_SECONDS", 200)

    def iterate_errors():
        for seed in range(SEEDS):
            try:
                World(seed).run()
            except AssertionError as error:
                yield str(error)

    assert any(expected_error in found for found in iterate_errors())

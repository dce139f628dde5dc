"""The most eager policy that Scaler's contract allows. Its wait is a lower bound for conforming policies."""

from collections.abc import Sequence
from math import ceil, inf

from benchmarks.scaling.workloads import Batch, Platform
from benchmarks.scaling.world import SimulatedGroup, World
from scaler.scheduler.core.scheduler import Scheduler, SchedulerConfig

# A group with a one-second startup must be released within 30 seconds of idling.
QUICK_STARTUP_SECONDS, MAX_QUICK_IDLE_TIMEOUT_SECONDS = 1, 30


def compute_min_wait_seconds(batches: Sequence[Batch], platform: Platform, seed: int) -> float:
    world = World(Scheduler(SchedulerConfig(), 0), batches, platform, seed)
    idle_timeout_seconds = MAX_QUICK_IDLE_TIMEOUT_SECONDS if platform.startup_seconds <= QUICK_STARTUP_SECONDS else inf

    def request_groups_for_waiting_tasks() -> None:
        for pool in world.pools.values():
            for _ in range(ceil(pool.waiting / platform.group_workers) - len(pool.starting)):
                world.start_group(pool)

    def release_if_still_idle(group: SimulatedGroup, since: float) -> None:
        if group.idle_since == since and not group.running:
            world.stop_group(group)

    world.on_change = request_groups_for_waiting_tasks
    world.on_idle = lambda group: world.call_at(
        world.now + idle_timeout_seconds, release_if_still_idle, group, world.now
    )
    return world.run().wait_seconds

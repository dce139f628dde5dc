"""Drives the core's own autoscaler: a timer, and a Butler that grants every request."""

from collections.abc import Sequence
from math import ceil, inf

from benchmarks.scaling.workloads import Batch, Platform
from benchmarks.scaling.world import Result, World
from scaler.protocol.webhooks import WorkerGroup, WorkerResponse
from scaler.scheduler.core.autoscaling import records
from scaler.scheduler.core.autoscaling.autoscaler import AUTOSCALER_INTERVAL_SECONDS
from scaler.scheduler.core.events import AutoscalerTick
from scaler.scheduler.core.scheduler import Scheduler, SchedulerConfig

# The real autoscaler runs ten times a second. To simulate hours quickly, this one runs only after an event, and then
# after these fractions of the time since that event or of a start-up. This only delays its reactions.
QUIET_TIME_FRACTION = 0.5
STARTUP_FRACTION = 0.1


def simulate(responsiveness: float, batches: Sequence[Batch], platform: Platform, seed: int) -> Result:
    config = SchedulerConfig(butler_urls=["butler"], responsiveness=responsiveness)
    world = World(Scheduler(config, 0), batches, platform, seed)
    world.on_change = _AutoscalerDriver(world).on_change
    return world.run()


class _AutoscalerDriver:
    def __init__(self, world: World) -> None:
        self._world = world
        self._phase_seconds = world.tick_phase * AUTOSCALER_INTERVAL_SECONDS
        self._tick_at = inf
        self._changed_at = 0.0

    def on_change(self) -> None:
        self._changed_at = self._world.now
        self._schedule_tick(self._world.now)

    def _schedule_tick(self, time: float) -> None:
        """Run the autoscaler at its timer's first expiry after `time`, unless it is due sooner."""
        if time < self._tick_at - AUTOSCALER_INTERVAL_SECONDS:
            tick_index = (time - self._phase_seconds) / AUTOSCALER_INTERVAL_SECONDS
            self._tick_at = ceil(tick_index + 1e-6) * AUTOSCALER_INTERVAL_SECONDS + self._phase_seconds
            self._world.call_at(self._tick_at, self._on_tick)

    def _on_tick(self) -> None:
        world = self._world
        if world.now != self._tick_at:
            return
        self._tick_at = inf
        for call in world.core.handle([AutoscalerTick()], world.now):
            match call:
                case records.RequestCall():
                    world.core.handle([records.RequestSucceeded(call, self._start_groups(call))], world.now)
                case records.ReleaseCall():
                    for id in call.body.worker_group_ids:
                        world.stop_group(world.groups_by_id[id])
                    world.core.handle([records.ReleaseCompleted(call)], world.now)
                case records.ListCall():
                    world.core.handle([records.ListFailed(call, is_supported=False)], world.now)
        if any(pool.waiting or pool.starting for pool in world.pools.values()):
            quiet_seconds, startup_seconds = world.now - self._changed_at, world.platform.startup_seconds
            delay_seconds = max(quiet_seconds * QUIET_TIME_FRACTION, startup_seconds * STARTUP_FRACTION)
            self._schedule_tick(world.now + delay_seconds)
        self._schedule_tick(max(world.now, world.core.autoscaler.allocations.next_idle_check_at))

    def _start_groups(self, call: records.RequestCall) -> WorkerResponse:
        world, group_size = self._world, self._world.platform.group_workers
        return WorkerResponse(
            [
                WorkerGroup(world.start_group(world.pools[key.tags]).id, ["worker"] * group_size, list(key.tags))
                for key, worker_count in call.worker_counts.items()
                for _ in range(ceil(worker_count / group_size))
            ]
        )

"""The scaling policies of five other engines. Each manages one pool, and releases only idle groups."""

from collections.abc import Sequence
from itertools import takewhile
from math import ceil
from typing import ClassVar

from benchmarks.scaling.workloads import Batch, Platform
from benchmarks.scaling.world import Pool, Result, SimulatedGroup, World
from scaler.scheduler.core.scheduler import Scheduler, SchedulerConfig


class Baseline:
    name: ClassVar[str]
    parameter_name: ClassVar[str]
    settings: ClassVar[tuple[float, ...]]
    default: ClassVar[float]
    tick_seconds: ClassVar[float] = 5
    idle_seconds: ClassVar[float]

    def __init__(self, setting: float, world: World, pool: Pool) -> None:
        self.setting = setting
        self.world = world
        self.pool = pool
        self.size = world.platform.group_workers

    @classmethod
    def simulate(cls, setting: float, batches: Sequence[Batch], platform: Platform, seed: int) -> Result:
        world = World(Scheduler(SchedulerConfig(), 0), batches, platform, seed)
        for pool in world.pools.values():
            world.call_at(world.tick_phase * cls.tick_seconds, cls(setting, world, pool).on_tick)
        return world.run()

    def on_tick(self) -> None:
        for _ in range(self.count_groups_to_start()):
            self.world.start_group(self.pool)
        for group in self.select_groups_to_stop():
            self.world.stop_group(group)
        self.world.call_at(self.world.now + self.tick_seconds, self.on_tick)

    def count_groups_to_start(self) -> int:
        raise NotImplementedError

    def select_groups_to_stop(self) -> list[SimulatedGroup]:
        return list(takewhile(lambda group: self.world.now - group.idle_since >= self.idle_seconds, self.pool.idle))

    def count_missing_groups(self, workers: float) -> int:
        """Return the number of groups missing for `workers`, counting starting ones. A surplus is negative."""
        return ceil(workers / self.size) - self.pool.connected - len(self.pool.starting)

    def count_groups_for_waiting_tasks(self, max_starting: float) -> int:
        return int(min(ceil(self.pool.waiting / self.size), max_starting)) - len(self.pool.starting)


class Parsl(Baseline):
    """`htex_auto_scale`."""

    name, parameter_name, settings, default = "Parsl", "parallelism", (0, 0.03, 0.1, 0.3, 1), 1
    idle_seconds = 120

    def count_groups_to_start(self) -> int:
        return self.count_missing_groups(
            max(self.setting * self.pool.unfinished_count, 1) if self.pool.unfinished_count else 0
        )


class Dask(Baseline):
    """Adaptive scaling. Of surplus groups, it first cancels those that are still starting."""

    name, parameter_name, settings, default = "Dask", "target duration", (0.5, 5, 50, 500, 5000), 5
    tick_seconds = 1
    DEFAULT_TASK_SECONDS = 0.5
    SURPLUS_TICKS = 3

    def __init__(self, setting: float, world: World, pool: Pool) -> None:
        super().__init__(setting, world, pool)
        self._missing_count = 0
        self._surplus_ticks: dict[SimulatedGroup, int] = {}

    def count_groups_to_start(self) -> int:
        pool = self.pool
        if pool.done:
            seconds = pool.done_seconds / pool.done
        else:
            longest_seconds = self.world.now - next(iter(pool.started_at.values()), self.world.now)
            seconds = max(self.DEFAULT_TASK_SECONDS, 2 * longest_seconds)
        self._missing_count = self.count_missing_groups(pool.unfinished_count * min(seconds / self.setting, 1))
        return self._missing_count

    def select_groups_to_stop(self) -> list[SimulatedGroup]:
        surplus = (
            [*reversed(self.pool.starting), *self.pool.idle][: -self._missing_count] if self._missing_count < 0 else []
        )
        self._surplus_ticks = {group: self._surplus_ticks.get(group, 0) + 1 for group in surplus}
        return [group for group, ticks in self._surplus_ticks.items() if ticks >= self.SURPLUS_TICKS]


class Ray(Baseline):
    name, parameter_name, settings, default = "Ray", "upscaling speed", (0, 1, 10, 1000), 1
    idle_seconds = 300
    MIN_CONCURRENT_STARTS = 5

    def count_groups_to_start(self) -> int:
        return self.count_groups_for_waiting_tasks(max(self.MIN_CONCURRENT_STARTS, self.setting * self.pool.connected))


class HyperQueue(Baseline):
    name, parameter_name, settings, default = "HyperQueue", "backlog", (1, 4, 16, 256), 1
    idle_seconds = 300

    def count_groups_to_start(self) -> int:
        return self.count_groups_for_waiting_tasks(self.setting)


class OpenGris(Baseline):
    """It has no tuning parameter, so the simulator varies its fixed task-to-worker ratio."""

    name, parameter_name, settings, default = "OpenGRIS Scaler", "tasks per worker", (2, 10, 50), 10
    tick_seconds = 2
    idle_seconds = 30

    def __init__(self, setting: float, world: World, pool: Pool) -> None:
        super().__init__(setting, world, pool)
        self._loaded_at = 0.0

    def count_groups_to_start(self) -> int:
        return int(self.pool.unfinished_count > self.setting * self.pool.connected * self.size) - len(
            self.pool.starting
        )

    def select_groups_to_stop(self) -> list[SimulatedGroup]:
        pool = self.pool
        if pool.unfinished_count >= pool.connected * self.size:
            self._loaded_at = self.world.now
        if self.world.now - self._loaded_at < self.idle_seconds:
            return []
        return list(pool.idle)[: max(0, pool.connected - ceil(pool.unfinished_count / self.setting / self.size))]


BASELINES: tuple[type[Baseline], ...] = Parsl, Dask, Ray, HyperQueue, OpenGris

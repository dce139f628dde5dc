"""The scenarios: seven workload shapes, each on four platforms, with tasks from 10 ms to 10 minutes."""

from collections.abc import Callable, Iterator
from itertools import pairwise, product, starmap
from math import cos, pi
from random import Random
from typing import NamedTuple

GPU = ("gpu",)
SHORTEST_TASK_SECONDS, LONGEST_TASK_SECONDS = 0.01, 600.0


class Platform(NamedTuple):
    startup_seconds: float
    group_workers: int


class Batch(NamedTuple):
    """Tasks that are submitted together."""

    at: float
    durations_seconds: list[float]
    tags: tuple[str, ...] = ()
    follows_previous: bool = False  # each task depends on every task of the previous batch
    mean_gap_seconds: float = 0  # for the bounds only: the mean inter-arrival time, if arrivals are random


class Scale(NamedTuple):
    """`time_unit_seconds` scales arrival times, so that a policy can react on any platform."""

    task_seconds: float
    time_unit_seconds: float
    random: Random

    def sample_durations(self, tasks: int) -> list[float]:
        return [_clamp_duration(self.task_seconds * self.random.uniform(0.5, 1.5)) for _ in range(tasks)]

    def sample_arrivals(
        self, mean_gap_units: float, unit_count: float, rate_fraction_at: Callable[[float], float] = lambda _: 1
    ) -> list[tuple[float, float]]:
        """Return Poisson arrival times over `unit_count` time units, each with the mean gap at that time.

        The base gap is `mean_gap_units`, and `rate_fraction_at` thins the arrivals.
        """
        candidate_times, rate = [0.0], 1 / (mean_gap_units * self.time_unit_seconds)
        while (at := candidate_times[-1] + self.random.expovariate(rate)) < unit_count * self.time_unit_seconds:
            candidate_times.append(at)
        times = [at for at in candidate_times if self.random.random() < rate_fraction_at(at)]
        # This is the sample mean of the gaps, so that the bounds and the policies use the same sample.
        open_seconds = sum((at - before) * rate_fraction_at(at) for before, at in pairwise(candidate_times))
        return [(at, open_seconds / max(1, len(times) - 1) / rate_fraction_at(at)) for at in times]


def _clamp_duration(seconds: float) -> float:
    return min(max(seconds, SHORTEST_TASK_SECONDS), LONGEST_TASK_SECONDS)


def generate_one_burst(scale: Scale) -> Iterator[Batch]:
    yield Batch(0, scale.sample_durations(1000))


def generate_periodic_bursts(scale: Scale) -> Iterator[Batch]:
    for index in range(10):
        at = (index * 10 + scale.random.uniform(-1, 1) * bool(index)) * scale.time_unit_seconds
        yield Batch(at, scale.sample_durations(scale.random.randint(50, 150)))


def generate_steady_arrivals(scale: Scale) -> Iterator[Batch]:
    return (Batch(at, scale.sample_durations(1), mean_gap_seconds=gap) for at, gap in scale.sample_arrivals(0.5, 150))


def generate_diurnal_load(scale: Scale) -> Iterator[Batch]:
    """Return the batches of two days, each 50 time units of `scale` long, with no arrivals at midnight."""
    arrivals = scale.sample_arrivals(0.2, 100, lambda at: (1 - cos(2 * pi * at / scale.time_unit_seconds / 50)) / 2)
    return (Batch(at, scale.sample_durations(4), mean_gap_seconds=gap) for at, gap in arrivals)


def generate_heavy_tails(scale: Scale) -> Iterator[Batch]:
    for at, gap in scale.sample_arrivals(5, 50):
        draws = [scale.random.paretovariate(1.3) for _ in range(100)]
        yield Batch(
            at, [_clamp_duration(scale.task_seconds / 4 * draw_chart) for draw_chart in draws], mean_gap_seconds=gap
        )


def generate_fan_out_and_in(scale: Scale) -> Iterator[Batch]:
    yield Batch(0, scale.sample_durations(1))
    for _ in range(5):
        yield Batch(0, scale.sample_durations(scale.random.randint(100, 300)), follows_previous=True)
        yield Batch(0, scale.sample_durations(1), follows_previous=True)


def generate_cpu_and_gpu(scale: Scale) -> Iterator[Batch]:
    plain = [Batch(at, scale.sample_durations(40), mean_gap_seconds=gap) for at, gap in scale.sample_arrivals(3, 60)]
    gpu_batches = [
        Batch(at, scale.sample_durations(20), GPU, mean_gap_seconds=gap) for at, gap in scale.sample_arrivals(10, 60)
    ]
    return iter(sorted([*plain, *gpu_batches]))


SHAPES: dict[str, Callable[[Scale], Iterator[Batch]]] = {
    "one burst": generate_one_burst,
    "periodic bursts": generate_periodic_bursts,
    "steady trickle": generate_steady_arrivals,
    "daily wave": generate_diurnal_load,
    "heavy tails": generate_heavy_tails,
    "fan out and in": generate_fan_out_and_in,
    "CPU and GPU": generate_cpu_and_gpu,
}
PLATFORMS = Platform(1, 1), Platform(10, 4), Platform(60, 16), Platform(300, 64)
TASK_SECONDS = 0.01, 1, 20, 400
MIN_TIME_UNIT_SECONDS = 5.0


class Scenario(NamedTuple):
    shape: str
    platform: Platform
    task_seconds: float

    def __str__(self) -> str:
        startup_seconds, workers = self.platform
        return f"{self.shape}: {self.task_seconds:g} s tasks, {workers} in {startup_seconds:g} s"

    def generate_batches(self, seed: int) -> list[Batch]:
        time_unit_seconds = max(self.task_seconds, self.platform.startup_seconds, MIN_TIME_UNIT_SECONDS)
        return list(SHAPES[self.shape](Scale(self.task_seconds, time_unit_seconds, Random(f"{self} {seed}"))))


SCENARIOS = list(starmap(Scenario, product(SHAPES, PLATFORMS, TASK_SECONDS)))

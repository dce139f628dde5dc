"""Performance targets for Scaler's median on a workload. A lower median is always better."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

MULTIPLICATION_SIGN = "\N{MULTIPLICATION SIGN}"

# The allowed growth of the cost per item with size. It tolerates noise and cache misses, but not quadratic growth.
MAX_GROWTH_FACTOR = 1.5


@dataclass(frozen=True)
class Medians:
    """The medians of one run that are needed to evaluate one workload's target."""

    scaler: float
    best_peer: float | None
    scaler_by_workload: Mapping[str, float]


class Target(Protocol):
    def __str__(self) -> str: ...

    def is_met(self, medians: Medians) -> bool | None:
        """Return whether `medians` satisfies the target, or None if it lacks the baseline to compare with."""


@dataclass(frozen=True)
class Speedup:
    """Requires the best peer's median to be at least `factor` times Scaler's."""

    factor: float

    def __str__(self) -> str:
        return f"{self.factor:g}{MULTIPLICATION_SIGN}"

    def is_met(self, medians: Medians) -> bool | None:
        return None if medians.best_peer is None else medians.scaler * self.factor <= medians.best_peer


@dataclass(frozen=True)
class UpperBound:
    """Requires Scaler's median to be at most `limit`."""

    limit: float

    def __str__(self) -> str:
        return f"at most {self.limit:.2f}"

    def is_met(self, medians: Medians) -> bool:
        return medians.scaler <= self.limit


@dataclass(frozen=True)
class RelativeBound:
    """Requires Scaler's median to be at most `factor` times its median on `baseline_workload`."""

    factor: float
    baseline_workload: str

    def __str__(self) -> str:
        return f"within {self.factor:g}{MULTIPLICATION_SIGN} {self.baseline_workload}"

    def is_met(self, medians: Medians) -> bool | None:
        baseline = medians.scaler_by_workload.get(self.baseline_workload)
        return None if baseline is None else medians.scaler <= baseline * self.factor


@dataclass(frozen=True)
class CombinedTarget:
    """Requires both `first` and `second`."""

    first: Target
    second: Target

    def __str__(self) -> str:
        return f"{self.first}, and {self.second}"

    def is_met(self, medians: Medians) -> bool | None:
        results = {self.first.is_met(medians), self.second.is_met(medians)}
        return False if False in results else None if None in results else True


NO_SLOWER_THAN_PEERS = Speedup(1)

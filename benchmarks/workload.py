"""The data classes that describe workloads and suites."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from benchmarks.adapters import Adapter
from benchmarks.targets import Target


@dataclass(frozen=True, eq=False)
class SharedCluster:
    """A cluster that runs several short workloads in sequence, which saves its startup time."""

    start: Callable[[type[Adapter]], AbstractContextManager[Any]]
    """Takes the adapter class. The context manager yields the first argument of each `Workload.measure`."""
    libraries: tuple[str, ...] = ()
    """Packages that the workloads import and that a peer's environment does not contain."""


@dataclass(frozen=True)
class Workload:
    """One row of a report."""

    name: str
    title: str
    unit: str
    measure: Callable[[Adapter, int], float]
    """Takes an adapter and a size, runs the workload once, verifies the result and returns one sample in `unit`."""
    size: int
    target: Target | None = None
    is_cold_start: bool = False
    """Whether each sample needs a new process and a cluster that has not run any task."""
    unsupported_by: tuple[str, ...] = ()
    """The names of the engines that skip this workload."""
    warm_up_size: int | None = None
    """Overrides the default size of the warm-up run. 0 disables the warm-up."""
    cluster: SharedCluster | None = None


@dataclass(frozen=True)
class Suite:
    """One table of a report: a list of workloads, and the names of the engines that run them."""

    name: str
    module: str
    """The module to run as `__main__`, so that its task functions are pickled by value, as in a user's script."""
    engines: tuple[str, ...]
    workloads: tuple[Workload, ...]

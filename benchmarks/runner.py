"""Runs workloads on one engine. Each workload gets a new process, unless several share a cluster."""

import json
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.engines import Engine, ensure_environment, ensure_libraries
from benchmarks.isolation import run_isolated
from benchmarks.workload import Suite, Workload


@dataclass(frozen=True)
class Outcome:
    """The samples of one workload on one engine, or the message that describes its failure."""

    samples: list[float] = field(default_factory=list)
    failure: str | None = None

    @property
    def median(self) -> float | None:
        return statistics.median(self.samples) if self.samples else None

    def merge(self, other: Outcome) -> Outcome:
        """Return an outcome with the samples of `self` and `other`, or with only the failure if either failed."""
        failure = self.failure or other.failure
        return Outcome(failure=failure) if failure else Outcome(self.samples + other.samples)


@dataclass(frozen=True)
class Runner:
    log_directory: Path
    sample_count: int
    process_timeout_seconds: float

    def run_workloads(self, suite: Suite, workloads: Sequence[Workload], engine: Engine) -> list[Outcome]:
        """Return the outcome of each of the `workloads` of `suite` on `engine`.

        If there are several, they must share a cluster. After a failure, the remaining ones run in a new process.
        """
        if workloads[0].is_cold_start:
            return [self._run_cold_start(suite, workload, engine) for workload in workloads]
        outcomes: list[Outcome] = []
        while remaining_workloads := workloads[len(outcomes) :]:
            outcomes += self._run_process(suite, remaining_workloads, engine)
        return outcomes

    def _run_cold_start(self, suite: Suite, workload: Workload, engine: Engine) -> Outcome:
        """Take each sample of `workload`, from `suite`, on `engine` in a new process."""
        samples = []
        for _ in range(1 + self.sample_count):
            (outcome,) = self._run_process(suite, [workload], engine)
            if outcome.failure:
                return outcome
            samples += outcome.samples
        # The first process is the warm-up: it compiles bytecode and fills the page cache.
        return Outcome(samples[1:])

    def _run_process(self, suite: Suite, workloads: Sequence[Workload], engine: Engine) -> list[Outcome]:
        """Run the `workloads` of `suite` on `engine` in one process.

        Return the outcomes up to and including the first failure.
        """
        log_path = self.log_directory / f"{workloads[0].name}.{engine.name}.log"
        samples_path = log_path.with_suffix(".samples")
        samples_path.write_text("")
        workload_names = ",".join(workload.name for workload in workloads)
        arguments = ["-m", suite.module, workload_names, engine.adapter, str(self.sample_count), str(samples_path)]
        arguments += engine.extra_arguments
        interpreter, libraries = ensure_environment(engine), ensure_libraries(engine, workloads[0].cluster)
        try:
            with log_path.open("ab") as log_file:
                exit_status = run_isolated(interpreter, arguments, log_file, self.process_timeout_seconds, libraries)
            failure = f"exit status {exit_status}" if exit_status else None
        except subprocess.TimeoutExpired:
            failure = f"timed out after {self.process_timeout_seconds:g} s"
        outcomes = [Outcome(json.loads(line)) for line in samples_path.read_text().splitlines()]
        samples_path.unlink()
        if failure or len(outcomes) < len(workloads):
            # A failure during shutdown is attributed to the last workload.
            return [*outcomes[: len(workloads) - 1], Outcome(failure=f"{failure or 'no samples'}, see {log_path}")]
        return outcomes

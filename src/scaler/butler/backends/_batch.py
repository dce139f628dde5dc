"""The base classes for SLURM, PBS and LSF. A group is a single-node job whose name is the group id.

Options go on the submit command line and the script on standard input, so no setting is parsed by a shell or as a
directive.
"""

import re
import shlex
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, ClassVar

from msgspec import Meta, field

from scaler.butler.backend import AnswerLostError, Backend
from scaler.butler.launch import Launch, quote
from scaler.butler.pool import Pool, Text
from scaler.butler.programs import get_environment_without_token, make_program_error, run_program


class BatchPool(Pool, kw_only=True):
    account: Text | None = None
    cpus: Annotated[int, Meta(ge=1)] | None = None  # per job
    submit_arguments: list[Text] = field(default_factory=list)

    @property
    def memory_mebibytes(self) -> int | None:
        return _divide_rounding_up(self.memory_bytes, 2**20)

    @property
    def time_limit_minutes(self) -> int | None:
        return _divide_rounding_up(self.time_limit_seconds, 60)


class BatchBackend[BatchPoolT: BatchPool](Backend[BatchPoolT]):
    shares_files = True
    shell = "/bin/bash"  # `setup` lines on clusters typically use `source` and `module`
    startup_deadline_seconds = 24 * 3600  # a cancelled job loses its queue position
    listing_interval_seconds = 15  # listings add load to a controller that all users share

    job_id_pattern: ClassVar[str]  # group 1 captures the job id in the submit command's output
    inconclusive_error_pattern: ClassVar[str]  # submit errors after which the job may exist
    ignored_variables: ClassVar[tuple[str, ...]] = ()  # prefixes of variables that alter the commands' behaviour

    @abstractmethod
    def build_submit_command(self, launch: Launch) -> list[str]:
        """Return the submit command for `launch`. The job name must follow `submit_arguments`, to take precedence."""

    def start_group(self, launch: Launch) -> str:
        command = self.build_submit_command(launch)
        result = run_program(command, stdin=self.build_script(launch), environment=self.get_environment(), check=False)
        if job_id := re.search(self.job_id_pattern, result.stdout, re.MULTILINE):
            return job_id[1]
        if result.returncode > 0 and not re.search(self.inconclusive_error_pattern, result.stderr):
            raise make_program_error(result)
        raise AnswerLostError(f"no job id was printed: {make_program_error(result)}")

    def render(self, launch: Launch) -> str:
        return (
            f"{shlex.join(self.build_submit_command(launch))} <<'END_OF_JOB'\n{self.build_script(launch)}END_OF_JOB\n"
        )

    def build_script(self, launch: Launch) -> str:
        """Return the job script for `launch`. It redirects its own output to the log file.

        PBS would deliver the output only after the job ends, and LSF would add its job report.
        """
        return launch.script(directives=[f"exec >>{quote(str(self.scope.log_file(launch.group_id)))} 2>&1"])

    def get_cpu_count(self, launch: Launch) -> int:
        return self.pool.cpus or launch.workers

    def get_environment(self) -> dict[str, str]:
        """Return the environment for batch commands, without the token and `ignored_variables`."""
        variables = get_environment_without_token().items()
        return {name: value for name, value in variables if not name.startswith(self.ignored_variables)}

    def run_command(self, command: Sequence[str], *, ignored_error_pattern: str | None = None) -> str:
        """Run `command` and return its output. Ignore a failure if all error lines match `ignored_error_pattern`."""
        result = run_program(command, environment=self.get_environment(), check=ignored_error_pattern is None)
        if result.returncode and ignored_error_pattern:
            error_lines = list(filter(None, (result.stderr.strip() or result.stdout).splitlines()))
            was_killed = result.returncode < 0
            if was_killed or not error_lines or not all(re.search(ignored_error_pattern, line) for line in error_lines):
                raise make_program_error(result)
        return result.stdout

    def parse_pool_rows(self, listing: str, column_count: int) -> Iterator[list[str]]:
        """Split the lines of `listing` that begin with one of the pool's group ids into `column_count` fields.

        Other lines are skipped, because the names of other jobs may contain any character.
        """
        for line in listing.splitlines():
            row = line.split("|", column_count - 1)
            if self.scope.owns_group(row[0]):
                yield row


def format_options(values: Mapping[str, object]) -> list[str]:
    """Convert the `values` that are not None to command-line arguments."""
    arguments = []
    for name, value in values.items():
        if value is not None:
            arguments += [f"{name}={value}"] if name.startswith("--") else [name, str(value)]
    return arguments


def _divide_rounding_up(amount: int | None, unit: int) -> int | None:
    return None if amount is None else -(-amount // unit)

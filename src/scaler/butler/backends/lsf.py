"""Worker groups as IBM Spectrum LSF jobs."""

import os
from collections.abc import Iterator

from scaler.butler.backend import Sighting, State
from scaler.butler.backends._batch import BatchBackend, BatchPool, format_options
from scaler.butler.launch import Launch
from scaler.butler.pool import Text

_STATES: dict[str, State] = {
    **dict.fromkeys(["PEND", "PSUSP", "WAIT", "PROV"], "starting"),
    **dict.fromkeys(["DONE", "ZOMBI"], "ended"),
    "EXIT": "failed",
}
_COLUMNS = ["job_name", "jobid", "stat", "exit_code", "exit_reason", "pend_reason"]
_NO_VALUE = "-"
_NO_SUCH_JOB = "No (matching |unfinished )?job found|Job <.*> is not found"


class LsfPool(BatchPool, kw_only=True):
    queue: Text | None = None


class LsfBackend(BatchBackend[LsfPool]):
    settings = LsfPool
    job_id_pattern = r"Job <(\d+)> is submitted"
    inconclusive_error_pattern = "Failed in an LSF library call|[Tt]ime ?out"
    ignored_variables = ("BSUB_QUIET", "BSUB_STDERR", "BSUB_BLOCK")

    def build_submit_command(self, launch: Launch) -> list[str]:
        pool = self.pool
        # The default unit and per-slot reservation are site settings, so the request states both explicitly.
        memory = f"{pool.memory_mebibytes}MB" if pool.memory_mebibytes else None
        request = {
            "-n": self.get_cpu_count(launch),
            "-R": "span[hosts=1]" + (f" rusage[mem={memory}/host]" if memory else ""),
            "-M": memory,
            "-gpu": pool.gpus and f"num={pool.gpus}/host",
            "-W": pool.time_limit_minutes,
            "-q": pool.queue,
            "-P": pool.account,
        }
        return [
            "bsub",
            *format_options(request),
            *pool.submit_arguments,
            "-rn",  # a rerun would reuse the worker ids
            *format_options({"-o": os.devnull, "-J": launch.group_id}),  # without `-o`, every job sends mail
        ]

    def get_environment(self) -> dict[str, str]:
        # By default the commands retry indefinitely while LSF is down or the user has too many pending jobs.
        return super().get_environment() | {"LSB_NTRIES": "1"}

    def list_groups(self) -> Iterator[Sighting]:
        command = [
            "bjobs",
            "-a",
            "-noheader",
            "-J",
            f"{self.scope.prefix}*",
            "-o",
            f"{' '.join(_COLUMNS)} delimiter='|'",
        ]
        # A site can configure bjobs to fail when no job is unfinished, even though it lists finished ones.
        listing = self.run_command(command, ignored_error_pattern=f"{_NO_SUCH_JOB}|^{self.scope.prefix}")
        for name, job_id, state, status, *reasons in self.parse_pool_rows(listing, len(_COLUMNS)):
            message = f"job {job_id} is {state}" + ("" if status == _NO_VALUE else f" with status {status}")
            message += "".join(f" ({reason.strip()})" for reason in reasons if reason != _NO_VALUE)
            yield Sighting(name, job_id, _STATES.get(state, "running"), message)

    def stop_group(self, group_id: str, handle: str) -> None:
        self.run_command(["bkill", handle], ignored_error_pattern=f"{_NO_SUCH_JOB}|Job has already finished")


BACKEND = LsfBackend

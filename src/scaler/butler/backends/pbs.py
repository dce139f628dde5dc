"""Worker groups as jobs of PBS Professional, OpenPBS or Torque."""

import os
import pwd
import re
from collections.abc import Iterator
from typing import Literal

from msgspec import field

from scaler.butler.backend import Sighting, State
from scaler.butler.backends._batch import BatchBackend, BatchPool, format_options
from scaler.butler.launch import Launch
from scaler.butler.pool import Text

# Queued, held, waiting, in transit; exiting, finished, completed.
_STATES: dict[str, State] = {**dict.fromkeys("QHWT", "starting"), **dict.fromkeys("EFC", "ended")}
_JOB_FINISHED_PATTERN = "Unknown Job Id|Job has finished|nonexistent job id|invalid state for job - (COMPLETE|EXITING)"


class PbsPool(BatchPool, kw_only=True):
    dialect: Literal["pro", "torque"] = "pro"
    queue: Text | None = None
    node_resources: list[Text] = field(default_factory=list)  # appended to the single `select` or `nodes` request


class PbsBackend(BatchBackend[PbsPool]):
    settings = PbsPool
    listing_lag_seconds = 0
    job_id_pattern = r"^(\d+(\.[A-Za-z0-9]\S*)?)$"
    inconclusive_error_pattern = "End of File|Premature end of message"

    def build_submit_command(self, launch: Launch) -> list[str]:
        pool = self.pool
        return [
            "qsub",
            # Without -f, PBS Pro's qsub leaves a background process that handles later submissions.
            *(["-f"] if pool.dialect == "pro" else []),
            *(argument for request in self._build_resource_requests(launch) for argument in ("-l", request)),
            *format_options({"-q": pool.queue, "-A": pool.account, "-m": "n"}),
            *pool.submit_arguments,
            # `-r n` disables reruns, which would reuse the worker ids.
            *format_options({"-r": "n", "-j": "oe", "-o": os.devnull, "-N": launch.group_id}),
        ]

    def list_groups(self) -> Iterator[Sighting]:
        """List the user's jobs with `qselect`, then `qstat -f`, the only format that has full job names."""
        server = (self.pool.queue or "").partition("@")[2]
        selection = format_options({"-u": pwd.getpwuid(os.getuid()).pw_name, "-q": f"@{server}" if server else None})
        if job_ids := self.run_command(["qselect", *selection]).split():
            listing = self.run_command(["qstat", "-f", *job_ids], ignored_error_pattern=_JOB_FINISHED_PATTERN)
            # A long value continues on the next line, after a tab.
            for job in re.split(r"^Job Id: ", listing.replace("\n\t", ""), flags=re.MULTILINE)[1:]:
                yield _make_sighting(job)

    def stop_group(self, group_id: str, handle: str) -> None:
        self.run_command(["qdel", handle], ignored_error_pattern=_JOB_FINISHED_PATTERN)

    def _build_resource_requests(self, launch: Launch) -> list[str]:
        """Return the values of the `-l` options for `launch`, in the pool's dialect."""
        pool, cpus = self.pool, self.get_cpu_count(launch)
        memory = f"mem={pool.memory_mebibytes}mb" if pool.memory_mebibytes else ""
        if pool.dialect == "pro":
            node = ["select=1", f"ncpus={cpus}", memory, f"ngpus={pool.gpus}" if pool.gpus else ""]
            job_resources = []
        else:
            node = ["nodes=1", f"ppn={cpus}", f"gpus={pool.gpus}" if pool.gpus else ""]
            job_resources = [memory] if memory else []
        if seconds := pool.time_limit_seconds:
            job_resources.append(f"walltime={seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}")
        return [":".join(filter(None, [*node, *pool.node_resources])), *job_resources]


def _make_sighting(job: str) -> Sighting:
    """Parse `job`, one record of `qstat -f` output in either dialect."""
    job_id = job.partition("\n")[0].strip()
    # The dialects differ in letter case: `Exit_status` and `exit_status`.
    attributes = {name.lower(): value for name, value in re.findall(r"^    (\S+) = (.*)$", job, re.MULTILINE)}
    state_code, status = attributes["job_state"], attributes.get("exit_status", "0")
    state, message = _STATES.get(state_code, "running"), f"job {job_id} is in state {state_code}"
    if state == "ended" and status != "0":
        state, message = "failed", f"job {job_id} exited with status {status}"
    if comment := attributes.get("comment"):
        message += f" ({comment})"
    return Sighting(attributes.get("job_name", ""), job_id, state, message)


BACKEND = PbsBackend

"""Worker groups as SLURM jobs."""

import socket
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from scaler.butler.backend import BackendError, Sighting, State
from scaler.butler.backends._batch import BatchBackend, BatchPool, format_options
from scaler.butler.launch import Launch
from scaler.butler.pool import Text

_STATES: dict[str, State] = {
    **dict.fromkeys(["PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"], "starting"),
    **dict.fromkeys(["BOOT_FAIL", "DEADLINE", "FAILED", "NODE_FAIL", "OUT_OF_MEMORY"], "failed"),
    **dict.fromkeys(["CANCELLED", "COMPLETED", "COMPLETING", "PREEMPTED", "TIMEOUT"], "ended"),
}


class SlurmPool(BatchPool, kw_only=True):
    partition: Text | None = None
    qos: Text | None = None
    constraint: Text | None = None
    gpu_type: Text | None = None
    cluster: Text | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpu_type and not self.gpus:
            raise ValueError("`gpu_type` needs `gpus`")
        if self.cluster and (self.cluster == "all" or "," in self.cluster):
            raise ValueError("`cluster` must name one cluster: define one pool per cluster")
        if any(argument.startswith(("-M", "--cluster=", "--clusters")) for argument in self.submit_arguments):
            raise ValueError("set `cluster`, not an option in `submit_arguments`, so that listings query that cluster")


class SlurmBackend(BatchBackend[SlurmPool]):
    settings = SlurmPool
    listing_lag_seconds = 5
    job_id_pattern = r"^(\d+)(;\S+)?$"
    inconclusive_error_pattern = "Socket timed out|Zero Bytes were transmitted or received"
    ignored_variables = ("SQUEUE_", "SCANCEL_", "SINFO_", "SBATCH_ARRAY_INX", "SBATCH_ERROR", "SBATCH_WAIT")

    @cached_property
    def reaches_loopback(self) -> bool:  # type: ignore[override]
        """Whether this host is the only node. It is evaluated only if the scheduler has a loopback address."""
        with suppress(BackendError):
            nodes = self.run_command(["sinfo", *self._cluster_options, "--noheader", "--format=%n"]).split()
            return {node.partition(".")[0] for node in nodes} <= {socket.gethostname().partition(".")[0], "localhost"}
        return False

    def build_submit_command(self, launch: Launch) -> list[str]:
        pool = self.pool
        gpu = f"gpu:{pool.gpu_type}" if pool.gpu_type else "gpu"
        request = {
            "--nodes": 1,
            "--ntasks": 1,
            "--cpus-per-task": self.get_cpu_count(launch),
            "--mem": pool.memory_mebibytes and f"{pool.memory_mebibytes}M",
            "--gres": pool.gpus and f"{gpu}:{pool.gpus}",
            "--time": pool.time_limit_minutes,
            "--partition": pool.partition,
            "--account": pool.account,
            "--qos": pool.qos,
            "--constraint": pool.constraint,
        }
        return [
            "sbatch",
            *self._cluster_options,
            *format_options(request),
            *pool.submit_arguments,
            "--no-requeue",  # a rerun would reuse the worker ids
            "--parsable",
            f"--job-name={launch.group_id}",
            f"--output={str(self.scope.log_file(launch.group_id)).replace('%', '%%')}",
        ]

    def build_script(self, launch: Launch) -> str:
        """Return the job script for `launch`. SLURM writes the log itself, including its reason for killing a job."""
        return launch.script()

    def list_groups(self) -> Iterator[Sighting]:
        # `--all` includes hidden partitions.
        query = ["--me", "--all", "--states=all", "--noheader", "--format=%j|%i|%T|%r"]
        for name, job_id, state, reason in self.parse_pool_rows(
            self.run_command(["squeue", *self._cluster_options, *query]), column_count=4
        ):
            message = f"job {job_id} is {state}" + ("" if reason == "None" else f" ({reason})")
            yield Sighting(name, job_id, _STATES.get(state, "running"), message)

    def stop_group(self, group_id: str, handle: str) -> None:
        # With a filter such as `--name`, scancel would fetch every job on the cluster first.
        self.run_command(
            ["scancel", *self._cluster_options, handle],
            ignored_error_pattern="Invalid job id|already completing or completed",
        )

    @property
    def _cluster_options(self) -> list[str]:
        return format_options({"--clusters": self.pool.cluster})


BACKEND = SlurmBackend

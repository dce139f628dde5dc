"""Worker groups as containers of an engine with a Docker-compatible command line."""

import csv
import io
import re
import shlex
import subprocess
from abc import abstractmethod
from contextlib import suppress
from typing import ClassVar

from scaler.butler.backend import Backend, BackendError, Sighting
from scaler.butler.backends._containers import (
    LOG_TAIL_LINES,
    STOP_TIMEOUT_SECONDS,
    Mount,
    PullPolicy,
    SingleHostPool,
    describe_exit,
)
from scaler.butler.launch import Launch
from scaler.butler.pool import Text
from scaler.butler.programs import get_environment_without_token, make_program_error, run_program
from scaler.butler.scope import Scope
from scaler.transport.credentials import TICKET_VARIABLE


class EnginePool(SingleHostPool, kw_only=True):
    pull: PullPolicy = "missing"
    network: Text = "host"

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(option.partition("=")[0] in ("--rm", "--restart", "--name") for option in self.options):
            raise ValueError("`options` may not contain --rm, --restart or --name: the Butler names and removes groups")


class EngineBackend(Backend[EnginePool]):
    """The base class for Docker and Podman. The handle is the container id. Exited containers keep their logs."""

    settings = EnginePool
    program: ClassVar[str]

    costs_money = False
    detected_tags = ("os:linux",)
    listing_lag_seconds = 0
    listing_interval_seconds = 2

    def __init__(self, pool: EnginePool, scope: Scope) -> None:
        super().__init__(pool, scope)
        self.reaches_loopback = pool.network == "host"

    @abstractmethod
    def get_engine_options(self) -> list[str]:
        """Return the engine-specific options of `create`."""

    def start_group(self, launch: Launch) -> str:
        # `run` would leave a container that fails to start, without printing its id.
        handle = run_program(
            self._build_create_command(launch),
            environment={**get_environment_without_token(), TICKET_VARIABLE: launch.environment[TICKET_VARIABLE]},
            timeout_seconds=self.startup_deadline_seconds,  # `create` may pull the image
        ).stdout.strip()
        try:
            self._run_engine("start", handle)
        except BackendError:
            with suppress(BackendError):  # on failure, the next listing triggers the cleanup
                self.stop_group(launch.group_id, handle)
            raise
        return handle

    def list_groups(self) -> list[Sighting]:
        filters = [f"--filter=label={name}={value}" for name, value in self.scope.labels.items()]
        listing = self._run_engine("ps", "--all", "--no-trunc", *filters, "--format={{.Names}} {{.ID}} {{.Status}}")
        return [_make_sighting(*line.split(" ", 2)) for line in listing.stdout.splitlines()]

    def stop_group(self, group_id: str, handle: str) -> None:
        self._run_engine("stop", handle, check=False)  # on failure, `rm --force` kills it or reports the error
        removal = self._run_engine("rm", "--force", "--volumes", handle, check=False)
        if removal.returncode and "no such container" not in removal.stderr.lower():
            raise make_program_error(removal)

    def read_log(self, group_id: str, handle: str) -> str:
        log = self._run_engine("logs", f"--tail={LOG_TAIL_LINES}", handle)
        return log.stdout + log.stderr

    def render(self, launch: Launch) -> str:
        return shlex.join(self._build_create_command(launch))

    def _run_engine(self, *arguments: str, check: bool = True) -> subprocess.CompletedProcess[str]:
        return run_program([self.program, *arguments], check=check)

    def _build_create_command(self, launch: Launch) -> list[str]:
        pool = self.pool
        entry_point, *arguments = launch.command()
        options = {
            "name": launch.group_id,
            "pull": pool.pull,
            "network": pool.network,
            "cpus": pool.cpus,
            "memory": pool.memory_bytes,
            "shm-size": pool.shared_memory_bytes,
            "stop-timeout": STOP_TIMEOUT_SECONDS,
            "entrypoint": entry_point,
        }
        return [
            *(self.program, "create", "--init"),  # PID 1 must forward signals and reap orphans
            *(f"--{name}={value}" for name, value in options.items() if value),
            *(f"--label={name}={value}" for name, value in self.scope.labels.items()),
            *(f"--mount={_format_mount_option(mount)}" for mount in pool.parsed_mounts),
            *(f"--env={name}={value}" for name, value in launch.environment.items() if name != TICKET_VARIABLE),
            f"--env={TICKET_VARIABLE}",  # name only: command lines are visible to all local users
            *self.get_engine_options(),
            *pool.options,
            *("--", pool.image, *arguments),
        ]


def _format_mount_option(mount: Mount) -> str:
    """Format `mount` as the CSV value of --mount. With --volume, Docker would silently create a missing directory."""
    fields = [f"type={'volume' if mount.is_volume else 'bind'}", f"source={mount.source}", f"target={mount.target}"]
    line = io.StringIO()
    csv.writer(line, lineterminator="").writerow([*fields, "readonly"] if mount.read_only else fields)
    return line.getvalue()


def _make_sighting(name: str, handle: str, status: str) -> Sighting:
    if exited := re.match(r"Exited \((-?\d+)\)", status):
        exit_status = int(exited[1])
        return Sighting(name, handle, "failed" if exit_status else "ended", describe_exit(exit_status))
    if status.startswith(("Created", "Initialized")):
        return Sighting(name, handle, "starting", "the container is created, but not started")
    if status.startswith(("Dead", "Remov", "Stopping")):
        return Sighting(name, handle, "ended", f"the container's status is: {status}")
    return Sighting(name, handle, "running")

"""Combines a pool's settings, scope and back end to build worker commands and to start and list groups."""

import platform
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from scaler import system
from scaler.butler.backend import Backend, BackendError, Sighting
from scaler.butler.launch import Launch
from scaler.butler.pool import Pool, VirtualMachinePool
from scaler.butler.scope import Scope, write_atomically
from scaler.transport.address import Address
from scaler.transport.credentials import TICKET_VARIABLE, TOKEN_FILE_VARIABLE, Ticket


def make_worker_ids(group_id: str, worker_count: int) -> list[str]:
    """Return `worker_count` ids built from the suffix of `group_id`. Hundreds must fit in a VM's user data."""
    return [f"{group_id.rpartition('-')[2]}-{index}" for index in range(worker_count)]


@dataclass(frozen=True, eq=False)
class Provisioner:
    """Starts and lists the groups of one pool through its back end."""

    pool: Pool
    scope: Scope
    backend: Backend[Any]
    scheduler_address: Address  # the address that this pool's groups connect to
    settings_file: Path  # a copy of `pool`, for stopping its groups if it is removed from the configuration

    @property
    def max_groups(self) -> int:
        """The pool's `max_groups`, or by default the number of groups that fit the local CPU count."""
        if self.pool.max_groups is not None:
            return self.pool.max_groups
        return max(1, self.pool.min_groups, system.get_cpu_count() // self.pool.workers)

    @property
    def uses_token_file(self) -> bool:
        return self.pool.credential == "file" if self.pool.credential else self.backend.shares_files

    @property
    def detected_tags(self) -> tuple[str, ...]:
        """The tags that the workers detect automatically, including the Python version where it is known."""
        python = (f"python:{platform.python_version()}",) if self._uses_butler_python and not self.pool.command else ()
        return self.backend.detected_tags + python

    def list_groups(self) -> list[Sighting]:
        """Return the back end's listing, filtered to the group ids that belong to this pool."""
        consistent_before = time.time() - self.backend.listing_lag_seconds
        sightings = [sighting for sighting in self.backend.list_groups() if self.scope.owns_group(sighting.group_id)]
        if self.max_groups == 0 and not sightings:  # the pool is permanently empty
            with suppress(FileNotFoundError):
                if self.settings_file.stat().st_mtime < consistent_before:
                    self.settings_file.unlink()
        return sightings

    def start_group(self, group_id: str, worker_count: int, tags: Sequence[str], token: str) -> str:
        """Start `group_id` with `worker_count` workers, `tags` and a credential from `token`. Return its handle."""
        try:
            self.scope.create_directory()
            write_atomically(self.settings_file, msgspec.json.encode(self.pool).decode())
            if self.uses_token_file:
                write_atomically(self.scope.token_file, token + "\n")
        except OSError as error:
            raise BackendError(f"cannot write to {self.scope.directory}: {error.strerror}") from None
        return self.backend.start_group(self.build_launch(group_id, worker_count, tags, token))

    def delete_state_files(self) -> None:
        """Delete the token file and `settings_file`, once every group of the cluster's pools is stopped."""
        self.scope.token_file.unlink(missing_ok=True)
        self.settings_file.unlink(missing_ok=True)

    def build_launch(self, group_id: str, worker_count: int, tags: Sequence[str], token: str) -> Launch:
        """Return the `Launch` for `group_id` with `worker_count` workers and `tags`.

        Its environment contains either the token file's path or a ticket signed with `token`.
        """
        if self.uses_token_file:
            credential = {TOKEN_FILE_VARIABLE: str(self.scope.token_file)}
        else:
            ticket = Ticket.issue(token, group_id, time.time() + self.backend.startup_deadline_seconds)
            credential = {TICKET_VARIABLE: ticket.to_string()}
        return Launch(
            group_id=group_id,
            workers=worker_count,
            tags=tags,
            environment=self.pool.environment | credential,
            worker_command=self._build_worker_command(group_id, worker_count, tags),
            setup=self.pool.setup,
            shell=self.backend.shell,
            lifetime_seconds=self.pool.time_limit_seconds,
        )

    @property
    def _uses_butler_python(self) -> bool:
        return self.backend.shares_files and not self.pool.python

    def _build_worker_command(self, group_id: str, worker_count: int, tags: Sequence[str]) -> list[str]:
        """Return the `scaler worker` argument list for `group_id` with `worker_count` workers and `tags`."""
        pool = self.pool
        options = {
            "workers": worker_count,
            "tags": ",".join(tags),
            "reserved-for": ",".join(pool.reserved_for),
            "group-id": group_id,
            "worker-ids": ",".join(make_worker_ids(group_id, worker_count)),
            "reconnect-seconds": pool.reconnect_seconds,
            "drain-seconds": pool.drain_seconds,
        }
        if isinstance(pool, VirtualMachinePool) and pool.spot:
            options |= {"spot-notice": self.backend.spot_notice, "spot-notice-url": pool.metadata_url}
        python = sys.executable if self._uses_butler_python else pool.python or "python3"
        return [
            *(pool.command or [python, "-m", "scaler", "worker"]),
            str(self.scheduler_address),
            *(f"--{name}={value}" for name, value in options.items() if value),
            *pool.worker_arguments,
        ]

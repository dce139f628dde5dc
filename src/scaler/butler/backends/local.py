"""Worker groups as processes on the Butler's host."""

import shlex
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from scaler.butler.backend import Backend, BackendError, Sighting
from scaler.butler.launch import Launch
from scaler.butler.pool import Pool
from scaler.butler.programs import get_environment_without_token
from scaler.butler.scope import write_atomically
from scaler.system.machine import get_platform_tags
from scaler.transport.retry import poll_until_timeout

# A released group is idle and exits immediately. This timeout applies to a busy or unresponsive one.
_EXIT_TIMEOUT_SECONDS = 5


class LocalBackend(Backend[Pool]):
    """Runs each group as a subprocess. Groups outlive the Butler, so each handle (PID, start time) is saved to disk."""

    costs_money = False
    reaches_loopback = True
    shares_files = True
    detected_tags = get_platform_tags()
    listing_lag_seconds = 0
    startup_deadline_seconds = 60
    listing_interval_seconds = 0.5

    def start_group(self, launch: Launch) -> str:
        command = launch.command()
        try:
            with self.scope.log_file(launch.group_id).open("wb") as log:
                child = _children[launch.group_id] = subprocess.Popen(
                    command,
                    env={**get_environment_without_token(), **launch.environment},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,  # keeps the terminal's SIGINT from reaching the group
                )
        except OSError as error:
            raise BackendError(f"cannot run {command[0]}: {error}") from None
        handle = f"{child.pid} {psutil.Process(child.pid).create_time()}"
        write_atomically(self._get_handle_path(launch.group_id), handle)
        return handle

    def list_groups(self) -> Iterator[Sighting]:
        for path in self.scope.list_group_files(".process"):
            with suppress(FileNotFoundError):  # stopped concurrently
                yield _make_sighting(path.stem, path.read_text())

    def stop_group(self, group_id: str, handle: str) -> None:
        if agent := _find_process(handle):
            _terminate_process_tree(agent)
        if child := _children.pop(group_id, None):
            child.poll()
        self._get_handle_path(group_id).unlink(missing_ok=True)

    def render(self, launch: Launch) -> str:
        variables = [f"{name}={value}" for name, value in launch.environment.items()]
        return shlex.join(["env", *variables, *launch.command()])

    def _get_handle_path(self, group_id: str) -> Path:
        return self.scope.directory / f"{group_id}.process"


# Only the parent process can read an exit status, so a restarted Butler cannot report one.
_children: dict[str, subprocess.Popen[bytes]] = {}


def _make_sighting(group_id: str, handle: str) -> Sighting:
    if _find_process(handle):
        return Sighting(group_id, handle, "running")
    child = _children.get(group_id)
    if status := child and child.poll():
        cause = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        return Sighting(group_id, handle, "failed", f"the process {cause}")
    return Sighting(group_id, handle, "ended", "the process exited")


def _find_process(handle: str) -> psutil.Process | None:
    """Return the live process that `handle` identifies, or None."""
    pid, create_time = handle.split()
    with suppress(psutil.NoSuchProcess):
        process = psutil.Process(int(pid))
        # PIDs are reused, so the start time must match too. It derives from a boot time in whole seconds.
        if abs(process.create_time() - float(create_time)) < 2 and _is_alive(process):
            return process
    return None


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _terminate_process_tree(agent: psutil.Process) -> None:
    """Send SIGTERM to `agent`, wait for it to stop its workers, then kill the remaining processes."""
    tree = [agent]
    with suppress(psutil.NoSuchProcess):
        tree += agent.children(recursive=True)
        agent.terminate()
    _wait_for_exit(tree)
    for process in tree:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    if not _wait_for_exit(tree):
        raise BackendError(f"process {agent.pid} or one of its children is still alive after SIGKILL")


def _wait_for_exit(processes: Sequence[psutil.Process]) -> bool:
    """Return whether all `processes` exit within the timeout."""
    # psutil.wait_procs would wait for zombies, which are never reaped in a container with no init process.
    return any(
        not any(map(_is_alive, processes)) for _ in poll_until_timeout(_EXIT_TIMEOUT_SECONDS, interval_seconds=0.02)
    )


BACKEND = LocalBackend

"""Runs a Python process in its own network, PID and mount namespaces.

Some peers connect to external hosts: Ray queries the cloud metadata addresses even with usage statistics disabled. So
the process gets a network with only loopback, a temporary home directory and none of the caller's credentials. The PID
and mount namespaces make the kernel remove its descendants and its shared memory when it exits.
"""

import contextlib
import functools
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from benchmarks.engines import PROJECT_DIRECTORY

UNSHARE_OPTIONS = ("--net", "--pid", "--mount-proc", "--kill-child")
NAMESPACE_SETUP_SCRIPT = 'ip link set lo up && mount -t tmpfs tmpfs /dev/shm && exec "$@"'

# The shell remains the command's parent. As PID 1 it adopts orphans, so `list_cluster_processes` finds daemons too.
PARENT_SHELL_COMMAND = ("sh", "-c", '"$@"; exit $?', "sh")

# `ip` is often in a directory that is only on root's `PATH`.
SEARCH_PATH = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
INHERITED_VARIABLES = ("LANG", "LD_LIBRARY_PATH")


@functools.cache
def detect_isolation_prefix() -> tuple[str, ...]:
    """Return the command prefix that creates the namespaces, or an empty tuple if this system does not permit them."""
    for user_options in ((), ("--map-root-user",)):
        prefix = ("unshare", *user_options, *UNSHARE_OPTIONS, "sh", "-c", NAMESPACE_SETUP_SCRIPT, "sh")
        with contextlib.suppress(FileNotFoundError, subprocess.CalledProcessError):
            subprocess.run([*prefix, "true"], env={"PATH": SEARCH_PATH}, capture_output=True, check=True)
            return prefix
    return ()


def run_isolated(
    interpreter: Path,
    arguments: Sequence[str],
    log_file: IO[bytes],
    timeout_seconds: float,
    library_directories: Sequence[Path] = (),
) -> int:
    """Run `interpreter` with `arguments`, in new namespaces if available, and return its exit status.

    Output is written to `log_file`, and `library_directories` are added to `PYTHONPATH`. After `timeout_seconds` the
    process group is killed and `subprocess.TimeoutExpired` is raised.
    """
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home_directory,
        subprocess.Popen(
            [*detect_isolation_prefix(), *PARENT_SHELL_COMMAND, interpreter, *arguments],
            cwd=home_directory,
            env=_prepare_environment(Path(home_directory), interpreter, library_directories),
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=log_file,
            start_new_session=True,
        ) as process,
    ):
        try:
            return process.wait(timeout_seconds)
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def _prepare_environment(
    home_directory: Path, interpreter: Path, library_directories: Sequence[Path]
) -> dict[str, str]:
    """Populate `home_directory`, and return the complete set of environment variables for `interpreter`, with
    `library_directories`.
    """
    # Ray skips its cloud metadata queries if this file exists.
    (home_directory / "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
    return {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ} | {
        "HOME": str(home_directory),
        "TMPDIR": str(home_directory),
        # Parsl looks up its worker script on `PATH`, and it is installed in the interpreter's directory.
        "PATH": os.pathsep.join([str(interpreter.parent), SEARCH_PATH]),
        "PYTHONPATH": os.pathsep.join(map(str, [PROJECT_DIRECTORY, *library_directories])),
        "RAY_USAGE_STATS_ENABLED": "0",
        "AWS_EC2_METADATA_DISABLED": "true",
    }

"""Worker groups as LXC application containers, each on its own overlay of one root file system."""

import re
import shutil
from contextlib import suppress
from pathlib import Path

from scaler.butler.backend import Backend, BackendError, Sighting
from scaler.butler.backends._containers import STOP_TIMEOUT_SECONDS, Mount, SingleHostPool, describe_exit
from scaler.butler.launch import Launch
from scaler.butler.pool import Text
from scaler.butler.programs import make_program_error, run_program
from scaler.butler.scope import Scope

# LXC discards a detached container's output and exit status, so the wrapper writes them to bind-mounted files.
# LXC's init would wait for background processes from `setup`; SIGTERM makes it terminate them.
_WRAPPER = '"$0" /run/scaler/script >>/run/scaler/log 2>&1; echo $? >/run/scaler/status; kill $PPID'
_NOT_RUNNING_STATUS = 2  # of lxc-stop
_CPU_PERIOD_MICROSECONDS = 100_000  # the kernel's default

_BASE_CONFIGURATION_LINES = [
    "lxc.mount.auto = proc:mixed sys:ro cgroup:ro:force",  # the worker reads its limits from its cgroup
    "lxc.cap.keep = chown dac_override fowner fsetid kill setgid setuid",  # enough to install packages
    "lxc.no_new_privs = 1",
    "lxc.signal.halt = SIGTERM",
    "lxc.environment = PATH=/opt/scaler/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
    "lxc.environment = HOME=/root",
]
# LXC's default seccomp denylist. Only its templates apply it, and this back end uses no template.
_SECCOMP_PROFILE = Path("/usr/share/lxc/config/common.seccomp")
_HOST_NETWORK_LINES = [
    "lxc.net.0.type = none",
    "lxc.mount.entry = /etc/hosts etc/hosts none bind,ro,optional,create=file 0 0",
    "lxc.mount.entry = /etc/resolv.conf etc/resolv.conf none bind,ro,optional,create=file 0 0",
]


class LxcPool(SingleHostPool, kw_only=True):
    """LXC settings. `image` is a root file system directory, and `options` are container configuration lines."""

    folder: Text | None = None  # the directory for the containers and their overlays

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, path in ("image", self.image), ("folder", self.folder):
            if path and not re.fullmatch(r"/[^:,\r\n]*", path):
                raise ValueError(f"`{key}` must be an absolute directory path with no colon or comma, not {path!r}")
        for option in self.options:
            if not re.fullmatch(r"lxc\.[\w.]+ *=.*", option):
                raise ValueError(f'`options` contains {option!r}, which is not one line of the form "lxc.KEY = VALUE"')
        for mount in self.parsed_mounts:
            if mount.is_volume:
                raise ValueError(f"`mounts` names the volume {mount.source!r}, but LXC mounts only absolute paths")


class LxcBackend(Backend[LxcPool]):
    """Manages LXC containers. LXC has no labels, so a group is a directory. The handle is its name, the group id."""

    settings = LxcPool

    costs_money = False
    detected_tags = ("os:linux",)
    listing_lag_seconds = 0
    startup_deadline_seconds = 120
    listing_interval_seconds = 2

    def __init__(self, pool: LxcPool, scope: Scope) -> None:
        super().__init__(pool, scope)
        self.reaches_loopback = not any(option.startswith("lxc.net") for option in pool.options)
        self._containers_directory = Path(pool.folder or scope.directory / "lxc")
        self._path_option = f"--lxcpath={self._containers_directory}"

    def start_group(self, launch: Launch) -> str:
        group_id, directory = launch.group_id, self._containers_directory / launch.group_id
        try:
            self._write_container_files(launch)
            result = run_program(
                [
                    *("lxc-execute", self._path_option, f"--name={group_id}", "--daemon"),
                    f"--logfile={self.scope.log_file(group_id)}",
                    *("--", "/bin/sh", "-c", _WRAPPER, launch.shell),
                ],
                check=False,
            )
            if result.returncode:  # a detached start reports the root cause only in the first lines of its log
                causes = self.scope.log_file(group_id).read_text(errors="replace").splitlines()[:3]
                raise BackendError("\n".join([str(make_program_error(result)), *causes]))
            (directory / "started").touch()
        except (BackendError, OSError) as error:
            with suppress(BackendError):  # on failure, the next listing triggers the cleanup
                self.stop_group(group_id, group_id)
            raise BackendError(str(error)) from None
        return group_id

    def list_groups(self) -> list[Sighting]:
        # Read the markers before `lxc-ls`: a container that was started and is then inactive has exited.
        directories = self._containers_directory.iterdir() if self._containers_directory.exists() else ()
        started = {
            directory: (directory / "started").exists()
            for directory in directories
            if self.scope.owns_group(directory.name)
        }
        active = run_program(["lxc-ls", self._path_option, "--active", "--line"]).stdout.split()
        return [
            _make_sighting(directory, was_started, directory.name in active)
            for directory, was_started in started.items()
        ]

    def stop_group(self, group_id: str, handle: str) -> None:
        directory = self._containers_directory / group_id
        if (directory / "config").exists():
            stop = ["lxc-stop", self._path_option, f"--name={group_id}", f"--timeout={STOP_TIMEOUT_SECONDS}"]
            if (result := run_program(stop, check=False)).returncode not in (0, _NOT_RUNNING_STATUS):
                raise make_program_error(result)
        with suppress(FileNotFoundError):
            shutil.rmtree(directory)

    def render(self, launch: Launch) -> str:
        return f"{self._build_configuration(launch.group_id)}\n{launch.script()}"

    def _write_container_files(self, launch: Launch) -> None:
        if not Path(self.pool.image).is_dir():
            raise BackendError(f"`image` is {self.pool.image}, which is not a directory")
        directory = self._containers_directory / launch.group_id
        directory.mkdir(mode=0o700, parents=True)  # the script contains the ticket
        (directory / "changes").mkdir(mode=0o755)
        (directory / "status").touch()
        (directory / "script").write_text(launch.script(), encoding="utf-8")
        (directory / "config").write_text(self._build_configuration(launch.group_id), encoding="utf-8")
        self.scope.log_file(launch.group_id).touch()

    def _build_configuration(self, group_id: str) -> str:
        """Return the LXC configuration file for `group_id`."""
        pool, directory = self.pool, self._containers_directory / group_id
        control_files = [
            Mount(str(directory / "script"), "/run/scaler/script", read_only=True),
            Mount(str(directory / "status"), "/run/scaler/status", read_only=False),
            Mount(str(self.scope.log_file(group_id)), "/run/scaler/log", read_only=False),
        ]
        lines = [
            f"lxc.uts.name = {group_id}",
            f"lxc.rootfs.path = overlay:{pool.image}:{directory / 'changes'}",
            *_BASE_CONFIGURATION_LINES,
            *([f"lxc.seccomp.profile = {_SECCOMP_PROFILE}"] if _SECCOMP_PROFILE.exists() else ()),
            *(_HOST_NETWORK_LINES if self.reaches_loopback else ()),
            f"lxc.mount.entry = shm dev/shm tmpfs nosuid,nodev,size={pool.shared_memory_bytes},create=dir 0 0",
            *(_format_mount_entry(mount, "file") for mount in control_files),
            *(
                _format_mount_entry(mount, "file" if Path(mount.source).is_file() else "dir")
                for mount in pool.parsed_mounts
            ),
        ]
        # LXC ignores the keys of the cgroup version that the machine does not use.
        if memory_bytes := pool.memory_bytes:
            lines += [f"lxc.cgroup.memory.limit_in_bytes = {memory_bytes}", f"lxc.cgroup2.memory.max = {memory_bytes}"]
        if pool.cpus:
            quota = round(pool.cpus * _CPU_PERIOD_MICROSECONDS)
            lines += [f"lxc.cgroup.cpu.cfs_quota_us = {quota}", f"lxc.cgroup2.cpu.max = {quota}"]
        return "\n".join([*lines, *pool.options, ""])


def _format_mount_entry(mount: Mount, create_type: str) -> str:
    """Format `mount` as an fstab entry, with octal escapes for whitespace and backslashes.

    LXC creates the target inside the container as `create_type`: "file" or "dir".
    """
    source, target = (
        re.sub(r"[ \t\\]", lambda match: f"\\{ord(match[0]):03o}", path)
        for path in (mount.source, mount.target.lstrip("/"))
    )
    return (
        f"lxc.mount.entry = {source} {target} none rbind,{'ro' if mount.read_only else 'rw'},create={create_type} 0 0"
    )


def _make_sighting(directory: Path, was_started: bool, is_active: bool) -> Sighting:
    """Return the listing entry for the container in `directory`, given whether it `was_started` and `is_active`."""
    group_id = directory.name
    if is_active:
        return Sighting(group_id, group_id, "running")
    with suppress(FileNotFoundError, ValueError):  # deleted concurrently, or the wrapper did not finish
        status = int((directory / "status").read_text())
        return Sighting(group_id, group_id, "failed" if status else "ended", describe_exit(status))
    if was_started:
        return Sighting(group_id, group_id, "ended", "the container stopped")
    return Sighting(group_id, group_id, "starting")


BACKEND = LxcBackend

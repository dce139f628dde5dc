"""Real Podman with its own storage, and an image whose `python3` is this project's environment.

No registry is needed: the image is an empty root file system, and each container mounts the host's programs read-only.
Containers use the host network, so they can connect to its loopback address. They see no other host files.
"""

import os
import shutil
import subprocess
import sys
import tarfile
import tempfile
import uuid
from pathlib import Path

from tests.servers.programs import find_program

IMAGE = "localhost/scaler-test:latest"
SEARCH_PATH = f"{Path(sys.executable).parent}:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin"

_HOST_DIRECTORIES = ["/usr", "/etc/alternatives", sys.base_prefix, sys.prefix, str(Path(__file__).parents[2] / "src")]
PROJECT_MOUNTS = [f"{directory}:{directory}:ro" for directory in dict.fromkeys(_HOST_DIRECTORIES)]

# Podman's default ulimits may exceed a build host's, and crun does not support hybrid cgroups.
_ENGINE_SETTINGS = """\
[containers]
default_ulimits = ["nofile=4096:4096", "nproc=4096:4096"]
log_driver = "k8s-file"
netns = "host"
[network]
network_config_dir = "{directory}/networks"
[engine]
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
runtime = "runc"
tmp_dir = "{directory}/tmp"
"""
_STORAGE_SETTINGS = """\
[storage]
driver = "overlay"
graphroot = "{directory}/root"
runroot = "{directory}/run"
"""


def make_root_filesystem(root):
    """Create, at `root`, the directories and files that a container needs besides `PROJECT_MOUNTS`."""
    for name in ("dev", "etc", "home", "opt", "proc", "root", "run", "sys", "tmp", "usr", "var/lib", "var/log"):
        (root / name).mkdir(parents=True)
    (root / "tmp").chmod(0o1777)
    (root / "sbin").mkdir()  # not a symlink, or the mounted /usr would hide the init that Docker mounts here
    for name in ("bin", "lib", "lib64"):
        (root / name).symlink_to(f"usr/{name}")
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")
    (root / "etc/group").write_text("root:x:0:\n")
    return root


class Engine:
    """The base class of `Podman` and `Docker`. `environment` points the engine's CLI at this instance."""

    program: str

    def __enter__(self):
        find_program(self.program)
        # pytest's temporary paths exceed the length limit of a Unix socket path.
        self.directory = Path(tempfile.mkdtemp(prefix=f"{self.program}-"))
        try:
            self.environment = self.set_up()
            archive = self.directory / "skeleton.tar"
            with tarfile.open(archive, "w") as tar_file:
                tar_file.add(make_root_filesystem(self.directory / "skeleton"), ".")
            self.call("import", f"--change=ENV PATH={SEARCH_PATH}", archive, IMAGE)
        except BaseException:
            self.tear_down()
            raise
        return self

    def __exit__(self, *_):
        try:
            self.remove(*self.list_containers())
        finally:
            self.tear_down()

    def set_up(self):
        """Configure the engine, and return `environment`."""
        raise NotImplementedError

    def tear_down(self):
        subprocess.run(["umount", "--quiet", *self.list_mount_points()], capture_output=True)
        shutil.rmtree(self.directory, ignore_errors=True)

    def list_mount_points(self):
        mount_points = [line.split()[1] for line in Path("/proc/self/mounts").read_text().splitlines()]
        return [point for point in reversed(mount_points) if Path(point).is_relative_to(self.directory)]

    def call(self, *arguments, stdin="", check=True):
        result = subprocess.run(
            [self.program, *map(str, arguments)],
            input=stdin,
            env=os.environ | self.environment,
            capture_output=True,
            text=True,
            timeout=100,
        )
        assert result.returncode == 0 or not check, f"{result.args}: {result.stderr}"
        return result

    def start(self, command, *, name=None, **settings):
        """Start `command` in the container `name`, and return the name. `settings` go to `_build_run_arguments`."""
        name = name or f"test-{uuid.uuid4().hex}"
        self.call("run", "--detach", f"--name={name}", *_build_run_arguments(command, **settings))
        return name

    def get_exit_status(self, name):
        """Return the exit status of the container `name`, or None while it runs."""
        state, status = self.call("inspect", "--format={{.State.Status}} {{.State.ExitCode}}", name).stdout.split()
        return int(status) if state in ("exited", "stopped") else None

    def read_logs(self, name):
        result = self.call("logs", name)
        return result.stdout + result.stderr

    def list_containers(self):
        """Return the names of all containers, including exited ones."""
        return self.call("ps", "--all", "--format={{.Names}}").stdout.split()

    def remove(self, *names):
        """Kill and remove the containers in `names`, ignoring missing ones."""
        if names:
            self.call("kill", *names, check=False)
            self.call("rm", "--force", *names, check=False)


class Podman(Engine):
    program = "podman"

    def set_up(self):
        files = {"CONTAINERS_CONF": _ENGINE_SETTINGS, "CONTAINERS_STORAGE_CONF": _STORAGE_SETTINGS}
        for variable, settings in files.items():
            (self.directory / variable.lower()).write_text(settings.format(directory=self.directory))
        return {variable: str(self.directory / variable.lower()) for variable in files}


def _build_run_arguments(command, *, mounts=(), environment=None, options=()):
    return [
        *("--init", "--pull=never", "--network=host"),
        *(f"--volume={mount}" for mount in [*PROJECT_MOUNTS, *mounts]),
        *(f"--env={name}={value}" for name, value in (environment or {}).items()),
        *options,
        IMAGE,
        *command,
    ]

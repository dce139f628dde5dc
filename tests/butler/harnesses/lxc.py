import os
import subprocess
from contextlib import contextmanager

from tests.butler.harnesses._containers import ContainerHarness
from tests.servers.podman import SEARCH_PATH, make_root_filesystem
from tests.servers.programs import find_program


class LxcHarness(ContainerHarness):
    """A harness whose `server` is a root file system directory."""

    backend = "lxc"

    @classmethod
    @contextmanager
    def run_provider(cls, directory):
        find_program("lxc-execute")
        yield make_root_filesystem(directory / "root")

    @property
    def containers_directory(self):
        return self.directory / "containers"

    def get_pool_settings(self):
        lxc_settings = {
            "image": str(self.server),
            "folder": str(self.containers_directory),
            "environment": {"PATH": SEARCH_PATH},
        }
        return super().get_pool_settings() | lxc_settings | {"pull": None}

    def list_resources(self):
        return [*self._list_active_containers(), *self.containers_directory.glob("*")]

    def get_exposed_text(self):
        files = [*self.containers_directory.glob("*/config"), *self.containers_directory.glob("*/script")]
        return self._run_lxc("lxc-ls", "--fancy") + "".join(file.read_text() for file in files)

    def reject_starts(self):
        return {"mounts": [f"{self.directory}/absent:/data"]}, f'Failed to mount "{self.directory}/absent"'

    @contextmanager
    def simulate_outage(self):
        failing_program = self.directory / "lxc-ls"
        failing_program.symlink_to("/bin/false")
        with self.monkeypatch.context() as patch:
            patch.setenv("PATH", str(failing_program.parent), prepend=os.pathsep)
            yield

    def close(self):
        for name in self._list_active_containers():
            self._run_lxc("lxc-stop", "--kill", f"--name={name}")

    def _list_active_containers(self):
        return self._run_lxc("lxc-ls", "--active", "--line").split()

    def _run_lxc(self, program, *arguments):
        return subprocess.check_output([program, f"--lxcpath={self.containers_directory}", *arguments], text=True)


HARNESS = LxcHarness

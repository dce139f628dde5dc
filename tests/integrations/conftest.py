import os
import subprocess
import sys
from textwrap import dedent

import pytest

from tests.support import run_scaler, run_scheduler_command


@pytest.fixture(scope="module")
def isolated_cluster_address(tmp_path_factory):
    """The address of a cluster whose one worker has none of a script's directories on its path."""
    with (
        run_scheduler_command() as address,
        run_scaler("worker", address, "--workers", 1, cwd=tmp_path_factory.mktemp("worker")),
    ):
        yield address


class Project:
    """A user's project in `directory`, whose scripts connect to `address`."""

    def __init__(self, directory, address):
        self.directory = directory
        self._environment = {**os.environ, "SCALER_ADDRESS": address, "PYTHONDONTWRITEBYTECODE": "1"}

    def write(self, files):
        for name, text in files.items():
            (self.directory / name).parent.mkdir(parents=True, exist_ok=True)
            (self.directory / name).write_text(dedent(text))
        return self

    def start(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            [sys.executable, *arguments], cwd=self.directory, env=self._environment, text=True, **pipes
        )

    def run_python(self, *arguments):
        with self.start(*arguments) as process:
            try:
                output, self.errors = process.communicate(timeout=100)
            finally:
                process.kill()
        assert process.returncode == 0, self.errors
        return output.splitlines()

    def run(self, script):
        return self.write({"script.py": "from scaler import *\n" + dedent(script)}).run_python("script.py")


@pytest.fixture
def make_project(tmp_path_factory, isolated_cluster_address):
    return lambda: Project(tmp_path_factory.mktemp("project"), isolated_cluster_address)


@pytest.fixture
def project(make_project):
    return make_project()

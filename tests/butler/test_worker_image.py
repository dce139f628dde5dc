"""The Containerfile, built with no registry and no package index."""

import sysconfig
from pathlib import Path

import pytest

from tests.servers.podman import IMAGE, PROJECT_MOUNTS, Podman

ROOT = Path(__file__).parents[2]
# pip takes Scaler's dependencies and build back end from this environment. The value 0 disables build isolation.
BASE = f"""\
FROM {IMAGE}
ENV PYTHONPATH={sysconfig.get_path("purelib")} PIP_NO_INDEX=1 PIP_NO_BUILD_ISOLATION=0
"""


@pytest.mark.servers
def test_image_runs_installed_worker_as_unprivileged_user(tmp_path):
    (tmp_path / "Containerfile").write_text(BASE)
    options = ["--network=host", *(f"--volume={mount}" for mount in PROJECT_MOUNTS)]
    with Podman() as podman:
        podman.call("build", "--pull=never", "--tag=localhost/base", tmp_path)
        arguments = ["--build-arg=BASE=localhost/base", "--build-arg=EXTRAS=redis", "--build-arg=PACKAGES=numpy pytest"]
        podman.call("build", "--pull=never", "--tag=localhost/worker", *arguments, *options, ROOT)

        assert "--group-id" in podman.call("run", *options, "localhost/worker", "--help").stdout
        code = "import getpass, scaler; print(getpass.getuser(), scaler.__file__)"
        user, file = podman.call("run", *options, "--entrypoint=python3", "localhost/worker", "-c", code).stdout.split()
    assert user == "scaler"
    assert file.startswith("/opt/scaler/lib/")

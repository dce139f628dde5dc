from contextlib import ExitStack, contextmanager

import pytest

from tests.butler.harnesses._containers import EngineHarness
from tests.servers.docker import DaemonError, Docker


class DockerHarness(EngineHarness):
    backend = "docker"
    endpoint_variable = "DOCKER_HOST"

    @classmethod
    @contextmanager
    def run_provider(cls, directory):
        with ExitStack() as stack:
            try:
                docker = stack.enter_context(Docker())
            except DaemonError as error:
                pytest.skip(f"Docker's daemon cannot start here, so only Podman tests the code they share. {error}")
            yield docker


HARNESS = DockerHarness

"""The base classes of the container back ends' harnesses."""

from contextlib import contextmanager

import pytest

from tests.butler.harness import Harness
from tests.servers.podman import IMAGE, PROJECT_MOUNTS


class ContainerHarness(Harness):
    marks = (pytest.mark.servers,)
    timeout_seconds = 60
    backend: str

    def get_pool_settings(self):
        return {"backend": self.backend, "image": IMAGE, "pull": "never", "mounts": PROJECT_MOUNTS}


class EngineHarness(ContainerHarness):
    """A harness whose `server` is an `Engine`."""

    endpoint_variable: str  # the variable that points the CLI at the engine

    def __init__(self, provider, directory, monkeypatch):
        super().__init__(provider, directory, monkeypatch)
        for name, value in provider.environment.items():
            monkeypatch.setenv(name, value)

    def list_resources(self):
        return self.server.list_containers()

    def get_exposed_text(self):
        return self.server.call("inspect", *self.server.list_containers()).stdout

    def reject_starts(self):
        return {"mounts": [f"{self.directory}/absent:/data"]}, f"{self.directory}/absent"

    @contextmanager
    def simulate_outage(self):
        with self.monkeypatch.context() as patch:
            patch.setenv(self.endpoint_variable, self.server.environment[self.endpoint_variable] + "-absent")
            yield

    def close(self):
        self.server.remove(*self.server.list_containers())

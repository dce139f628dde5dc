from abc import abstractmethod
from contextlib import contextmanager

import pytest

from tests.butler.clouds.guest_runner import GuestRunner
from tests.butler.harness import Harness
from tests.servers.podman import Podman


class CloudHarness(Harness):
    marks = (pytest.mark.servers,)
    timeout_seconds = 60

    @classmethod
    @contextmanager
    def run_provider(cls, directory):
        with Podman() as podman, cls.run_shared_server() as server:
            yield podman, server

    @classmethod
    @contextmanager
    def run_shared_server(cls):
        yield None

    def __init__(self, provider, directory, monkeypatch):
        podman, server = provider
        super().__init__(server, directory, monkeypatch)
        self.cloud = self.make_cloud()
        self.cloud.set_dummy_credentials(monkeypatch)
        self.guest_runner = GuestRunner(self.cloud, podman, directory)

    @abstractmethod
    def make_cloud(self):
        """Return an empty fake cloud."""

    def get_pool_settings(self):
        return self.cloud.get_pool_settings()

    def list_resources(self):
        with self.cloud.lock:
            return [*self.cloud.list_resources(), *self.guest_runner.containers]

    def get_exposed_text(self):
        with self.cloud.lock:
            return repr(self.cloud.machines)

    def reject_starts(self):
        return self.cloud.rejection

    @contextmanager
    def simulate_outage(self):
        self.cloud.is_down = True
        try:
            yield
        finally:
            self.cloud.is_down = False

    def keep_starts_pending(self):
        self.cloud.keeps_starts_pending = True
        return {}, self.cloud.pending_message

    def advance(self):
        self.guest_runner.advance()

    def close(self):
        self.guest_runner.close()
        self.cloud.close()

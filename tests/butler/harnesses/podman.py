from contextlib import contextmanager

from tests.butler.harnesses._containers import EngineHarness
from tests.servers.podman import Podman


class PodmanHarness(EngineHarness):
    backend = "podman"
    endpoint_variable = "CONTAINERS_CONF"

    @classmethod
    @contextmanager
    def run_provider(cls, directory):
        with Podman() as podman:
            yield podman


HARNESS = PodmanHarness

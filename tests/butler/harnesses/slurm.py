from contextlib import contextmanager

import pytest

from tests.butler.harness import Harness
from tests.servers.slurm import Slurm


class SlurmHarness(Harness):
    marks = (pytest.mark.servers,)
    timeout_seconds = 60

    @classmethod
    @contextmanager
    def run_provider(cls, directory):
        with Slurm() as slurm:
            yield slurm

    def __init__(self, provider, directory, monkeypatch):
        super().__init__(provider, directory, monkeypatch)
        monkeypatch.setenv("SLURM_CONF", str(provider.configuration_file))

    def get_pool_settings(self):
        return {"backend": "slurm"}

    def list_resources(self):
        return self.server.list_unfinished_jobs()

    def get_exposed_text(self):
        # The controller stores each job's script and environment.
        stored = [path.read_bytes() for path in self.server.directory.glob("state/hash.*/job.*/*")]
        return self.server.run_command("scontrol", "show", "jobs") + repr(stored)

    def reject_starts(self):
        return {"partition": "absent"}, "invalid partition specified: absent"

    def keep_starts_pending(self):
        return {"partition": "closed"}, "PartitionDown"

    def simulate_outage(self):
        return self.server.simulate_outage()

    def close(self):
        self.server.cancel_all()


HARNESS = SlurmHarness

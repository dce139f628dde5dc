import os

from tests.butler.harness import Harness
from tests.servers.batch.jobs import BUSY_QUEUE


class FakeBatchHarness(Harness):
    system_type = None  # a `BatchSystem`
    rejection_message = ""  # its error for an unknown queue
    pending_message = ""  # its reason for a pending job

    def __init__(self, provider, directory, monkeypatch):
        super().__init__(provider, directory, monkeypatch)
        self.system = self.system_type(directory)
        monkeypatch.setenv("PATH", str(self.system.programs_directory), prepend=os.pathsep)

    def list_resources(self):
        return [job.id for job in list(self.system.jobs.values()) if not job.is_finished]

    def get_exposed_text(self):
        return repr(self.system.jobs)

    def reject_starts(self):
        return {"queue": "absent"}, self.rejection_message

    def keep_starts_pending(self):
        return {"queue": BUSY_QUEUE}, self.pending_message

    def simulate_outage(self):
        return self.system.simulate_outage()

    def close(self):
        self.system.close()

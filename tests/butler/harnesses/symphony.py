import sys
from contextlib import contextmanager

from tests.butler.harness import Harness
from tests.servers.batch.symphony import BUSY_GROUP, PASSWORD, USER, Symphony


class SymphonyHarness(Harness):
    def __init__(self, provider, directory, monkeypatch):
        super().__init__(provider, directory, monkeypatch)
        self.system = Symphony()
        (directory / "password").write_text(PASSWORD + "\n")
        for name, value in self.system.environment.items():
            monkeypatch.setenv(name, value)

    def get_pool_settings(self):
        password_file = str(self.directory / "password")
        return {"backend": "symphony", "user": USER, "password_file": password_file, "api_python": sys._base_executable}

    def list_resources(self):
        return [
            session_id
            for session_id, session in list(self.system.sessions.items())
            if session.state == "open" or (session.service and session.service.poll() is None)
        ]

    def get_exposed_text(self):
        return repr(self.system.sessions)

    def reject_starts(self):
        return {"session_type": "Absent"}, "Absent is not defined in the application profile"

    def keep_starts_pending(self):
        return {"session_attributes": {"resource_group_filter": BUSY_GROUP}}, "waits for a slot"

    @contextmanager
    def simulate_outage(self):
        with self.monkeypatch.context() as patch:
            patch.setattr(self.system, "is_down", True)
            yield

    def close(self):
        self.system.close()


HARNESS = SymphonyHarness

import os
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.butler.harness import Harness


class LocalHarness(Harness):
    def get_pool_settings(self):
        return {"backend": "local", "environment": {"STARTED_BY_TEST": str(self.directory)}}

    def list_resources(self):
        return [process.pid for process in self._find_processes()]

    def get_exposed_text(self):
        return repr([(process.cmdline(), process.environ()) for process in self._find_processes()])

    def reject_starts(self):
        return {"command": [str(self.directory / "absent")]}, "No such file or directory"

    @contextmanager
    def simulate_outage(self):
        def raise_io_error(path):
            raise OSError(5, os.strerror(5), str(path))

        with self.monkeypatch.context() as patch:
            patch.setattr(Path, "iterdir", raise_io_error)
            yield

    def _find_processes(self):
        processes = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.Error):
                if process.environ().get("STARTED_BY_TEST") == str(self.directory):
                    processes.append(process)
        return processes


HARNESS = LocalHarness

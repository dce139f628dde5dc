"""The Symphony service that runs a Scaler worker group as a task. This one file is deployed, and needs Python 3.6.

The task input is JSON with `command` and `environment`, and the output has the exit `status` and the `log` tail. An
empty input returns immediately, which shows the Butler that the session has a slot.
"""

import ctypes
import json
import os
import signal
import subprocess
import tempfile
from contextlib import suppress
from typing import Any

import soamapi  # type: ignore[import-not-found]

LOG_TAIL_BYTES = 2000
PR_SET_PDEATHSIG = 1


class GroupService(soamapi.ServiceContainer):  # type: ignore[misc]
    process_group_id = 0  # the running command's process group id, or 0

    def on_invoke(self, task_context: Any) -> None:
        message = soamapi.DefaultTextMessage()
        task_context.populate_task_input(message)
        request = json.loads(message.get_text())
        output = soamapi.DefaultTextMessage()
        output.set_text(json.dumps(self.run_group(**request) if request else {}))
        task_context.set_task_output(output)

    def on_service_interrupt(self, service_context: Any) -> None:
        """Send SIGTERM to the group. Symphony calls this from another thread on session close or slot preemption."""
        if self.process_group_id:
            with suppress(ProcessLookupError):
                os.killpg(self.process_group_id, signal.SIGTERM)

    def run_group(self, command: "list[str]", environment: "dict[str, str]") -> "dict[str, object]":
        """Run `command` with the additional variables in `environment`, and return its exit status and log tail."""
        # The service's PYTHONPATH and SCALER_TOKEN belong to another interpreter and another cluster.
        inherited = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "SCALER_TOKEN")}
        prctl = ctypes.CDLL(None).prctl
        with tempfile.TemporaryFile() as log:
            try:
                process = subprocess.Popen(
                    command,
                    env={**inherited, **environment},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    start_new_session=True,
                    # Symphony kills a service that exceeds its cleanup period, and the group must not outlive its slot.
                    preexec_fn=lambda: prctl(PR_SET_PDEATHSIG, signal.SIGKILL),
                )
            except OSError as error:
                return {"status": 127, "log": f"cannot run {command[0]}: {error.strerror}"}
            self.process_group_id = process.pid
            status = process.wait()
            self.process_group_id = 0
            log.seek(max(0, log.seek(0, os.SEEK_END) - LOG_TAIL_BYTES))
            return {"status": status, "log": log.read().decode(errors="replace")}


if __name__ == "__main__":
    GroupService().run()

"""Starts, lists and stops Symphony sessions for the Butler. It reads one JSON request from standard input.

A group is one session, which is detached between calls. `soamapi` can neither list sessions nor redeliver an output, so
each session has a record file with its id and last known state. A session accepts one client at a time, so a process
holds the lock on the record file while it has the session open.
"""

import fcntl
import json
import os
import sys
from contextlib import closing, suppress
from typing import IO, Any

try:
    import soamapi  # type: ignore[import-not-found]
except ImportError as error:
    sys.exit(f"{error}: put Symphony's Python API on PYTHONPATH, or set `api_python` to a Python that has it")

# The first task is a probe that completes once the session has a slot. The second runs the group.
TASKS_IN_SESSION = 2
# By default outputs are pushed asynchronously after the session opens, and a short-lived client would miss them.
SESSION_FLAGS = soamapi.SessionFlags.RECEIVE_SYNC | soamapi.SessionFlags.FETCH_RESULTS_DIRECTLY


class SessionClient:
    def __init__(self, connection: Any, session_type: str) -> None:
        self._connection = connection
        self._session_type = session_type

    def start_session(self, path: str, name: str, attributes: "dict[str, object]", task: object) -> str:
        """Create the session `name` with `attributes`, submit `task`, write its record to `path`, and return its id."""
        session = self._create_session(name, attributes)
        record = {"session_id": str(session.get_id()), "state": "starting", "reason": "waits for a slot", "log": ""}
        try:
            with open(path, "x") as file:
                fcntl.flock(file, fcntl.LOCK_EX)
                _save_record(record, file)
                _send_task(session, {})
                _send_task(session, task)
                session.close(soamapi.SessionCloseFlags.DETACH_ON_CLOSE)
        except Exception:
            session.close(soamapi.SessionCloseFlags.DESTROY_ON_CLOSE)
            with suppress(FileNotFoundError):
                os.unlink(path)
            raise
        return record["session_id"]

    def refresh_records(self, paths: "list[str]") -> "dict[str, dict[str, str]]":
        """Update the record files at `paths` from their sessions' outputs, and return the records by path."""
        records = {}
        for path in paths:
            with suppress(FileNotFoundError), open(path, "r+") as file:
                record = _lock_and_read_record(file)
                if record.get("state") in ("starting", "running"):
                    self._update_record(record, file)
                if record:
                    records[path] = record
        return records

    def stop_session(self, path: str) -> None:
        """Destroy the session recorded at `path`, and delete the record."""
        with suppress(FileNotFoundError), open(path, "r+") as file:
            record = _lock_and_read_record(file)
            if record:
                session, _ = self._open_session(record["session_id"])
                if session is not None:
                    session.close(soamapi.SessionCloseFlags.DESTROY_ON_CLOSE)
                os.unlink(path)

    def _update_record(self, record: "dict[str, str]", file: "IO[str]") -> None:
        session, error_message = self._open_session(record["session_id"])
        if session is None:
            record.update(state="ended", reason=f"has terminated ({error_message})")
            _save_record(record, file)
            return
        try:
            for output in session.fetch_task_output(TASKS_IN_SESSION, 0):  # timeout 0: non-blocking
                # The first task's output may come after the second's.
                if record["state"] in ("starting", "running"):
                    record.update(_parse_task_output(output))
                    _save_record(record, file)
        finally:
            session.close(soamapi.SessionCloseFlags.DETACH_ON_CLOSE)

    def _create_session(self, name: str, settings: "dict[str, object]") -> Any:
        attributes = soamapi.SessionCreationAttributes()
        for setting, value in settings.items():
            getattr(attributes, f"set_{setting}")(value)
        attributes.set_session_name(name)
        attributes.set_session_type(self._session_type)
        attributes.set_session_flags(SESSION_FLAGS)
        attributes.set_max_services(1)
        return self._connection.create_session(attributes)

    def _open_session(self, session_id: str) -> "tuple[Any, str]":
        """Open `session_id`. Return the session and "", or None and Symphony's error message if it has terminated."""
        attributes = soamapi.SessionOpenAttributes()
        attributes.set_session_id(session_id)
        attributes.set_session_flags(SESSION_FLAGS)
        with suppress(soamapi.SoamException):
            return self._connection.open_session(attributes), ""
        # An outage raises the same exception class, so first verify that the session manager is available.
        self._create_session("scaler-probe", {}).close(soamapi.SessionCloseFlags.DESTROY_ON_CLOSE)
        try:
            return self._connection.open_session(attributes), ""
        except soamapi.SoamException as error:
            return None, str(error)


def _send_task(session: Any, task: object) -> None:
    message = soamapi.DefaultTextMessage()
    message.set_text(json.dumps(task))
    attributes = soamapi.TaskSubmissionAttributes()
    attributes.set_task_input(message)
    session.send_task_input(attributes)


def _parse_task_output(output: Any) -> "dict[str, str]":
    if not output.is_successful():
        return {"state": "failed", "reason": f"failed ({output.get_exception()})"}
    message = soamapi.DefaultTextMessage()
    output.populate_task_output(message)
    result = json.loads(message.get_text())
    if not result:
        return {"state": "running", "reason": "has a slot"}
    status = result["status"]
    return {"state": "failed" if status else "ended", "reason": f"exited with status {status}", "log": result["log"]}


def _lock_and_read_record(file: "IO[str]") -> "dict[str, str]":
    """Lock `file` and return its record, which is empty if it is not yet written or was deleted concurrently."""
    fcntl.flock(file, fcntl.LOCK_EX)
    text = file.read() if os.path.exists(file.name) else ""
    return dict(json.loads(text or "{}"))


def _save_record(record: "dict[str, str]", file: "IO[str]") -> None:
    file.seek(0)
    json.dump(record, file)
    file.truncate()
    file.flush()


def main() -> None:
    request = json.load(sys.stdin)
    soamapi.initialize()
    security = soamapi.DefaultSecurityCallback(request["user"], request["password"])
    with closing(soamapi.connect(request["application"], security)) as connection:
        result = getattr(SessionClient(connection, request["session_type"]), request["action"])(**request["arguments"])
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        sys.exit(f"{type(error).__name__}: {error}")
    os._exit(0)  # soamapi is known to abort the process in its clean-up at exit

"""A fake Symphony session manager, called by `clients/soamapi.py`. It runs the real Scaler service."""

import os
import queue
import subprocess
import sys
import threading
from dataclasses import dataclass, field
from importlib.resources import files

from tests.servers.batch.jobs import CLIENTS_DIRECTORY
from tests.servers.batch.rpc_server import RpcServer

SERVICE = str(files("scaler.butler.symphony") / "service.py")
USER, PASSWORD = "albert", "it's a secret"
BUSY_GROUP = "busy"  # a resource group with no free slot


class RequestRejectedError(Exception):
    pass


@dataclass
class Session:
    attributes: dict
    client: int | None
    state: str = "open"
    inputs: list = field(default_factory=list)
    pending: queue.SimpleQueue = field(default_factory=queue.SimpleQueue)
    outputs: list = field(default_factory=list)
    output_count: int = 0
    service: subprocess.Popen | None = None


class Symphony:
    """Runs one single-slot service process per session. `environment` points `soamapi` at this instance."""

    def __init__(self):
        self.sessions = {}
        self.is_down = False
        self._lock = threading.Lock()
        self._server = RpcServer(self)
        self.environment = {"PYTHONPATH": str(CLIENTS_DIRECTORY), "FAKE_SYMPHONY": self._server.path}

    def on_client_call(self, client, name, *arguments):
        """Call the method `name` with `arguments` for `client`. Return (result, None) or (None, error message)."""
        with self._lock:
            try:
                # `connect` is served by the session director, a different process from the session manager.
                if self.is_down and name != "connect":
                    raise RequestRejectedError("Domain <SOAM>: Failed to connect to the session manager.")
                return getattr(self, name)(client, *arguments), None
            except RequestRejectedError as error:
                return None, str(error)

    def connect(self, client, application, user, password):
        if (user, password) != (USER, PASSWORD):
            raise RequestRejectedError("Security error: Authentication failed. Incorrect user name or password.")
        if application != "Scaler":
            raise RequestRejectedError(
                f"Domain <Application>: Application {application} is not registered or not enabled."
            )

    def create_session(self, client, attributes):
        if attributes["session_type"] != "ScalerGroup":
            raise RequestRejectedError(
                f"Session type {attributes['session_type']} is not defined in the application profile."
            )
        session_id = str(len(self.sessions) + 1)
        self.sessions[session_id] = Session(attributes, client)
        return session_id

    def open_session(self, client, attributes):
        session = self.sessions[attributes["session_id"]]
        if session.state != "open":
            raise RequestRejectedError(
                f"Failed to open session {attributes['session_id']}: the session is {session.state}."
            )
        assert attributes["session_flags"] == session.attributes["session_flags"]
        session.client = client  # detaches any other client
        return attributes["session_id"]

    def send_task_input(self, client, session_id, text):
        session = self._get_attached_session(client, session_id)
        session.inputs.append(text)
        session.pending.put(text)
        if not session.service and session.attributes.get("resource_group_filter") != BUSY_GROUP:
            environment = self.environment | {"PATH": os.defpath, "FAKE_SESSION": session_id}
            session.service = subprocess.Popen([sys.executable, "-S", SERVICE], env=environment, stdin=subprocess.PIPE)

    def fetch_task_output(self, client, session_id, count):
        session = self._get_attached_session(client, session_id)
        if session.service and session.service.poll() is not None and session.output_count < len(session.inputs):
            session.output_count += 1
            session.outputs.append((False, "The service instance exited while it ran the task."))
        outputs, session.outputs = session.outputs[:count], session.outputs[count:]
        return outputs

    def close_session(self, client, session_id, detach):
        session = self._get_attached_session(client, session_id)
        session.client = None
        if not detach:
            self.end_session(session, "closed")

    def exchange_task(self, session_id, output):
        """Store the service's `output` for `session_id`. Return its next input, or None if the session is closed."""
        session = self.sessions[session_id]
        if output is not None:
            with self._lock:
                session.output_count += 1
                session.outputs.append((True, output))
        return session.pending.get()

    def end_session(self, session, state):
        session.state = state
        session.pending.put(None)
        if session.service:
            session.service.stdin.close()  # triggers `on_service_interrupt`

    def close(self):
        for session in self.sessions.values():
            self.end_session(session, "aborted")
            if session.service:
                session.service.kill()
                session.service.wait()
        self._server.close()

    def _get_attached_session(self, client, session_id):
        if self.sessions[session_id].client != client or self.sessions[session_id].state != "open":
            raise RequestRejectedError(f"Session {session_id} is no longer open on this connection.")
        return self.sessions[session_id]

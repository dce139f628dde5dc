"""The base of the fake clouds: a loopback HTTP server, fault injection, and VM records."""

import json
import ssl
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

BUTLER_ACCESS_TOKEN = "the-butlers-access-token"
MACHINE_ACCESS_TOKEN = "a-machines-access-token"
# A real metadata service identifies the VM by its network address. Here each guest's curl sends this header.
MACHINE_HEADER = "X-Fake-Machine"
PAGE_SIZE = 2


class Request(NamedTuple):
    method: str
    path: str
    query: dict
    headers: object
    body: bytes


class Response(NamedTuple):
    status: int
    body: object = b""  # a dict is encoded as JSON
    headers: tuple = ()


class Server:
    """Serves requests with `respond`, one at a time under `lock`, using TLS if `certificate` is given.

    If `respond` returns None, the connection closes without a response.
    """

    def __init__(self, respond, *, lock=None, certificate=None):
        lock = lock or threading.Lock()

        class Handler(BaseHTTPRequestHandler):
            def handle_request(self):
                url = urlsplit(self.path)
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                with lock:
                    request = Request(self.command, unquote(url.path), dict(parse_qsl(url.query)), self.headers, body)
                    if (response := respond(request)) is None:
                        return
                    is_json = isinstance(response.body, dict)
                    body = json.dumps(response.body) if is_json else response.body
                body = body.encode() if isinstance(body, str) else body
                self.send_response(response.status)
                self.send_header("Content-Type", "application/json" if is_json else "text/plain")
                for name, value in (*response.headers, ("Content-Length", len(body))):
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_PUT = do_POST = do_DELETE = handle_request

            def log_message(self, *_):
                pass

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self._server.socket.listen(256)
        if certificate:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(certificate)
            self._server.socket = context.wrap_socket(
                self._server.socket, server_side=True, do_handshake_on_connect=False
            )
        self.url = f"{'https' if certificate else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,)).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()


@dataclass
class Machine:
    name: str
    request: dict  # the provider-specific creation request
    script: str
    state: str = "creating"  # then running, stopped, deallocated, failed or deleting
    console: str = ""
    attributes: dict = field(default_factory=dict)


class Cloud(ABC):
    """A fake cloud. VMs change state only in `advance_operations`, so tests observe every state without sleeping."""

    certificate = None

    def __init__(self):
        self.machines = {}
        self.calls = []
        self.keeps_starts_pending = self.is_down = self.has_spot_notice = False
        self.has_capacity = True
        self.responses_to_drop = 0
        self.lock = threading.RLock()
        self.api = Server(self._record_and_respond, lock=self.lock, certificate=self.certificate)
        self.metadata = Server(self.respond_as_metadata, lock=self.lock)

    @abstractmethod
    def get_pool_settings(self):
        """Return the `[[pool]]` keys for this cloud."""

    @abstractmethod
    def set_dummy_credentials(self, monkeypatch):
        """Use `monkeypatch` to give the SDK dummy credentials, so that it does not search for real ones."""

    @abstractmethod
    def respond(self, request):
        """Handle `request` as the provider's API."""

    @abstractmethod
    def respond_as_metadata(self, request):
        """Handle `request` as the instance metadata service."""

    @abstractmethod
    def advance_operations(self):
        """Advance each long-running operation by one step."""

    @abstractmethod
    def list_resources(self):
        """Return the names of the existing VMs, disks, network interfaces and addresses."""

    def on_power_off(self, machine):
        if machine.state == "running":
            machine.state = "stopped"

    def maybe_drop_response(self, response):
        self.responses_to_drop -= 1
        return response if self.responses_to_drop < 0 else None

    def close(self):
        self.api.close()
        self.metadata.close()

    def _record_and_respond(self, request):
        self.calls.append(request)
        return self.respond(request)


def has_access_token(request):
    return request.headers["Authorization"] in (f"Bearer {BUTLER_ACCESS_TOKEN}", f"Bearer {MACHINE_ACCESS_TOKEN}")


def get_page(items, start):
    """Return the page of `items` at index `start`, and the next page's token or None."""
    end = int(start) + PAGE_SIZE
    return items[int(start) : end], str(end) if end < len(items) else None

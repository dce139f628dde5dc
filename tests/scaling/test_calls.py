"""A real scheduler with Butlers that return invalid responses."""

import json
import subprocess
import sys
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import pytest

from scaler import Client
from scaler.protocol.webhooks import MAX_BODY_BYTES
from scaler.transport.credentials import derive_butler_credential, load_token
from tests.support import get_free_address, get_free_port, get_status, run_scaler, run_scheduler_command, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::scaler.errors.TaskWaitingWarning")

RESPONSES = {
    "/junk": (200, b"<html>\xff", "invalid response"),
    "/wrong": (200, json.dumps({"worker_groups": [{"worker_group_id": 7}]}).encode(), "invalid response"),
    "/huge": (200, b" " * (MAX_BODY_BYTES + 1), "more than"),
    "/error": (503, b"out of quota", "status 503: out of quota"),
    "/redirect": (307, b"", "status 307"),
    "/cut": (None, b"", "did not respond"),
}


@contextmanager
def serve_faulty_butlers():
    """Serve one faulty Butler per URL path. /slow does not respond until the server closes."""
    request_headers, is_closing = {}, Event()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            request_headers.setdefault(butler := self.path.removesuffix("/request"), []).append(self.headers)
            code, body, _ = RESPONSES.get(butler) or (is_closing.wait() and RESPONSES["/error"])
            with suppress(OSError):
                if code:
                    self.send_response(code)
                    self.end_headers()
                    self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", request_headers, is_closing
        finally:
            is_closing.set()
            server.shutdown()


def test_each_fault_is_reported_and_only_a_lost_response_reuses_its_idempotency_key():
    with serve_faulty_butlers() as (url, request_headers, _):
        urls = [*(url + path for path in RESPONSES), f"http://127.0.0.1:{get_free_port()}"]
        with run_scheduler_command(*(f"--butler={url}" for url in urls)) as address, Client(address) as client:
            client.submit(abs, -1)
            wait_until(
                lambda: (
                    all(butler.problem for butler in get_status(address).butlers) and len(request_headers["/cut"]) > 1
                )
            )
            wait_until(lambda: len(request_headers["/error"]) > 1)
            [queue] = get_status(address).queues
    for *_, expected_text in RESPONSES.values():
        assert expected_text in queue.reason
    assert "cannot be reached" in queue.reason
    assert request_headers["/cut"][0]["Idempotency-Key"] == request_headers["/cut"][1]["Idempotency-Key"]
    assert request_headers["/error"][0]["Idempotency-Key"] != request_headers["/error"][1]["Idempotency-Key"]
    assert request_headers["/error"][0]["Authorization"] == f"Bearer {derive_butler_credential(load_token())}"


def test_unresponsive_butler_blocks_no_task():
    with (
        serve_faulty_butlers() as (url, request_headers, is_closing),
        run_scheduler_command(f"--butler={url}/slow") as address,
    ):
        with Client(address) as client:
            future = client.submit(abs, -1)
            wait_until(lambda: request_headers)
            with run_scaler("worker", address, "--workers=1", "--lifetime=500"):
                assert future.result(60) == 1
        assert len(request_headers["/slow"]) == 1
        is_closing.set()


@pytest.mark.parametrize(
    ("option", "expected_text"),
    [("--responsiveness=nan", "from 0 to 1"), ("--butler=localhost:2346", "http://HOST:PORT")],
)
def test_invalid_option_gives_an_error_message(option, expected_text):
    command = [sys.executable, "-m", "scaler", "scheduler", get_free_address(), option]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0
    assert expected_text in result.stderr
    assert "Traceback" not in result.stderr

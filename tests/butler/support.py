"""Helpers for the Butler's tests: configuration files, an in-process Butler, and a fake scheduler and worker."""

import asyncio
import json
import select
import socket
import threading
import urllib.error
import urllib.request
from contextlib import suppress

from scaler.butler.server import make_application, serve_application
from scaler.butler.service import Service
from scaler.transport.credentials import derive_butler_credential, load_token

# Connects to the scheduler, sends its arguments and environment, and exits when the connection closes.
FAKE_WORKER_CODE = """\
import json, os, socket, sys
host, port = sys.argv[1].removeprefix("tcp://").rsplit(":", 1)
connection = socket.create_connection((host, int(port)))
connection.sendall(json.dumps({"arguments": sys.argv[2:], "environment": dict(os.environ)}).encode() + b"\\n")
connection.recv(1)
"""


def format_toml_value(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {format_toml_value(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(format_toml_value, value)) + "]"
    return json.dumps(value, ensure_ascii=False)


def write_file(path, *pools, scheduler=None, butler=None):
    """Write a configuration file with `pools`, `scheduler` and `butler` to `path`. Keys set to None are omitted."""
    tables = [("[scheduler]", {"address": "tcp://127.0.0.1:2345"} | (scheduler or {})), ("[butler]", butler or {})]
    lines = []
    for heading, table in [*tables, *(("[[pool]]", pool) for pool in pools)]:
        lines += [
            heading,
            *(f"{key} = {format_toml_value(value)}" for key, value in table.items() if value is not None),
        ]
    path.write_text("\n".join(lines) + "\n", encoding="utf-8")
    return path


def build_example_launch(provisioner):
    pool, group_id = provisioner.pool, provisioner.scope.make_group_id("example")
    return provisioner.build_launch(group_id, pool.workers, pool.tags, token="example")


def is_listening(port):
    with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
        return True
    return False


class ConnectedWorker:
    """The scheduler's side of one fake worker's `connection`."""

    def __init__(self, connection):
        self.connection = connection
        with connection.makefile("rb") as lines:
            report = json.loads(lines.readline())
        self.environment = report["environment"]
        self.options = dict(argument.removeprefix("--").split("=", 1) for argument in report["arguments"])

    @property
    def has_exited(self):
        return bool(select.select([self.connection], [], [], 0)[0])


class FakeScheduler:
    """Accepts connections from fake workers on `host`."""

    def __init__(self, host="127.0.0.1"):
        self._listener = socket.create_server((host, 0))
        self._workers = []
        self.address = f"tcp://{host}:{self._listener.getsockname()[1]}"

    @property
    def workers(self):
        while select.select([self._listener], [], [], 0)[0]:
            self._workers.append(ConnectedWorker(self._listener.accept()[0]))
        return self._workers

    def find_worker(self, group_id):
        return next((worker for worker in self.workers if worker.options["group-id"] == group_id), None)

    def close(self):
        self._listener.close()
        for worker in self._workers:
            worker.connection.close()


class WebhookClient:
    """An HTTP client that calls the Butler at `url` as the scheduler does."""

    def __init__(self, url):
        self.url = url

    def call(self, path, body=None, headers=None):
        headers = {"Authorization": f"Bearer {derive_butler_credential(load_token())}"} | (headers or {})
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(urllib.request.Request(self.url + path, data, headers)) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                return error.code, error.read().decode()

    def request_groups(self, tags=(), count=1, key=None):
        headers = {"Idempotency-Key": key} if key else {}
        status, response = self.call("/request", {"tasks": [{"tags": list(tags), "count": count}]}, headers)
        assert status == 200, response
        return response

    def start_group(self, tags=()):
        response = self.request_groups(tags)
        assert len(response["worker_groups"]) == 1, response
        return response["worker_groups"][0]["worker_group_id"]

    def release_groups(self, *group_ids):
        assert self.call("/release", {"worker_group_ids": group_ids}) == (200, {})

    def get_groups(self):
        return {group["worker_group_id"]: group for group in self.call("/groups")[1]["worker_groups"]}

    def get_state(self, group_id):
        return self.get_groups().get(group_id, {}).get("state")

    def get_failure_reasons(self):
        return [group["reason"] for group in self.get_groups().values() if group["state"] == "failed"]


class RunningButler(WebhookClient):
    """Runs a Butler for `provisioners` in a thread, so that tests can access its back ends."""

    def __init__(self, provisioners):
        self.provisioners = provisioners
        listener = socket.create_server(("127.0.0.1", 0))
        super().__init__(f"http://127.0.0.1:{listener.getsockname()[1]}")
        self._stop = threading.Event()
        self._releases_all = False
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(listener)))
        self._thread.start()

    def stop(self, *, release_all=False):
        self._releases_all = release_all
        self._stop.set()
        self._thread.join()

    async def _serve(self, listener):
        service = Service(self.provisioners, load_token())
        async with service, serve_application(make_application(service, load_token()), listener):
            await asyncio.to_thread(self._stop.wait)
            if self._releases_all:
                await service.release_all()

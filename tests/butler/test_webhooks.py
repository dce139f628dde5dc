"""The Butler's HTTP server and thread pools, with a back end that the test controls."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import msgspec
import pytest

from scaler.butler import service
from scaler.butler.backend import BackendError, Sighting
from scaler.butler.backends.local import LocalBackend
from scaler.butler.configuration import load_configuration
from scaler.butler.server import make_application
from scaler.protocol import webhooks
from scaler.transport.credentials import load_token
from tests.butler.support import RunningButler, write_file
from tests.support import wait_until

OPENAPI = json.loads((Path(__file__).parents[2] / "docs" / "butler-openapi.json").read_text())


class ControlledBackend(LocalBackend):
    def __init__(self, pool, scope):
        super().__init__(pool, scope)
        self.states, self.start_calls = {}, []
        self.starts_allowed = threading.Event()
        self.starts_allowed.set()
        self.start_error = self.stop_error = None

    def start_group(self, launch):
        self.start_calls.append(launch.group_id)
        self.starts_allowed.wait()
        if self.start_error:
            raise self.start_error
        self.states[launch.group_id] = "running"
        return "handle"

    def list_groups(self):
        return [Sighting(group_id, "handle", state) for group_id, state in self.states.copy().items()]

    def stop_group(self, group_id, handle):
        if self.stop_error:
            raise self.stop_error
        self.states.pop(group_id, None)

    def read_log(self, group_id, handle):
        return "x" * 10**6 + f"SCALER_TOKEN={load_token()}"


@pytest.fixture
def butler(tmp_path):
    pool = {"backend": "local", "max_groups": 101, "listing_interval_seconds": 0.01}
    file = write_file(tmp_path / "butler.toml", pool | {"name": "first"}, pool | {"name": "second"})
    provisioners = [
        replace(provisioner, backend=ControlledBackend(provisioner.pool, provisioner.scope))
        for provisioner in load_configuration(file).provisioners
    ]
    butler = RunningButler(provisioners)
    yield butler
    provisioners[0].backend.starts_allowed.set()
    butler.stop()


@pytest.fixture
def backend(butler):
    return butler.provisioners[0].backend


@pytest.mark.parametrize("path", ["/request", "/release", "/groups"])
def test_request_without_credential_is_rejected(butler, backend, path):
    body = None if path == "/groups" else {"tasks": [{"tags": [], "count": 1}], "worker_group_ids": []}
    for header in "", "Bearer wrong", "Bearer é", f"Bearer {load_token()}":
        assert butler.call(path, body, {"Authorization": header})[0] == 401
    assert not backend.start_calls


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"<html>", "malformed"),
        (b'{"tasks": [{"tags": ["\xff"], "count": 1}]}', "UTF-8"),
        ({}, "`tasks`"),
        ({"tasks": [{"tags": "gpu", "count": 1}]}, "tasks[0].tags"),
        ({"tasks": [{"tags": [], "count": -1}]}, "tasks[0].count"),
        ({"tasks": [{"tags": ["a,b"], "count": 1}]}, "comma"),
    ],
)
def test_invalid_body_returns_400_with_cause(butler, body, message):
    status, text = butler.call("/request", body)
    assert status == 400
    assert message in text


def test_oversized_body_returns_413(butler):
    assert butler.call("/request", b" " * (webhooks.MAX_BODY_BYTES + 1))[0] == 413


def test_starts_run_concurrently_and_do_not_block_release(butler, backend, monkeypatch):
    group_id = butler.start_group()
    backend.starts_allowed.clear()
    with monkeypatch.context() as patch:
        patch.setattr(service, "PROVIDER_WAIT_SECONDS", 0.05)
        assert len(butler.request_groups(count=100)["worker_groups"]) == 100
    wait_until(lambda: len(backend.start_calls) > backend.threads)
    butler.release_groups(group_id)
    assert backend.states == {}
    backend.starts_allowed.set()
    wait_until(lambda: len(backend.states) == 100)


def test_concurrent_retry_starts_no_duplicate_group(butler, backend):
    backend.starts_allowed.clear()
    with ThreadPoolExecutor() as threads:
        responses = [threads.submit(butler.request_groups, key="same") for _ in range(3)]
        wait_until(lambda: backend.start_calls)
        backend.starts_allowed.set()
    assert responses[0].result() == responses[1].result() == responses[2].result()
    assert len(backend.start_calls) == 1


def test_rejected_start_falls_back_to_next_pool_in_same_request(butler, backend):
    backend.start_error = BackendError("over quota")
    assert "-second-" in butler.start_group()
    assert butler.get_failure_reasons() == ["over quota"]


def test_unexpected_exception_leaves_start_unconfirmed(butler, backend):
    backend.start_error = ConnectionResetError("by peer")
    assert "-first-" in butler.start_group()
    assert wait_until(butler.get_failure_reasons) == ["ConnectionResetError: by peer"]


def test_release_returns_502_until_stop_succeeds(butler, backend):
    group_id = butler.start_group()
    backend.stop_error = BackendError("try later")
    assert butler.call("/release", {"worker_group_ids": [group_id]}) == (502, f"cannot stop {group_id}: try later")
    backend.stop_error = None
    butler.release_groups(group_id, "someone else's")
    assert backend.states == {}


def test_failure_log_is_truncated_and_token_is_redacted(butler, backend):
    backend.states[butler.start_group()] = "failed"
    (reason,) = wait_until(butler.get_failure_reasons)
    assert reason.endswith("xSCALER_TOKEN=<token>")
    assert len(reason) < 3000


def test_openapi_schemas_match_code():
    bodies = [webhooks.WorkerRequest, webhooks.WorkerResponse, webhooks.ReleaseRequest, webhooks.GroupListing]
    _, schemas = msgspec.json.schema_components(bodies, ref_template="#/components/schemas/{name}")
    assert OPENAPI["components"]["schemas"] == schemas, f"the schemas should read:\n{json.dumps(schemas, indent=2)}"


def test_openapi_routes_match_code():
    routes = make_application(None, "token").router.routes()
    documented = {(method.upper(), path) for path, methods in OPENAPI["paths"].items() for method in methods}
    assert documented == {(route.method, route.resource.canonical) for route in routes}

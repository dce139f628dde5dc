"""The dashboard's access control, metrics and health check."""

import json
import os
import socket

import pytest
from prometheus_client.parser import text_string_to_metric_families

from scaler.errors import ConfigurationError
from scaler.monitor.access import DashboardEndpoint
from scaler.transport.credentials import derive_butler_credential, load_token
from tests.monitor.support import FakeCluster, send_request, serve_dashboard

SPECIAL_CHARACTERS = 'a "name"\\\n<b>'


@pytest.fixture(scope="module")
def url():
    cluster = FakeCluster(butler_urls=["http://butler"])
    cluster.add_group(2)
    cluster.finish(cluster.submit(name=SPECIAL_CHARACTERS))
    cluster.submit()
    cluster.submit_many(2, tags=["gpu"])
    cluster.submit(tags=["gpu"], prefer=["fast"])
    with serve_dashboard(cluster) as url:
        yield url


def test_bare_port_binds_loopback_and_the_url_omits_the_token(url):
    assert url.startswith("http://127.0.0.1:")
    assert url.partition("#")[2] not in load_token()


@pytest.mark.parametrize("path", ["/update", "/metrics"])
def test_cluster_state_requires_the_credential(url, path):
    assert send_request(url, path).status == 200
    for authorization in (
        None,
        "Bearer",
        "Bearer é",
        f"Bearer {load_token()}",
        f"Bearer {derive_butler_credential(load_token())}",
    ):
        response = send_request(url, path, Authorization=authorization)
        assert (response.status, "gpu" in response.text) == (401, False)


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "localhost:9000"}, 200),
        ({"Host": "[::1]:9000"}, 200),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9000"}, 200),
        ({"Host": "rebound.example"}, 403),
        ({"Host": "localhost.example"}, 403),
        ({"Host": ""}, 403),
        ({"Origin": "http://other.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:9000", "Origin": "http://localhost:9001"}, 403),
    ],
)
def test_host_and_origin_are_checked(url, headers, status):
    assert [send_request(url, path, **headers).status for path in ("/", "/update")] == [status, status]


def test_modifying_methods_are_rejected(url):
    assert {
        send_request(url, path, method).status for method in ("POST", "PUT", "DELETE") for path in ("/", "/update")
    } == {405}


def test_only_the_assets_are_served(url):
    assert {send_request(url, path).status for path in ("/../dashboard.py", "/%2e%2e/dashboard.py", "/nothing")} == {
        404
    }


def test_every_response_has_the_content_security_policy(url):
    for path in "/", "/main.js", "/update", "/nothing":
        policy = send_request(url, path).getheader("Content-Security-Policy")
        assert policy.startswith("default-src 'none'")
        assert "unsafe" not in policy


def test_a_malformed_query_is_refused(url):
    assert send_request(url, "/update?period=soon").status == 400
    assert json.loads(send_request(url, "/update?period=99&since=nan").text)["spans"] == []


def test_metrics_parse_to_the_expected_values(url):
    samples = {
        (sample.name, *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(send_request(url, "/metrics").text)
        for sample in family.samples
    }
    assert samples["scaler_workers", "busy"] == samples["scaler_workers", "idle"] == 1
    assert (samples["scaler_groups", "running"], samples["scaler_groups", "draining"]) == (1, 0)
    assert samples["scaler_queued_tasks", "gpu"] == samples["scaler_unservable_tasks",] == 3
    assert samples["scaler_finished_tasks_total", "done"] == 1
    assert samples["scaler_function_tasks_total", SPECIAL_CHARACTERS, "done"] == 1
    assert samples["scaler_butler_up", "http://butler"] == 1


@pytest.mark.parametrize(("is_stopping", "status"), [(False, 200), (True, 503)])
def test_the_health_check_needs_no_credential(fake_cluster, is_stopping, status):
    fake_cluster.is_stopping = is_stopping
    with serve_dashboard(fake_cluster) as url:
        assert send_request(url, "/health", Authorization=None).status == status


@pytest.mark.parametrize("text", ["", "localhost", "127.0.0.1:99999", "127.0.0.1:80/path", "tcp://127.0.0.1:1", "-1"])
def test_invalid_address_raises_configuration_error(text):
    with pytest.raises(ConfigurationError, match="the dashboard address must be HOST:PORT"):
        DashboardEndpoint.listen(text)


def test_wildcard_address_gets_a_url_with_an_allowed_host_name(monkeypatch):
    monkeypatch.setattr(socket, "getfqdn", lambda: "head.cluster.example")
    endpoint = DashboardEndpoint.listen("0")
    endpoint.listener.close()
    endpoint = endpoint._replace(address=endpoint.address._replace(host="0.0.0.0"))
    assert endpoint.get_url(load_token()).startswith(f"http://{os.uname().nodename}:")
    assert {os.uname().nodename.lower(), "head.cluster.example"} < endpoint.get_allowed_hosts()

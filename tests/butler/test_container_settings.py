"""The container back ends' settings, submitted requests and status parsing. No engine is needed."""

import json
import shlex
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from scaler.butler.backend import AnswerLostError, BackendError
from scaler.butler.configuration import load_configuration
from scaler.errors import ConfigurationError
from tests.butler.support import build_example_launch, write_file
from tests.servers.kubernetes import write_kubeconfig
from tests.support import get_free_port

EXAMPLES = Path(__file__).parents[2] / "examples"
REMOTE_SCHEDULER = {"advertise": "tcp://scheduler.example.com:2345"}


@pytest.fixture
def load_provisioner(tmp_path):
    def load_provisioner(backend, scheduler=REMOTE_SCHEDULER, **settings):
        pool = {"name": "pool", "backend": backend, "image": "/image", "max_groups": 1} | settings
        file = write_file(tmp_path / "butler.toml", pool, scheduler=scheduler, butler={"cluster": "test"})
        return load_configuration(file).provisioners[0]

    return load_provisioner


def render_example(provisioner):
    return provisioner.backend.render(build_example_launch(provisioner))


@pytest.mark.parametrize("backend", ["podman", "docker", "lxc", "kubernetes"])
def test_example_loads_and_renders(backend):
    provisioners = load_configuration(EXAMPLES / f"{backend}.toml").provisioners
    assert {provisioner.pool.backend for provisioner in provisioners} == {backend}
    assert all(provisioner.pool.image in render_example(provisioner) for provisioner in provisioners)


@pytest.mark.parametrize(
    ("backend", "settings", "message"),
    [
        ("podman", {"image": None}, "the key `image` is missing"),
        ("podman", {"mounts": ["/data"]}, "SOURCE:TARGET"),
        ("podman", {"mounts": ["./data:/data"]}, "absolute path"),
        ("podman", {"shared_memory": "much"}, "`shared_memory` must be a size"),
        ("podman", {"gpus": 1, "max_groups": 2}, "the same GPUs"),
        ("docker", {"credential": "file"}, "use a ticket"),
        ("docker", {"options": ["--rm"]}, "may not contain --rm"),
        ("docker", {"pull": "nevr"}, "did you mean `never`"),
        ("lxc", {"image": "debian:12"}, "`image` must be an absolute directory path"),
        ("lxc", {"folder": "/a\nlxc.hook.start = x"}, "`folder` must be"),
        ("lxc", {"mounts": ["/a\nb:/b"]}, "SOURCE:TARGET"),
        ("lxc", {"mounts": ["volume:/data"]}, "only absolute paths"),
        ("lxc", {"options": ["--privileged"]}, "lxc.KEY = VALUE"),
        ("kubernetes", {"max_groups": None}, "must set `max_groups`"),
        ("kubernetes", {"in_cluster": True, "context": "other"}, "not both"),
    ],
)
def test_invalid_setting_error_names_cause(load_provisioner, backend, settings, message):
    with pytest.raises(ConfigurationError, match=message):
        load_provisioner(backend, **settings)


@pytest.mark.parametrize(
    ("backend", "settings"),
    [("docker", {"network": "bridge"}), ("lxc", {"options": ["lxc.net.0.type = veth"]}), ("kubernetes", {})],
)
def test_isolated_network_rejects_loopback_scheduler(load_provisioner, backend, settings):
    with pytest.raises(ConfigurationError, match="could not reach the scheduler"):
        load_provisioner(backend, scheduler={}, **settings)


@pytest.mark.parametrize(
    ("backend", "options"),
    [("docker", {"--gpus=2"}), ("podman", {"--device=nvidia.com/gpu=0", "--device=nvidia.com/gpu=1"})],
)
def test_gpu_options_are_engine_specific(load_provisioner, backend, options):
    provisioner = load_provisioner(backend, gpus=2, max_groups=None)
    assert options <= set(shlex.split(render_example(provisioner)))
    assert provisioner.max_groups == 1


def test_engine_command_line_omits_ticket(load_provisioner):
    provisioner = load_provisioner("podman")
    launch = build_example_launch(provisioner)
    assert launch.environment["SCALER_TICKET"] not in provisioner.backend.render(launch)


def test_pod_overrides_merge_but_keep_required_fields(load_provisioner):
    additions = {
        "metadata": {"name": "mine", "labels": {"team": "risk", "scaler-pool": "mine"}},
        "spec": {"restartPolicy": "Always", "automountServiceAccountToken": True, "volumes": [{"name": "more"}]},
    }
    provisioner = load_provisioner(
        "kubernetes", pod=additions, container={"resources": {"requests": {"cpu": "250m"}}}, gpus=2
    )
    pod = json.loads(render_example(provisioner))
    assert provisioner.scope.owns_group(pod["metadata"]["name"])
    assert pod["metadata"]["labels"] == {"team": "risk", **provisioner.scope.labels}
    assert pod["spec"]["restartPolicy"] == "Never"
    assert pod["spec"]["automountServiceAccountToken"] is True
    assert [volume["name"] for volume in pod["spec"]["volumes"]] == ["shared-memory", "more"]
    assert pod["spec"]["containers"][0]["resources"] == {"requests": {"cpu": "250m"}, "limits": {"nvidia.com/gpu": "2"}}


@pytest.fixture
def stub_api_server(load_provisioner, tmp_path):
    """Return a function that loads a pool whose API server sends one fixed response, or none if the status is None."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if server.status:
                self.send_response(server.status)
                self.end_headers()
                self.wfile.write(server.body.encode())

        do_POST = do_GET

    def stub_api_server(status, body=""):
        server.status, server.body = status, body
        kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", f"http://127.0.0.1:{server.server_port}", "token")
        return load_provisioner("kubernetes", kubeconfig=str(kubeconfig))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield stub_api_server
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "body", "error_type", "message"),
    [
        (403, '{"message": "exceeded quota"}', BackendError, "Kubernetes returned status 403: exceeded quota"),
        (504, '{"message": "request timed out"}', AnswerLostError, "request timed out"),
        (502, "<h1>Bad Gateway</h1>", AnswerLostError, "Bad Gateway"),
        (None, "", AnswerLostError, "no response"),
    ],
)
def test_pod_creation_error_is_conclusive_only_for_4xx_status(stub_api_server, status, body, error_type, message):
    provisioner = stub_api_server(status, body)
    with pytest.raises(BackendError, match=message) as caught:
        provisioner.backend.start_group(build_example_launch(provisioner))
    assert caught.type is error_type


def test_missing_kubeconfig_or_unreachable_api_server_raises(load_provisioner, tmp_path):
    kubeconfig = tmp_path / "kubeconfig"
    provisioner = load_provisioner("kubernetes", kubeconfig=str(kubeconfig))
    with pytest.raises(BackendError, match=f"cannot use {kubeconfig}"):
        provisioner.list_groups()
    write_kubeconfig(kubeconfig, f"https://127.0.0.1:{get_free_port()}", "token")
    with pytest.raises(BackendError, match="cannot reach Kubernetes"):
        provisioner.list_groups()


@pytest.mark.parametrize(
    ("settings", "namespace"), [({}, "default"), ({"context": "team"}, "risk"), ({"namespace": "own"}, "own")]
)
def test_namespace_defaults_match_kubectl(load_provisioner, tmp_path, settings, namespace):
    kubeconfig = write_kubeconfig(tmp_path / "kubeconfig", "http://127.0.0.1:9", "token")
    content = json.loads(kubeconfig.read_text())
    content["contexts"].append({"name": "team", "context": {"cluster": "test", "user": "test", "namespace": "risk"}})
    kubeconfig.write_text(json.dumps(content))
    assert load_provisioner("kubernetes", kubeconfig=str(kubeconfig), **settings).backend._namespace == namespace


def make_worker_status(**state):
    return {"containerStatuses": [{"name": "worker", "state": state}]}


@pytest.mark.parametrize(
    ("phase", "details", "state", "message"),
    [
        (
            "Pending",
            make_worker_status(waiting={"reason": "ErrImagePull", "message": "denied"}),
            "starting",
            "Pull: denied",
        ),
        ("Failed", {"reason": "Evicted", "message": "low on memory"}, "failed", "Evicted: low on memory"),
        ("Failed", make_worker_status(terminated={"exitCode": 137, "reason": "OOMKilled"}), "failed", "OOMKilled"),
        ("Running", make_worker_status(terminated={"exitCode": 0}), "ended", "status 0"),
        ("Unknown", {}, "running", ""),
    ],
    ids=["no-image", "evicted", "out-of-memory", "only-a-sidecar-runs", "node-unreachable"],
)
def test_pod_status_maps_to_state_and_reason(stub_api_server, phase, details, state, message):
    pod = {"metadata": {"name": "pod"}, "status": {"phase": phase, **details}}
    (sighting,) = stub_api_server(200, json.dumps({"items": [pod]})).backend.list_groups()
    assert sighting.state == state
    assert message in sighting.reason

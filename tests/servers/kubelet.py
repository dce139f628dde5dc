"""A fake Kubernetes node. A real kubelet would change the host's kernel settings.

It runs each scheduled pod with `podman kube play`, reports the pod's status, and serves its log to the API server.
"""

import copy
import json
import re
import ssl
import subprocess
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

NODE = "fake"
_CAPACITY = {"cpu": "64", "memory": "256Gi", "pods": "110"}


class Kubelet:
    def __init__(self, api, podman):
        self._api = api
        self._podman = podman
        self._closing = threading.Event()
        self._running_pods = set()

    def __enter__(self):
        self._log_server = _make_log_server(self._api, self._podman)
        self._register_node(self._log_server.server_port)
        self._threads = ThreadPoolExecutor()
        self._threads.submit(self._log_server.serve_forever)
        self._sync_future = self._threads.submit(self._sync_pods)
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._log_server.shutdown()
        self._threads.shutdown()
        self._log_server.server_close()
        self._podman.call("pod", "rm", "--all", "--force", "--time=0")
        self.raise_if_failed()

    def raise_if_failed(self):
        if self._sync_future.done():
            self._sync_future.result()

    def _register_node(self, port):
        status = {
            "capacity": _CAPACITY,
            "addresses": [{"type": "InternalIP", "address": "127.0.0.1"}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
        }
        self._api.call("POST", "/api/v1/nodes", {"metadata": {"name": NODE}, "status": status})
        self._api.call("PATCH", f"/api/v1/nodes/{NODE}", {"spec": {"taints": None}})  # new nodes are marked not ready

    def _sync_pods(self):
        while not self._closing.wait(0.1):
            pods = {
                pod["metadata"]["name"]: pod for pod in self._api.list_pods() if pod["spec"].get("nodeName") == NODE
            }
            for name in self._running_pods - pods.keys():  # a terminated pod is deleted without waiting for its node
                self._remove_pod(name)
            for pod in pods.values():
                self._sync_pod(pod)

    def _remove_pod(self, name):
        self._podman.call("pod", "stop", "--ignore", "--time=5", name)
        self._podman.call("pod", "rm", "--ignore", "--force", name)
        self._running_pods.discard(name)

    def _sync_pod(self, pod):
        name, phase = pod["metadata"]["name"], pod["status"]["phase"]
        if "deletionTimestamp" in pod["metadata"]:
            self._remove_pod(name)
            self._call_pod_api(pod, "DELETE", "?gracePeriodSeconds=0")
        elif phase == "Pending":
            self._run_pod(name, copy.deepcopy(pod["spec"]))
            self._report_status(pod, "Running", {"running": {}})
        elif phase == "Running" and (status := self._podman.get_exit_status(_get_container_name(pod))) is not None:
            termination = {"exitCode": status, "reason": "Error" if status else "Completed"}
            self._report_status(pod, "Failed" if status else "Succeeded", {"terminated": termination})

    def _run_pod(self, name, spec):
        """Run the pod `name` from `spec`, emulating variable expansion and memory volumes, which Podman lacks."""
        for container in spec["containers"]:
            _expand_variables(container)
        for volume in spec["volumes"]:
            if volume.get("emptyDir", {}).get("medium") == "Memory":
                directory = self._podman.directory / f"{name}-{volume['name']}"  # unmounted in Podman's teardown
                directory.mkdir()
                size = volume.pop("emptyDir")["sizeLimit"]
                subprocess.run(["mount", "--types=tmpfs", f"--options=size={size}", "tmpfs", directory], check=True)
                volume["hostPath"] = {"path": str(directory)}
        manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        self._podman.call("kube", "play", "--network=host", "-", stdin=json.dumps(manifest))
        self._running_pods.add(name)

    def _report_status(self, pod, phase, state):
        (container,) = pod["spec"]["containers"]
        statuses = [{"name": container["name"], "image": container["image"], "state": state}]
        self._call_pod_api(pod, "PATCH", "/status", {"status": {"phase": phase, "containerStatuses": statuses}})

    def _call_pod_api(self, pod, method, suffix, body=None):
        try:
            self._api.call(
                method, "/api/v1/namespaces/{namespace}/pods/{name}".format(**pod["metadata"]) + suffix, body
            )
        except urllib.error.HTTPError as error:
            if error.code != 404:  # deleted concurrently
                raise


def _get_container_name(pod):
    return f"{pod['metadata']['name']}-{pod['spec']['containers'][0]['name']}"


def _expand_variables(container):
    values = {}
    for variable in container["env"]:
        variable["value"] = values[variable["name"]] = _expand_references(variable.get("value", ""), values)
    container["command"] = [_expand_references(argument, values) for argument in container["command"]]


def _expand_references(text, values):
    return re.sub(
        r"\$\$|\$\(([^)]*)\)", lambda match: "$" if match[1] is None else values.get(match[1], match[0]), text
    )


def _make_log_server(api, podman):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)  # /containerLogs/NAMESPACE/POD/CONTAINER
            *_, pod, container = url.path.split("/")
            (line_count,) = parse_qs(url.query)["tailLines"]
            lines = podman.read_logs(f"{pod}-{container}").splitlines(keepends=True)
            self.send_response(200)
            self.end_headers()
            self.wfile.write("".join(lines[-int(line_count) :]).encode())

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(api.certificate, api.key)
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.socket = context.wrap_socket(server.socket, server_side=True)
    return server

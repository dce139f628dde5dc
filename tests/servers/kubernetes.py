"""A real Kubernetes control plane on loopback: etcd, the API server and the scheduler. See also `kubelet.py`."""

import json
import ssl
import subprocess
import urllib.request
from contextlib import ExitStack, contextmanager

from tests.servers.programs import find_program
from tests.servers.stores import Server
from tests.support import get_free_port

# Each user's token is its name. The Butler has no permissions until a test binds a role to it.
_USERS = "administrator,administrator,1,system:masters\nbutler,system:serviceaccount:scaler:scaler-butler,2\n"


class _Etcd(Server):
    def get_proxy_url(self, port):
        return f"http://127.0.0.1:{port}"

    def build_command(self):
        return [
            *(find_program("etcd"), "--data-dir=data", "--unsafe-no-fsync"),
            *(f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"),
            f"--listen-peer-urls={self.get_proxy_url(get_free_port())}",
        ]


class ApiServer(Server):
    def __init__(self, directory, *arguments):
        super().__init__(directory, *arguments)
        self.certificate, self.key = self.directory / "certificate.pem", self.directory / "key.pem"
        request = (
            "openssl req -x509 -newkey rsa:2048 -nodes -days 1 -subj /CN=kubernetes "
            "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out certificate.pem"
        )
        subprocess.run(request.split(), cwd=self.directory, check=True, capture_output=True)
        (self.directory / "users.csv").write_text(_USERS)
        https_handler = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.certificate))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), https_handler)

    def get_proxy_url(self, port):
        return f"https://127.0.0.1:{port}"

    def build_command(self):
        options = {
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": self.port,
            "endpoint-reconciler-type": "none",  # other types reject a loopback address
            "tls-cert-file": self.certificate,
            "tls-private-key-file": self.key,
            "token-auth-file": "users.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": self.certificate,
            "service-account-signing-key-file": self.key,
            "service-cluster-ip-range": "10.96.0.0/24",
            "kubelet-preferred-address-types": "InternalIP",
        }
        return [find_program("kube-apiserver"), *(f"--{name}={value}" for name, value in options.items())]

    def check_ready(self):
        self._opener.open(f"{self.url}/readyz", timeout=10).close()

    def call(self, method, path, body=None):
        """Send `body` to `path` with `method`, as the administrator. An error status raises `HTTPError`."""
        content_type = "application/merge-patch+json" if method == "PATCH" else "application/json"
        headers = {"Authorization": "Bearer administrator", "Content-Type": content_type}
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(self.url + path, data, headers, method=method)
        with self._opener.open(request, timeout=60) as response:
            return json.load(response)

    def list_pods(self):
        return self.call("GET", "/api/v1/pods")["items"]

    def make_kubeconfig(self, user):
        return write_kubeconfig(self.directory / f"{user}.json", self.url, user, self.certificate)


class _Scheduler(Server):
    def build_command(self):
        return [find_program("kube-scheduler"), "--secure-port=0", "--leader-elect=false"]

    def check_ready(self):
        """Do nothing: the scheduler has no port, and pods stay pending until it is ready."""


def write_kubeconfig(path, url, token, certificate=None):
    cluster = {"server": url} | ({"certificate-authority": str(certificate)} if certificate else {})
    settings = {
        "apiVersion": "v1",
        "kind": "Config",
        "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    }
    path.write_text(json.dumps(settings))
    return path


@contextmanager
def run_control_plane(directory):
    """Run the control plane in `directory`, and yield its `ApiServer`.

    No controller manager runs, so a namespace has no `default` service account until the test creates one.
    """
    with ExitStack() as servers:
        etcd = servers.enter_context(_Etcd(directory))
        api = servers.enter_context(ApiServer(directory, f"--etcd-servers={etcd.url}"))
        servers.enter_context(_Scheduler(directory, f"--kubeconfig={api.make_kubeconfig('administrator')}"))
        yield api

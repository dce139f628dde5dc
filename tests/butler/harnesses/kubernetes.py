import json
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import yaml

from tests.butler.harnesses._containers import ContainerHarness
from tests.servers.kubelet import Kubelet
from tests.servers.kubernetes import run_control_plane
from tests.servers.podman import Podman
from tests.support import wait_until

ROLE_FILE = Path(__file__).parents[3] / "examples" / "kubernetes-role.yaml"
BINDINGS = "/apis/rbac.authorization.k8s.io/v1/namespaces/scaler/rolebindings"
COLLECTIONS = {
    "Namespace": "/api/v1/namespaces",
    "ServiceAccount": "/api/v1/namespaces/scaler/serviceaccounts",
    "Role": "/apis/rbac.authorization.k8s.io/v1/namespaces/scaler/roles",
    "RoleBinding": BINDINGS,
}


class KubernetesHarness(ContainerHarness):
    """Runs the Butler with only the permissions of the example role."""

    backend = "kubernetes"

    @classmethod
    @contextmanager
    def run_provider(cls, directory):
        with run_control_plane(directory) as api, Podman() as podman, Kubelet(api, podman) as kubelet:
            for item in yaml.safe_load_all(ROLE_FILE.read_text()):
                api.call("POST", COLLECTIONS[item["kind"]], item)
            api.call("POST", COLLECTIONS["ServiceAccount"], {"metadata": {"name": "default"}})
            _wait_for_permissions(api)
            yield SimpleNamespace(api=api, podman=podman, kubelet=kubelet, kubeconfig=api.make_kubeconfig("butler"))

    def get_pool_settings(self):
        return super().get_pool_settings() | {"kubeconfig": str(self.server.kubeconfig), "namespace": "scaler"}

    def list_resources(self):
        return [
            *(pod["metadata"]["name"] for pod in self.server.api.list_pods()),
            *self.server.podman.list_containers(),
        ]

    def get_exposed_text(self):
        return json.dumps(self.server.api.list_pods())

    def reject_starts(self):
        return {"service_account": "absent"}, 'serviceaccount "absent" not found'

    def keep_starts_pending(self):
        return {"node_selector": {"disk": "absent"}}, "didn't match Pod's node affinity/selector"

    @contextmanager
    def simulate_outage(self):
        api, binding = self.server.api, f"{BINDINGS}/scaler-butler"
        subjects = api.call("GET", binding)["subjects"]
        api.call("PATCH", binding, {"subjects": None})
        try:
            yield
        finally:
            api.call("PATCH", binding, {"subjects": subjects})
            _wait_for_permissions(api)

    def advance(self):
        self.server.kubelet.raise_if_failed()

    def close(self):
        self.server.api.call("DELETE", "/api/v1/namespaces/scaler/pods")


def _wait_for_permissions(api):
    """Wait until the Butler's role binding takes effect on `api`, whose RBAC cache updates asynchronously."""
    action = {"namespace": "scaler", "verb": "list", "resource": "pods"}
    review = {"spec": {"user": "system:serviceaccount:scaler:scaler-butler", "resourceAttributes": action}}
    path = "/apis/authorization.k8s.io/v1/subjectaccessreviews"
    wait_until(lambda: api.call("POST", path, review)["status"]["allowed"])


HARNESS = KubernetesHarness

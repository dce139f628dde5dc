"""Worker groups as Kubernetes pods."""

import json
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import msgspec
from kubernetes import client, config
from urllib3.exceptions import ConnectTimeoutError, HTTPError

from scaler.butler.backend import AnswerLostError, Backend, BackendError, Sighting
from scaler.butler.backends._containers import LOG_TAIL_LINES, ContainerPool, PullPolicy, describe_exit
from scaler.butler.launch import Launch
from scaler.butler.pool import Table, Text

_CONTAINER_NAME = "worker"
_PULL_POLICIES = {"missing": "IfNotPresent", "always": "Always", "never": "Never"}
_REQUEST_TIMEOUT_SECONDS = 30
_SERVICE_ACCOUNT_NAMESPACE_FILE = Path("/var/run/secrets/kubernetes.io/serviceaccount/namespace")


class KubernetesPool(ContainerPool, kw_only=True):
    kubeconfig: Text | None = None
    context: Text | None = None
    in_cluster: bool = False  # the Butler runs in a pod, and uses that pod's service account
    namespace: Text | None = None

    pull: PullPolicy = "missing"
    service_account: Text | None = None
    node_selector: dict[str, str] = msgspec.field(default_factory=dict)
    gpu_resource: Text = "nvidia.com/gpu"
    pod: Table = msgspec.field(default_factory=dict)  # merged into the pod's manifest
    container: Table = msgspec.field(default_factory=dict)  # merged into the worker container

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.in_cluster and (self.kubeconfig or self.context):
            raise ValueError("set `in_cluster`, or `kubeconfig` and `context`, not both")


class KubernetesBackend(Backend[KubernetesPool]):
    """Runs each group as one pod, never restarted because its ticket is single-use. The handle is the pod name."""

    settings = KubernetesPool

    detected_tags = ("os:linux",)
    listing_lag_seconds = 5  # listings are consistent, but a timed-out request may still be in flight
    listing_interval_seconds = 5

    def start_group(self, launch: Launch) -> str:
        self._call_api(self._api.create_namespaced_pod, body=self._build_manifest(launch), field_validation="Strict")
        return launch.group_id

    def list_groups(self) -> list[Sighting]:
        selector = ",".join(f"{name}={value}" for name, value in self.scope.labels.items())
        response = self._call_api(self._api.list_namespaced_pod, label_selector=selector)  # with no `limit`, one page
        return [_make_sighting(pod) for pod in json.loads(response)["items"]]

    def stop_group(self, group_id: str, handle: str) -> None:
        self._call_api(self._api.delete_namespaced_pod, name=handle, ignored_statuses=(404,))

    def read_log(self, group_id: str, handle: str) -> str:
        log = self._call_api(
            self._api.read_namespaced_pod_log,
            name=handle,
            container=_CONTAINER_NAME,
            tail_lines=LOG_TAIL_LINES,
            ignored_statuses=(400, 404),  # 400: the container never started
        )
        return log.decode(errors="replace")

    def render(self, launch: Launch) -> str:
        return msgspec.json.format(msgspec.json.encode(self._build_manifest(launch))).decode()

    def _call_api(
        self, method: Callable[..., Any], *, ignored_statuses: tuple[int, ...] = (), **arguments: Any
    ) -> bytes:
        """Call `method` with `arguments` and return the raw body, or empty bytes for `ignored_statuses`.

        The client's model classes are too slow to build for a listing of hundreds of pods.
        """
        try:
            options = {"_preload_content": False, "_request_timeout": _REQUEST_TIMEOUT_SECONDS}
            return bytes(method(namespace=self._namespace, **arguments, **options).data)
        except client.ApiException as error:
            if error.status in ignored_statuses:
                return b""
            raise _translate_api_error(error) from None
        except ConnectTimeoutError as error:  # includes a refused connection
            raise BackendError(f"cannot reach Kubernetes: {error}") from None
        except HTTPError as error:
            raise AnswerLostError(f"no response from Kubernetes: {error}") from None
        except ValueError as error:
            raise BackendError(f"the Kubernetes client rejects the request: {error}") from None

    @cached_property
    def _api(self) -> client.CoreV1Api:
        settings = client.Configuration()
        settings.retries = False  # the Butler does its own retries, and must not retry a start
        settings.connection_pool_maxsize = 4 * self.threads  # one thread pool each for start, list, stop and log calls
        try:
            if self.pool.in_cluster:
                config.load_incluster_config(settings)  # type: ignore[no-untyped-call]
            else:
                config.load_kube_config(self.pool.kubeconfig, self.pool.context, settings)  # type: ignore[no-untyped-call]
        except Exception as error:  # the loader propagates YAML, file and plug-in errors
            origin = "the pod's service account" if self.pool.in_cluster else self.pool.kubeconfig or "the kubeconfig"
            raise BackendError(f"cannot use {origin}: {error}") from None
        return client.CoreV1Api(client.ApiClient(settings))

    @cached_property
    def _namespace(self) -> str:
        """The pool's `namespace`, or else the one that kubectl would use."""
        pool = self.pool
        if pool.namespace:
            return pool.namespace
        if pool.in_cluster:
            return _SERVICE_ACCOUNT_NAMESPACE_FILE.read_text().strip()
        contexts, current = config.list_kube_config_contexts(pool.kubeconfig)  # type: ignore[no-untyped-call]
        selected = next((context for context in contexts if context["name"] == pool.context), current)
        return str(selected["context"].get("namespace") or "default")

    def _build_manifest(self, launch: Launch) -> Table:
        """Return the pod manifest for `launch`, with the pool's `pod` and `container` overrides merged in."""
        pool = self.pool
        volumes, volume_mounts = _build_volumes(pool)
        limits = _drop_empty_values({"cpu": pool.cpus, "memory": pool.memory_bytes, pool.gpu_resource: pool.gpus})
        container = {
            "image": pool.image,
            "imagePullPolicy": _PULL_POLICIES[pool.pull],
            "env": [{"name": name, "value": _escape_variables(value)} for name, value in launch.environment.items()],
            "resources": {
                "requests": {"cpu": str(pool.cpus or pool.workers)},  # the other requests default to their limits
                "limits": {name: str(amount) for name, amount in limits.items()},
            },
            "securityContext": {"allowPrivilegeEscalation": False, "seccompProfile": {"type": "RuntimeDefault"}},
            "volumeMounts": volume_mounts,
        }
        worker = {"name": _CONTAINER_NAME, "command": [_escape_variables(argument) for argument in launch.command()]}
        optional_fields = {
            "serviceAccountName": pool.service_account,
            "nodeSelector": pool.node_selector,
            "activeDeadlineSeconds": pool.time_limit_seconds,
        }
        spec = _drop_empty_values(optional_fields) | {
            "containers": [_merge_tables(container, pool.container) | worker],
            "volumes": volumes,
            "automountServiceAccountToken": False,  # tasks need no access to the API server
            "enableServiceLinks": False,  # a service named `scaler` would set SCALER_* variables
            "shareProcessNamespace": True,  # the pause container becomes PID 1, and reaps orphans
        }
        metadata = {"name": launch.group_id, "namespace": pool.namespace, "labels": self.scope.labels}
        required_fields = {"metadata": _drop_empty_values(metadata), "spec": {"restartPolicy": "Never"}}
        return _merge_tables(
            _merge_tables({"apiVersion": "v1", "kind": "Pod", "metadata": {}, "spec": spec}, pool.pod), required_fields
        )


def _translate_api_error(error: client.ApiException) -> BackendError:
    message = error.body or error.reason  # a proxy may return a body that is not JSON
    with suppress(ValueError, TypeError, KeyError):
        message = json.loads(message)["message"]
    if not error.status:  # the client reports TLS failures with no status
        return BackendError(f"cannot reach Kubernetes: {message}")
    # After a timeout or an internal error, the server may still have stored the pod.
    error_type = AnswerLostError if error.status >= 500 else BackendError
    return error_type(f"Kubernetes returned status {error.status}: {message}")


def _escape_variables(text: str) -> str:
    """Escape `text` for a command or variable, where Kubernetes expands $(NAME) and reads $$ as $."""
    return text.replace("$", "$$")


def _drop_empty_values(table: Table) -> Table:
    return {key: value for key, value in table.items() if value}


def _merge_tables(base: Table, additions: Table) -> Table:
    """Merge `additions` into `base` recursively. Lists are concatenated, and other values are replaced."""
    merged = base | additions
    for key in base.keys() & additions.keys():
        match base[key], additions[key]:
            case dict(old), dict(new):
                merged[key] = _merge_tables(old, new)
            case list(base_items), list(added_items):
                merged[key] = base_items + added_items
    return merged


def _build_volumes(pool: KubernetesPool) -> tuple[list[Table], list[Table]]:
    """Return the pod volumes and the container volume mounts for `pool`."""
    shared_memory = {"medium": "Memory", "sizeLimit": str(pool.shared_memory_bytes)}
    volumes: dict[str, Table] = {"": {"name": "shared-memory", "emptyDir": shared_memory}}
    volume_mounts: list[Table] = [{"name": "shared-memory", "mountPath": "/dev/shm"}]
    for mount in pool.parsed_mounts:
        claim, path = {"persistentVolumeClaim": {"claimName": mount.source}}, {"hostPath": {"path": mount.source}}
        volume = {"name": f"mount-{len(volumes)}"} | (claim if mount.is_volume else path)
        name = volumes.setdefault(mount.source, volume)["name"]
        volume_mounts.append({"name": name, "mountPath": mount.target, "readOnly": mount.read_only})
    return list(volumes.values()), volume_mounts


def _make_sighting(pod: Table) -> Sighting:
    """Convert the status of `pod` to a listing entry."""
    name, status = pod["metadata"]["name"], pod.get("status", {})
    phase = status.get("phase", "Pending")
    containers = [*status.get("initContainerStatuses", ()), *status.get("containerStatuses", ())]
    states = {container["name"]: container.get("state", {}) for container in containers}
    worker_termination = states.get(_CONTAINER_NAME, {}).get("terminated")  # a sidecar may keep the phase at Running

    if "deletionTimestamp" in pod["metadata"]:
        return Sighting(name, name, "ended", "the pod is being deleted")
    if worker_termination or phase in ("Succeeded", "Failed"):
        details = [
            _format_reason(status),
            *(
                [describe_exit(worker_termination["exitCode"]), _format_reason(worker_termination)]
                if worker_termination
                else ()
            ),
        ]
        failed = phase == "Failed" or (worker_termination and worker_termination["exitCode"])
        return Sighting(name, name, "failed" if failed else "ended", "; ".join(filter(None, details)))
    if phase == "Pending":
        unscheduled = [condition for condition in status.get("conditions", ()) if condition["type"] == "PodScheduled"]
        pending_details = [*unscheduled, *(state.get("waiting", {}) for state in states.values())]
        return Sighting(name, name, "starting", "; ".join(filter(None, map(_format_reason, pending_details))))
    return Sighting(name, name, "running")


def _format_reason(table: Table) -> str:
    return ": ".join(table[key] for key in ("reason", "message") if table.get(key))


BACKEND = KubernetesBackend

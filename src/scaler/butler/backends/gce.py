"""Worker groups as Google Compute Engine VMs. A stopped VM keeps its disk, so each deletes itself on exit."""

import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Annotated, Any

import msgspec
from google.api_core import exceptions
from google.api_core.retry import Retry, if_transient_error
from google.auth.exceptions import GoogleAuthError
from google.cloud import compute_v1
from google.protobuf.json_format import ParseError
from msgspec import Meta, field
from requests import RequestException

from scaler.butler.backend import LOG_TAIL_BYTES, AnswerLostError, BackendError, Sighting, State
from scaler.butler.backends._boot_script import LOG_FILE
from scaler.butler.backends._cloud import (
    DELETION_TIMEOUT_SECONDS,
    REQUEST_TIMEOUT_SECONDS,
    CloudBackend,
    CloudPool,
    merge_extra,
)
from scaler.butler.launch import Launch, quote
from scaler.butler.pool import Table, Text
from scaler.butler.scope import Scope
from scaler.transport.retry import poll_until_timeout

_STATES: dict[str, State] = {
    **dict.fromkeys(("PENDING", "PROVISIONING", "STAGING"), "starting"),
    **dict.fromkeys(("STOPPING", "STOPPED", "DEPROVISIONING", "TERMINATED", "SUSPENDING", "SUSPENDED"), "ended"),
}
# The serial port cannot be read once a VM has stopped, but a guest attribute can.
_LOG_ATTRIBUTE = "scaler/log"
# Boot time counts toward `maxRunDuration`, but not toward the script's time limit.
_BOOT_SECONDS = 120
_MAX_RUN_SECONDS = 120 * 24 * 3600
# The `wait` call blocks for up to two minutes.
_OPERATION_WAIT_TIMEOUT_SECONDS = 150
# Every call is idempotent. The SDK's default retry policy omits `insert` and `delete`, and lasts ten minutes.
_RETRY = Retry(if_transient_error, initial=0.5, timeout=10)
_CALL_OPTIONS: Table = {"retry": _RETRY, "timeout": REQUEST_TIMEOUT_SECONDS}

# A VM that fails during startup is stopped instead, which keeps its log readable.
_SHUTDOWN_SCRIPT = """\
metadata() {{ http_request --noproxy '*' --header 'Metadata-Flavor: Google' "$@"; }}
if failed_during_startup; then
    tail -c {tail_bytes} {log} | metadata --request PUT --data-binary @- {log_url}
else
    bearer="Authorization: Bearer $(metadata {token_url} | parse_access_token)"
    http_request --request DELETE --header "$bearer" {instance_url}
fi"""


class GcePool(CloudPool, kw_only=True):
    project: Text
    zone: Annotated[str, Meta(pattern=r"^[a-z0-9-]+-[a-z0-9]+$")]
    service_account: Text  # authorizes the VM to delete itself
    subnet: Text | None = None
    network_tags: list[Text] = field(default_factory=list)
    gpu_type: Text | None = None  # for machine types that come without GPUs

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.gpu_type and not self.gpus:
            raise ValueError("`gpu_type` needs `gpus`, the number of GPUs per VM")
        if (self.time_limit_seconds or 0) + _BOOT_SECONDS > _MAX_RUN_SECONDS:
            raise ValueError("`time_limit_seconds` must be under 120 days, the most that Compute Engine allows")
        for key, value in self.labels.items():
            text = key + value
            if text != text.lower() or not re.fullmatch(r"[^\W\d_][\w-]{0,62}=[\w-]{0,63}", f"{key}={value}"):
                raise ValueError(
                    f"`labels` contains {key} = {value!r}, but Compute Engine accepts only up to 63 lowercase letters, "
                    "digits, `_` and `-`, and a key must begin with a letter"
                )


class GceBackend(CloudBackend[GcePool]):
    """Manages Compute Engine VMs. The handle is the VM name, which equals the group id."""

    settings = GcePool
    spot_notice = "gce"
    max_script_bytes = 256 * 1024
    threads = 128  # each deletion blocks a thread for about a minute

    def __init__(self, pool: GcePool, scope: Scope) -> None:
        self._endpoint = (pool.endpoint or "https://compute.googleapis.com").rstrip("/")
        self._location: Table = {"project": pool.project, "zone": pool.zone}
        # A VM whose creation fails is not listed. Only its operation has the error, so it is tracked until the VM runs.
        self._insert_operations: dict[str, str] = {}
        super().__init__(pool, scope)

    def build_request(self, group_id: str, script: str) -> Table:
        pool, zone = self.pool, f"zones/{self.pool.zone}"
        disk = {
            "boot": True,
            "autoDelete": True,
            "initializeParams": {
                "sourceImage": pool.image,
                "diskSizeGb": pool.disk_gb,
                "diskType": pool.disk_type and f"{zone}/diskTypes/{pool.disk_type}",
                "labels": self.get_labels(group_id),
            },
        }
        interface = {
            "subnetwork": pool.subnet and self._get_subnet_path(pool.subnet),
            "accessConfigs": [{"type": "ONE_TO_ONE_NAT"}] if pool.public_address else None,
        }
        gpus = {"acceleratorType": f"{zone}/acceleratorTypes/{pool.gpu_type}", "acceleratorCount": pool.gpus}
        limit_seconds = pool.time_limit_seconds
        request = {
            "name": group_id,
            "labels": self.get_labels(group_id),
            "machineType": f"{zone}/machineTypes/{pool.instance_type}",
            "guestAccelerators": [gpus] if pool.gpu_type else None,
            "disks": [merge_extra(disk, pool.extra_disk, "extra_disk")],
            "networkInterfaces": [merge_extra(interface, pool.extra_network, "extra_network")],
            "tags": {"items": pool.network_tags},
            "serviceAccounts": [
                {"email": pool.service_account, "scopes": ["https://www.googleapis.com/auth/cloud-platform"]}
            ],
            "scheduling": {
                "automaticRestart": False,  # the ticket is single-use
                "provisioningModel": "SPOT" if pool.spot else None,
                "onHostMaintenance": "TERMINATE" if pool.spot or pool.gpus else None,  # neither supports live migration
                "maxRunDuration": limit_seconds and {"seconds": limit_seconds + _BOOT_SECONDS},
                "instanceTerminationAction": "DELETE" if pool.spot or limit_seconds else None,
            },
            "metadata": {
                "items": [
                    {"key": "startup-script", "value": script},
                    {"key": "enable-guest-attributes", "value": "TRUE"},
                ]
            },
        }
        return merge_extra(request, pool.extra, "extra")

    def validate_request(self, request: Table) -> None:
        try:
            _parse_instance(request)
        except ParseError as error:
            raise ValueError(f"Compute Engine would reject the request: {str(error).splitlines()[0]}") from None

    def build_shutdown_script(self, group_id: str) -> str:
        metadata = f"{self.metadata_url}/computeMetadata/v1/instance"
        zone = f"{self._endpoint}/compute/v1/projects/{self.pool.project}/zones/{self.pool.zone}"
        return _SHUTDOWN_SCRIPT.format(
            tail_bytes=LOG_TAIL_BYTES,
            log=LOG_FILE,
            log_url=quote(f"{metadata}/guest-attributes/{_LOG_ATTRIBUTE}"),
            token_url=quote(f"{metadata}/service-accounts/default/token"),
            instance_url=quote(f"{zone}/instances/{group_id}"),
        )

    def start_group(self, launch: Launch) -> str:
        request = {
            **self._location,
            "instance_resource": _parse_instance(self.build_request(launch.group_id, self.build_script(launch))),
            "request_id": str(uuid.uuid5(uuid.NAMESPACE_URL, launch.group_id)),
        }
        with _translate_errors(), suppress(exceptions.Conflict):  # the VM already exists
            self._insert_operations[launch.group_id] = self._instances.insert_unary(request, **_CALL_OPTIONS).name
        return launch.group_id

    def list_groups(self) -> list[Sighting]:
        insert_operations = dict(self._insert_operations)
        query = " ".join(f'(labels.{key} = "{value}")' for key, value in self.scope.labels.items())
        with _translate_errors():
            pages = self._instances.list({**self._location, "filter": query}, **_CALL_OPTIONS)
            sightings = {instance.name: _make_sighting(instance) for instance in pages}
            for name, operation in insert_operations.items():
                if name not in sightings or sightings[name].state == "ended":
                    sightings |= self._poll_insert_operation(name, operation)
                elif sightings[name].state == "running":
                    self._insert_operations.pop(name, None)
        return list(sightings.values())

    def stop_group(self, group_id: str, handle: str) -> None:
        with _translate_errors(), suppress(exceptions.NotFound):
            request = {**self._location, "instance": handle, "request_id": str(uuid.uuid4())}
            operation = self._instances.delete_unary(request, **_CALL_OPTIONS)
            for _ in poll_until_timeout(DELETION_TIMEOUT_SECONDS, interval_seconds=0):
                if operation.status != compute_v1.Operation.Status.DONE:
                    request = {**self._location, "operation": operation.name}
                    operation = self._operations.wait(request, retry=_RETRY, timeout=_OPERATION_WAIT_TIMEOUT_SECONDS)
                if operation.status == compute_v1.Operation.Status.DONE:
                    break
            else:
                raise AnswerLostError(f"{handle} is still being deleted after {DELETION_TIMEOUT_SECONDS} s")
            if operation.error.errors and operation.http_error_status_code != 404:
                raise BackendError(_format_operation_errors(operation))
        self._insert_operations.pop(group_id, None)

    def read_log(self, group_id: str, handle: str) -> str:
        request = {**self._location, "instance": handle, "variable_key": _LOG_ATTRIBUTE}
        with _translate_errors(), suppress(exceptions.NotFound):
            return str(self._instances.get_guest_attributes(request, **_CALL_OPTIONS).variable_value)
        return ""

    def _poll_insert_operation(self, name: str, operation_name: str) -> dict[str, Sighting]:
        """Return a listing entry for the VM `name` if its insert operation `operation_name` is pending or failed."""
        with suppress(exceptions.NotFound):  # completed operations expire
            operation = self._operations.get({**self._location, "operation": operation_name}, **_CALL_OPTIONS)
            if operation.status != compute_v1.Operation.Status.DONE:
                return {name: Sighting(name, name, "starting", f"its creation is {operation.status.name}")}
            if operation.error.errors:
                return {name: Sighting(name, name, "failed", _format_operation_errors(operation))}
        self._insert_operations.pop(name, None)
        return {}

    def _get_subnet_path(self, subnet: str) -> str:
        return subnet if "/" in subnet else f"regions/{self.pool.zone.rpartition('-')[0]}/subnetworks/{subnet}"

    @cached_property
    def _instances(self) -> Any:
        return compute_v1.InstancesClient(client_options={"api_endpoint": self._endpoint})

    @cached_property
    def _operations(self) -> Any:
        return compute_v1.ZoneOperationsClient(client_options={"api_endpoint": self._endpoint})


def _parse_instance(request: Table) -> Any:
    return compute_v1.Instance.from_json(msgspec.json.encode(request))


def _make_sighting(instance: compute_v1.Instance) -> Sighting:
    state = _STATES.get(instance.status, "running")
    message = "" if state == "running" else f"the VM is {instance.status}: {instance.status_message}".removesuffix(": ")
    return Sighting(instance.name, instance.name, state, message)


def _format_operation_errors(operation: compute_v1.Operation) -> str:
    return "; ".join(f"{error.code}: {error.message}" for error in operation.error.errors)


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert SDK exceptions to `BackendError`, or to `AnswerLostError` if the call may have taken effect."""
    try:
        yield
    except (exceptions.ClientError, GoogleAuthError) as error:
        raise BackendError(str(error)) from None
    except (exceptions.GoogleAPIError, RequestException) as error:
        raise AnswerLostError(str(error)) from None


BACKEND = GceBackend

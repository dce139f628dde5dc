"""Worker groups as Azure VMs. A VM that is only powered off is still billed, so each deletes itself on exit."""

import base64
import urllib.parse
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import msgspec
from azure.core.exceptions import AzureError, ClientAuthenticationError, HttpResponseError, ResourceNotFoundError
from azure.identity import DefaultAzureCredential
from azure.mgmt.compute import ComputeManagementClient
from azure.mgmt.compute.models import VirtualMachine

from scaler.butler.backend import AnswerLostError, BackendError, Sighting, State
from scaler.butler.backends._boot_script import RUN_ON_EVERY_BOOT, extract_group_log
from scaler.butler.backends._cloud import (
    DELETION_TIMEOUT_SECONDS,
    REQUEST_TIMEOUT_SECONDS,
    CloudBackend,
    CloudPool,
    merge_extra,
)
from scaler.butler.launch import Launch, quote
from scaler.butler.pool import Table, Text

_ADMIN_USERNAME = "scaler"
_ENDED_POWER_STATES = ("stopping", "stopped", "deallocating", "deallocated")

# A VM that fails during startup is deallocated instead, which keeps its log readable. Ephemeral disks prevent that.
_SHUTDOWN_SCRIPT = """\
bearer="Authorization: Bearer $(http_request --noproxy '*' --header 'Metadata: true' {token_url} | parse_access_token)"
if ! failed_during_startup || ! http_request --header "$bearer" --data '' {deallocate_url}; then
    http_request --header "$bearer" --request DELETE {machine_url}
fi"""


class AzurePool(CloudPool, kw_only=True):
    subscription: Text
    resource_group: Text
    region: Text
    subnet: Text
    identity: Text  # a user-assigned identity, which authorizes the VM to delete itself
    ssh_public_key: Text  # Azure requires a login method for every VM
    security_group: Text | None = None
    zone: Text | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for key in ("subnet", "identity", "security_group"):
            if (value := getattr(self, key)) and not value.lower().startswith("/subscriptions/"):
                raise ValueError(f"`{key}` must be a full resource id, starting with /subscriptions/, not {value!r}")
        _parse_image_reference(self.image)


class AzureBackend(CloudBackend[AzurePool]):
    """Manages Azure VMs. The handle is the VM name, which equals the group id."""

    settings = AzurePool
    spot_notice = "azure"
    max_script_bytes = 65_535
    on_boot = RUN_ON_EVERY_BOOT
    threads = 128  # each deletion blocks a thread for about a minute

    def build_request(self, group_id: str, script: str) -> Table:
        pool = self.pool
        disk = {
            "createOption": "FromImage",
            "deleteOption": "Delete",
            "diskSizeGB": pool.disk_gb,
            "managedDisk": pool.disk_type and {"storageAccountType": pool.disk_type},
        }
        key = {"path": f"/home/{_ADMIN_USERNAME}/.ssh/authorized_keys", "keyData": pool.ssh_public_key}
        properties = {
            "hardwareProfile": {"vmSize": pool.instance_type},
            "priority": "Spot" if pool.spot else None,
            "evictionPolicy": "Delete" if pool.spot else None,
            "storageProfile": {
                "imageReference": _parse_image_reference(pool.image),
                "osDisk": merge_extra(disk, pool.extra_disk, "extra_disk"),
            },
            "networkProfile": {
                "networkApiVersion": "2022-11-01",
                "networkInterfaceConfigurations": [self._build_network_interface(group_id)],
            },
            "osProfile": {
                "computerName": group_id,
                "adminUsername": _ADMIN_USERNAME,
                "linuxConfiguration": {"disablePasswordAuthentication": True, "ssh": {"publicKeys": [key]}},
                "customData": script,
            },
            "diagnosticsProfile": {"bootDiagnostics": {"enabled": True}},
        }
        request = {
            "location": pool.region,
            "zones": pool.zone and [pool.zone],
            "tags": self.get_labels(group_id),
            "identity": {"type": "UserAssigned", "userAssignedIdentities": {pool.identity: {}}},
            "properties": properties,
        }
        return merge_extra(request, pool.extra, "extra")

    def build_shutdown_script(self, group_id: str) -> str:
        query = {"api-version": "2018-02-01", "resource": f"{self._endpoint}/", "msi_res_id": self.pool.identity}
        machine = self._endpoint + urllib.parse.quote(self._get_resource_id(group_id))
        return _SHUTDOWN_SCRIPT.format(
            token_url=quote(f"{self.metadata_url}/metadata/identity/oauth2/token?{urllib.parse.urlencode(query)}"),
            deallocate_url=quote(f"{machine}/deallocate?api-version=2024-07-01"),
            machine_url=quote(f"{machine}?api-version=2024-07-01"),
        )

    def start_group(self, launch: Launch) -> str:
        request = self.build_request(launch.group_id, base64.b64encode(self.build_script(launch).encode()).decode())
        with _translate_errors():
            # Creation is idempotent by name. A VM that fails to provision stays listed, with the error.
            self._virtual_machines.begin_create_or_update(
                self.pool.resource_group, launch.group_id, msgspec.json.encode(request), polling=False
            )
        return launch.group_id

    def list_groups(self) -> Iterator[Sighting]:
        with _translate_errors():
            # Only the subscription-wide listing includes power states.
            for machine in self._virtual_machines.list_all(status_only="true"):
                if machine.id.lower() == self._get_resource_id(machine.name).lower():
                    yield _make_sighting(machine)

    def stop_group(self, group_id: str, handle: str) -> None:
        with _translate_errors(), suppress(ResourceNotFoundError):
            deletion = self._virtual_machines.begin_delete(self.pool.resource_group, handle)
            deletion.wait(DELETION_TIMEOUT_SECONDS)
            if not deletion.done():
                raise AnswerLostError(f"{handle} is still being deleted after {DELETION_TIMEOUT_SECONDS} s")

    def read_log(self, group_id: str, handle: str) -> str:
        with _translate_errors(), suppress(ResourceNotFoundError):
            diagnostics = self._virtual_machines.retrieve_boot_diagnostics_data(
                self.pool.resource_group, handle, sas_uri_expiration_time_in_minutes=5
            )
            with urllib.request.urlopen(
                diagnostics.serial_console_log_blob_uri, timeout=REQUEST_TIMEOUT_SECONDS
            ) as blob:
                console: str = blob.read().rstrip(b"\0").decode(errors="replace")
            return extract_group_log(console) or console
        return ""

    def _build_network_interface(self, group_id: str) -> Table:
        """Return the interface configuration for `group_id`. It is part of the VM request, so it cannot be orphaned."""
        pool = self.pool
        address: Table = {"primary": True, "subnet": {"id": pool.subnet}}
        if pool.public_address:
            address["publicIPAddressConfiguration"] = {
                "name": group_id,
                "sku": {"name": "Standard"},
                "properties": {"deleteOption": "Delete", "publicIPAllocationMethod": "Static"},
            }
        interface = {
            "primary": True,
            "deleteOption": "Delete",
            "networkSecurityGroup": pool.security_group and {"id": pool.security_group},
            "ipConfigurations": [{"name": "primary", "properties": address}],
        }
        return {"name": group_id, "properties": merge_extra(interface, pool.extra_network, "extra_network")}

    def _get_resource_id(self, name: str) -> str:
        group = f"/subscriptions/{self.pool.subscription}/resourceGroups/{self.pool.resource_group}"
        return f"{group}/providers/Microsoft.Compute/virtualMachines/{name}"

    @property
    def _endpoint(self) -> str:
        return (self.pool.endpoint or "https://management.azure.com").rstrip("/")

    @cached_property
    def _virtual_machines(self) -> Any:
        return ComputeManagementClient(
            DefaultAzureCredential(),
            self.pool.subscription,
            base_url=self._endpoint,
            credential_scopes=[f"{self._endpoint}/.default"],
            connection_timeout=REQUEST_TIMEOUT_SECONDS,
            read_timeout=REQUEST_TIMEOUT_SECONDS,
            polling_interval=5,
        ).virtual_machines


def _parse_image_reference(image: str) -> Table:
    for prefix, key in (
        ("/subscriptions/", "id"),
        ("/sharedgalleries/", "sharedGalleryImageId"),
        ("/communitygalleries/", "communityGalleryImageId"),
    ):
        if image.lower().startswith(prefix):
            return {key: image}
    if image.count(":") != 3:
        raise ValueError(f"`image` must be PUBLISHER:OFFER:SKU:VERSION or an image's id, not {image!r}")
    return dict(zip(("publisher", "offer", "sku", "version"), image.split(":"), strict=True))


def _make_sighting(machine: VirtualMachine) -> Sighting:
    view = machine.properties and machine.properties.instance_view
    statuses = (view and view.statuses) or []
    # Codes are like `PowerState/running` and `ProvisioningState/failed/AllocationFailed`.
    codes = dict(status.code.lower().split("/")[:2] for status in statuses if status.code and "/" in status.code)
    provisioning, power = codes.get("provisioningstate"), codes.get("powerstate")
    state: State = "running"
    if provisioning == "creating":
        state = "starting"
    elif provisioning == "failed" and power != "running":  # a failed extension marks a working VM as failed too
        state = "failed"
    elif provisioning == "deleting" or power in _ENDED_POWER_STATES:
        state = "ended"
    message = "; ".join(f"{status.code}: {status.message or status.display_status}" for status in statuses)
    name = str(machine.name)
    return Sighting(name, name, state, "" if state == "running" else message)


@contextmanager
def _translate_errors() -> Iterator[None]:
    """Convert SDK exceptions to `BackendError`, or to `AnswerLostError` if the call may have taken effect."""
    try:
        yield
    except ClientAuthenticationError as error:
        raise BackendError(str(error)) from None
    except HttpResponseError as error:
        # PropertyChangeNotAllowed means that a previous Butler process created this VM with a different ticket.
        already_exists = error.error is not None and error.error.code == "PropertyChangeNotAllowed"
        is_inconclusive = already_exists or (error.status_code or 500) >= 500
        raise (AnswerLostError if is_inconclusive else BackendError)(str(error)) from None
    except AzureError as error:
        raise AnswerLostError(str(error)) from None


BACKEND = AzureBackend

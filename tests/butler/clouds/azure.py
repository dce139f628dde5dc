"""A fake of the subset of Azure's Compute API and metadata service that the back end and its VMs use."""

import base64
import json
import subprocess
import time
from types import SimpleNamespace

from tests.butler.clouds.fake_cloud import (
    BUTLER_ACCESS_TOKEN,
    MACHINE_ACCESS_TOKEN,
    MACHINE_HEADER,
    Cloud,
    Machine,
    Response,
    get_page,
    has_access_token,
)

SUBSCRIPTION = "/subscriptions/00000000-0000-0000-0000-000000000001"
RESOURCE_GROUP = f"{SUBSCRIPTION}/resourceGroups/workers"
MACHINES = "/providers/Microsoft.Compute/virtualMachines"
ALLOCATION_FAILED = "Allocation failed. We do not have sufficient capacity for the requested VM size in this region."
STATUSES = {
    "creating": {"ProvisioningState/creating": "Creating", "PowerState/stopped": "VM stopped"},
    "running": {"ProvisioningState/succeeded": "Provisioning succeeded", "PowerState/running": "VM running"},
    "stopped": {"ProvisioningState/succeeded": "Provisioning succeeded", "PowerState/stopped": "VM stopped"},
    "deallocated": {"ProvisioningState/succeeded": "Provisioning succeeded", "PowerState/deallocated": "Deallocated"},
    "failed": {"ProvisioningState/failed/AllocationFailed": "Provisioning failed"},
    "extension failed": {"ProvisioningState/failed": "Provisioning failed", "PowerState/running": "VM running"},
    "deleting": {"ProvisioningState/deleting": "Deleting", "PowerState/running": "VM running"},
}


def make_error_response(status, code, message):
    return Response(status, {"error": {"code": code, "message": message}})


class Azure(Cloud):
    rejection = ({"instance_type": "Imaginary"}, "The value Imaginary provided for the VM size is not valid.")
    pending_message = "Creating"
    capacity_message = f"AllocationFailed: {ALLOCATION_FAILED}"

    def __init__(self, directory):
        # The SDK sends its token only over TLS.
        self.certificate = directory / "azure.pem"
        key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-keyout", "-"]
        name = ["-subj", "/CN=fake", "-addext", "subjectAltName=IP:127.0.0.1"]
        openssl_result = subprocess.run(["openssl", "req", "-x509", *key, *name], capture_output=True, check=True)
        self.certificate.write_bytes(openssl_result.stdout)
        super().__init__()
        self.attached_resources = {}  # per disk, interface or address: its VM's name and its `deleteOption`
        self.deletions = {}  # the status of each VM's delete operation
        self.fails_deletions = False
        self.unrelated_machines = []  # VMs in another resource group

    def get_pool_settings(self):
        return {
            "backend": "azure",
            "subscription": SUBSCRIPTION.rpartition("/")[2],
            "resource_group": "workers",
            "region": "westeurope",
            "instance_type": "Standard_D2s_v5",
            "image": "Debian:debian-12:12-gen2:latest",
            "subnet": f"{RESOURCE_GROUP}/providers/Microsoft.Network/virtualNetworks/main/subnets/workers",
            "identity": f"{RESOURCE_GROUP}/providers/Microsoft.ManagedIdentity/userAssignedIdentities/worker",
            "ssh_public_key": "ssh-ed25519 AAAA",
            "public_address": True,
            "endpoint": self.api.url,
            "metadata_url": self.metadata.url,
        }

    def set_dummy_credentials(self, monkeypatch):
        from azure.core.credentials import AccessToken

        credential = SimpleNamespace(get_token=lambda *_, **__: AccessToken(BUTLER_ACCESS_TOKEN, time.time() + 3600))
        monkeypatch.setattr("scaler.butler.backends.azure.DefaultAzureCredential", lambda: credential)
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(self.certificate))

    def respond(self, request):
        if not has_access_token(request):
            return make_error_response(401, "InvalidAuthenticationToken", "The access token is invalid.")
        if "api-version" not in request.query:
            return make_error_response(
                400, "MissingApiVersionParameter", "The api-version query parameter is required."
            )
        if request.path == SUBSCRIPTION + MACHINES:
            return self._list_machines(request)
        match request.method, request.path.removeprefix(RESOURCE_GROUP + MACHINES).split("/")[1:]:
            case "PUT", [name]:
                return self.maybe_drop_response(self._create_machine(name, json.loads(request.body)))
            case "DELETE", [name] if name in self.machines:
                self.machines[name].state, self.deletions[name] = "deleting", "Accepted"
                operation = f"{self.api.url}/operations/{name}?api-version=2024-07-01"
                return Response(202, headers=[("Azure-AsyncOperation", operation), ("retry-after-ms", "10")])
            case "DELETE", [_]:
                return Response(204)
            case "GET", ["operations", name]:
                self.advance_operations()
                failure = {"error": {"code": "InternalError", "message": "Internal error. Please try again."}}
                status = self.deletions[name]
                body = {"status": status} | (failure if status == "Failed" else {})
                return Response(200, body, [("retry-after-ms", "10")])
            case "POST", [name, "deallocate"] if name in self.machines:
                self.machines[name].state = "deallocated"
                return Response(202)
            case "POST", [name, "retrieveBootDiagnosticsData"] if name in self.machines:
                if not self.machines[name].request["properties"]["diagnosticsProfile"]["bootDiagnostics"]["enabled"]:
                    return make_error_response(409, "OperationNotAllowed", "Boot diagnostics is not enabled.")
                return Response(200, {"serialConsoleLogBlobUri": f"{self.metadata.url}/blobs/{name}"})
        return make_error_response(404, "ResourceNotFound", f"The resource '{request.path}' was not found.")

    def respond_as_metadata(self, request):
        if request.path.startswith("/blobs/") and (machine := self.machines.get(request.path.removeprefix("/blobs/"))):
            return Response(200, machine.console.encode() + bytes(512))  # a page blob is padded
        if request.headers["Metadata"] != "true" or "api-version" not in request.query:
            return Response(400, {"error": "Bad request."})
        name = request.headers[MACHINE_HEADER] or next(iter(self.machines), "this-vm")
        match request.path.removeprefix("/metadata/"):
            case "scheduledevents":
                events = [("Freeze", name), ("Preempt", "a-neighbour"), *[("Preempt", name)] * self.has_spot_notice]
                events = [{"EventType": kind, "Resources": [target]} for kind, target in events]
                return Response(200, {"DocumentIncarnation": len(events), "Events": events})
            case "instance/compute/name" if request.query.get("format") == "text":
                return Response(200, name)
            case "identity/oauth2/token" if name in self.machines and request.query["resource"] == f"{self.api.url}/":
                if request.query["msi_res_id"] in self.machines[name].request["identity"]["userAssignedIdentities"]:
                    return Response(200, {"access_token": MACHINE_ACCESS_TOKEN, "token_type": "Bearer"})
        return Response(404)

    def advance_operations(self):
        for machine in self.machines.values():
            if machine.state == "creating" and not self.keeps_starts_pending:
                machine.state = "running" if self.has_capacity else "failed"
        for name, status in self.deletions.items():
            if status == "Accepted":
                self.deletions[name] = "InProgress"
            elif status == "InProgress" and self.fails_deletions:
                self.deletions[name], self.machines[name].state = "Failed", "stopped"
            elif status == "InProgress":
                self.deletions[name] = "Succeeded"
                del self.machines[name]
                self.attached_resources = {
                    resource: ownership
                    for resource, ownership in self.attached_resources.items()
                    if ownership != (name, "Delete")
                }

    def list_resources(self):
        return [*self.machines, *self.attached_resources]

    def _create_machine(self, name, machine):
        properties = machine["properties"]
        size, script = properties["hardwareProfile"]["vmSize"], properties["osProfile"]["customData"]
        if size != "Standard_D2s_v5":
            return make_error_response(
                400, "InvalidParameter", f"The value {size} provided for the VM size is not valid."
            )
        if name in self.machines:
            if self.machines[name].request["properties"]["osProfile"]["customData"] != script:
                return make_error_response(
                    409, "PropertyChangeNotAllowed", "Changing property 'customData' is not allowed."
                )
            return Response(200, self._describe_machine(self.machines[name]))
        self.machines[name] = Machine(name, machine, base64.b64decode(script, validate=True).decode())
        attached_resources = {"disk": properties["storageProfile"]["osDisk"]}
        for interface in properties["networkProfile"]["networkInterfaceConfigurations"]:
            attached_resources["interface"] = interface["properties"]
            if address := interface["properties"]["ipConfigurations"][0]["properties"].get(
                "publicIPAddressConfiguration"
            ):
                attached_resources["address"] = address["properties"]
        self.attached_resources |= {
            f"{kind} {name}": (name, resource.get("deleteOption", "Detach"))
            for kind, resource in attached_resources.items()
        }
        return Response(201, self._describe_machine(self.machines[name]))

    def _list_machines(self, request):
        if self.is_down:
            return make_error_response(503, "ServiceUnavailable", "The service is unavailable.")
        has_statuses = request.query.get("statusOnly") == "true"
        machines = [self._describe_machine(machine, has_statuses) for machine in self.machines.values()]
        page, next_start = get_page([*self.unrelated_machines, *machines], request.query.get("$skiptoken", 0))
        query = "&".join(f"{key}={value}" for key, value in (request.query | {"$skiptoken": next_start}).items())
        return Response(200, {"value": page, "nextLink": next_start and f"{self.api.url}{request.path}?{query}"})

    def _describe_machine(self, machine, has_statuses=False):
        statuses = [{"code": code, "displayStatus": message} for code, message in STATUSES[machine.state].items()]
        if machine.state == "failed":
            statuses[0]["message"] = ALLOCATION_FAILED
        return {
            "name": machine.name,
            # Listings return the resource group in uppercase.
            "id": f"{SUBSCRIPTION}/resourceGroups/WORKERS{MACHINES}/{machine.name}",
            "location": machine.request["location"],
            "properties": {"instanceView": {"statuses": statuses}} if has_statuses else {},
        }

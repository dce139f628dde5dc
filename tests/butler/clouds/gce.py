"""A fake of the subset of Compute Engine's v1 API and metadata server that the back end and its VMs use."""

import json
import re
import uuid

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

ZONE_PATH = "/compute/v1/projects/example/zones/us-central1-a/"
STATUSES = {"creating": "PROVISIONING", "running": "RUNNING", "stopped": "TERMINATED", "deleting": "STOPPING"}


def make_error_response(status, reason, message):
    return Response(status, {"error": {"code": status, "message": message, "errors": [{"reason": reason}]}})


def make_not_found_response(request):
    return make_error_response(404, "notFound", f"The resource '{request.path}' was not found")


class Gce(Cloud):
    rejection = ({"instance_type": "imaginary"}, "Invalid value for field 'resource.machineType'")
    pending_message = "PROVISIONING"
    capacity_message = "ZONE_RESOURCE_POOL_EXHAUSTED: The zone does not have enough resources available"

    def __init__(self):
        super().__init__()
        self.operations = {}  # by request id
        self.disks = set()
        self.fails_deletions = False

    def get_pool_settings(self):
        return {
            "backend": "gce",
            "project": "example",
            "zone": "us-central1-a",
            "instance_type": "e2-standard-2",
            "image": "projects/debian-cloud/global/images/family/debian-12",
            "service_account": "worker@example.invalid",
            "endpoint": self.api.url,
            "metadata_url": self.metadata.url,
        }

    def set_dummy_credentials(self, monkeypatch):
        from google.oauth2.credentials import Credentials

        monkeypatch.setattr("google.auth.default", lambda **_: (Credentials(BUTLER_ACCESS_TOKEN), None))

    def respond(self, request):
        if not has_access_token(request):
            return make_error_response(401, "authError", "Request had invalid authentication credentials.")
        match request.method, request.path.removeprefix(ZONE_PATH).split("/"):
            case "POST", ["instances"]:
                return self.maybe_drop_response(self._insert_instance(request))
            case "GET", ["instances"]:
                return self._list_machines(request)
            case "DELETE", ["instances", name] if name in self.machines:
                self.machines[name].state = "deleting"
                return self._begin_operation("delete", name, request)
            case "GET", ["instances", name, "getGuestAttributes"] if name in self.machines:
                if value := self.machines[name].attributes.get(request.query["variableKey"]):
                    return Response(200, {"variableValue": value})
            case ("GET", ["operations", name]) | ("POST", ["operations", name, "wait"]):
                if request.method == "POST":
                    self.advance_operations()  # one step only: `wait` may return before completion
                return Response(200, self.operations[name.removeprefix("operation-")])
        return make_not_found_response(request)

    def respond_as_metadata(self, request):
        if request.headers["Metadata-Flavor"] != "Google":
            return Response(403, "Missing Metadata-Flavor:Google header.")
        machine = self.machines.get(request.headers[MACHINE_HEADER])
        match request.method, request.path.removeprefix("/computeMetadata/v1/instance/").split("/"):
            case "GET", ["preempted"]:
                return Response(200, "TRUE" if self.has_spot_notice else "FALSE")
            case "GET", ["service-accounts", "default", "token"] if machine and machine.request["serviceAccounts"]:
                return Response(200, {"access_token": MACHINE_ACCESS_TOKEN, "expires_in": 3599, "token_type": "Bearer"})
            case "PUT", ["guest-attributes", namespace, key] if machine:
                if get_metadata(machine.request).get("enable-guest-attributes") != "TRUE":
                    return Response(403, "Guest attributes endpoint access is disabled.")
                machine.attributes[f"{namespace}/{key}"] = request.body.decode(errors="replace")
                return Response(200)
        return Response(404)

    def advance_operations(self):
        for operation in self.operations.values():
            machine = self.machines.get(operation["targetLink"])
            is_insert = operation["operationType"] == "insert"
            if operation["status"] == "PENDING":
                operation["status"] = "RUNNING"
            elif operation["status"] == "RUNNING" and not (is_insert and self.keeps_starts_pending):
                operation["status"] = "DONE"
                if machine and is_insert and machine.state == "creating":
                    self._finish_insert(operation, machine)
                elif machine and not is_insert:
                    self._finish_delete(operation, machine)

    def list_resources(self):
        return [*self.machines, *(f"disk {name}" for name in self.disks)]

    def _insert_instance(self, request):
        if request.query.get("requestId") in self.operations:
            return Response(200, self.operations[request.query["requestId"]])
        instance = json.loads(request.body)
        name = instance["name"]
        if not re.fullmatch("[a-z]([-a-z0-9]{0,61}[a-z0-9])?", name):
            return make_error_response(400, "invalid", f"Invalid value for field 'resource.name': '{name}'")
        if not all(re.fullmatch("[a-z0-9_-]{0,63}", text) for label in instance["labels"].items() for text in label):
            return make_error_response(400, "invalid", "Invalid value for field 'resource.labels'")
        if not instance["machineType"].endswith("/machineTypes/e2-standard-2"):
            return make_error_response(400, "invalid", f"{self.rejection[1]}: '{instance['machineType']}'")
        if name in self.machines:
            return make_error_response(409, "alreadyExists", f"The resource '{name}' already exists")
        self.machines[name] = Machine(name, instance, get_metadata(instance)["startup-script"])
        return self._begin_operation("insert", name, request)

    def _list_machines(self, request):
        if self.is_down:
            return make_error_response(503, "backendError", "The service is currently unavailable.")
        labels = dict(re.findall(r'\(labels\.([\w-]+) = "([\w-]*)"\)', request.query.get("filter", "")))
        machines = [item for item in self.machines.values() if item.request["labels"].items() >= labels.items()]
        page, next_start = get_page(machines, request.query.get("pageToken", 0))
        fields = {
            "items": [machine.request | {"status": STATUSES[machine.state]} for machine in page],
            "nextPageToken": next_start,
        }
        return Response(200, {"kind": "compute#instanceList"} | {key: value for key, value in fields.items() if value})

    def _begin_operation(self, kind, name, request):
        request_id = str(uuid.UUID(request.query.get("requestId") or uuid.uuid4().hex))
        operation = {"name": f"operation-{request_id}", "operationType": kind, "targetLink": name, "status": "PENDING"}
        return Response(200, self.operations.setdefault(request_id, operation))

    def _finish_insert(self, operation, machine):
        if self.has_capacity:
            machine.state = "running"
            self.disks.add(machine.name)
        else:
            del self.machines[machine.name]
            fail_operation(operation, *self.capacity_message.split(": "))

    def _finish_delete(self, operation, machine):
        if self.fails_deletions:
            machine.state = "stopped"
            fail_operation(operation, "INTERNAL_ERROR", "Internal error. Please try again.")
            return
        del self.machines[machine.name]
        if all(disk.get("autoDelete") for disk in machine.request["disks"]):
            self.disks.discard(machine.name)


def fail_operation(operation, code, message):
    operation |= {"httpErrorStatusCode": 503, "error": {"errors": [{"code": code, "message": message}]}}


def get_metadata(instance):
    return {item["key"]: item["value"] for item in instance["metadata"]["items"]}

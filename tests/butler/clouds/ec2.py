"""A fake EC2: moto, behind a proxy that adds the features that moto lacks.

Those are client tokens, capacity errors, repeated termination, power-off from the guest, console output and the
metadata service. The IP addresses that moto assigns to instances are never used.
"""

import base64
import http.client
import os
import re
import subprocess
import sys
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

from tests.butler.clouds.fake_cloud import Cloud, Machine, Response
from tests.butler.support import is_listening
from tests.support import get_free_port, wait_until

REGION = "eu-west-1"
METADATA_TOKEN = "a-session-token"
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "testing", "AWS_SECRET_ACCESS_KEY": "testing", "AWS_EC2_METADATA_DISABLED": "true"}


class Moto:
    def __init__(self, url):
        import boto3

        self.url = url
        self.client = boto3.client(
            "ec2", REGION, endpoint_url=url, aws_access_key_id="testing", aws_secret_access_key="testing"
        )
        self.image = self.client.register_image(Name="worker", RootDeviceName="/dev/sda1")["ImageId"]
        self.subnet = self.client.describe_subnets()["Subnets"][0]["SubnetId"]


@contextmanager
def run_moto():
    port = get_free_port()
    with subprocess.Popen(
        [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)],
        env=os.environ | CREDENTIALS | {"MOTO_EC2_LOAD_DEFAULT_AMIS": "false"},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    ) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_listening(port), 60)
            assert server.poll() is None, "moto did not start"
            yield Moto(f"http://127.0.0.1:{port}")
        finally:
            server.kill()


def make_error_response(status, code, message):
    details = f"<Error><Code>{code}</Code><Message>{message}</Message></Error>"
    return Response(status, f"<Response><Errors>{details}</Errors><RequestID>1</RequestID></Response>")


class Ec2(Cloud):
    rejection = ({"image": "ami-00000000000000000"}, "InvalidAMIID.NotFound")
    pending_message = "pending"
    capacity_message = "InsufficientInstanceCapacity"

    def __init__(self, moto):
        super().__init__()
        self.moto = moto  # None if only the metadata service is needed
        self.instance_ids = {}
        self.launches = {}  # by client token
        self.powered_off = {}  # by instance id: successive console outputs, of which the first is empty

    def get_pool_settings(self):
        return {
            "backend": "ec2",
            "region": REGION,
            "instance_type": "m5.large",
            "image": self.moto.image,
            "subnet": self.moto.subnet,
            "endpoint": self.api.url,
            "metadata_url": self.metadata.url,
        }

    def set_dummy_credentials(self, monkeypatch):
        for name, value in (CREDENTIALS | {"AWS_CONFIG_FILE": os.devnull}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.delenv("AWS_PROFILE", raising=False)
        monkeypatch.setattr("scaler.butler.backends.ec2._CONSOLE_POLL_SECONDS", 0.05)

    def respond(self, request):
        form = dict(parse_qsl(request.body.decode()))
        match form["Action"]:
            case "RunInstances":
                return self.maybe_drop_response(self._run_instances(request, form))
            case "DescribeInstances" if self.is_down:
                return make_error_response(503, "Unavailable", "The server is overloaded and can't handle the request.")
            case "DescribeInstances":
                status, listing, _ = self._forward_to_moto(request)
                if self.keeps_starts_pending:
                    listing = listing.replace("<name>running</name>", "<name>pending</name>")
                if self.powered_off:
                    listing = listing.replace("Client.UserInitiatedShutdown", "Client.InstanceInitiatedShutdown")
                return Response(status, listing)
            case "GetConsoleOutput":
                consoles = self.powered_off.get(form["InstanceId"], [""])
                output = base64.b64encode((consoles.pop(0) if consoles[1:] else consoles[0]).encode()).decode()
                return Response(200, f"<GetConsoleOutputResponse><output>{output}</output></GetConsoleOutputResponse>")
            case "TerminateInstances" if form["InstanceId.1"] in self.instance_ids:
                if not self.machines.pop(self.instance_ids[form["InstanceId.1"]], None):
                    # Moto would fail on the deleted network interface.
                    return Response(200, "<TerminateInstancesResponse/>")
        return self._forward_to_moto(request)

    def respond_as_metadata(self, request):
        if (request.method, request.path) == ("PUT", "/latest/api/token"):
            has_lifetime = request.headers["X-aws-ec2-metadata-token-ttl-seconds"]
            return Response(200, METADATA_TOKEN) if has_lifetime else Response(400)
        if request.headers["X-aws-ec2-metadata-token"] != METADATA_TOKEN:
            return Response(401)
        if request.path == "/latest/meta-data/spot/instance-action" and self.has_spot_notice:
            return Response(200, {"action": "terminate", "time": "2027-01-01T08:22:00Z"})
        return Response(404)

    def advance_operations(self):
        for machine in self.machines.values():
            if machine.state == "creating" and not self.keeps_starts_pending:
                machine.state = "running"

    def on_power_off(self, machine):
        client, instance_id = self.moto.client, machine.attributes["id"]
        self.powered_off[instance_id] = ["", machine.console]
        if machine.request.get("InstanceInitiatedShutdownBehavior") == "terminate":
            client.terminate_instances(InstanceIds=[instance_id])
            del self.machines[machine.name]
        else:
            client.stop_instances(InstanceIds=[instance_id])
            machine.state = "stopped"

    def list_resources(self):
        client = self.moto.client
        instances = [item for batch in client.describe_instances()["Reservations"] for item in batch["Instances"]]
        alive = [item["InstanceId"] for item in instances if item["State"]["Name"] != "terminated"]
        volumes = [volume["VolumeId"] for volume in client.describe_volumes()["Volumes"]]
        interfaces = [
            interface["NetworkInterfaceId"] for interface in client.describe_network_interfaces()["NetworkInterfaces"]
        ]
        return [*alive, *volumes, *interfaces]

    def _run_instances(self, request, form):
        if previous_launch := self.launches.get(form["ClientToken"]):
            mismatch = make_error_response(
                400, "IdempotentParameterMismatch", "Arguments on this request are inconsistent."
            )
            return previous_launch[1] if previous_launch[0] == form else mismatch
        if not self.has_capacity:
            return make_error_response(500, self.capacity_message, "We currently do not have sufficient capacity.")
        response = self._forward_to_moto(request)
        if response.status == 200:
            self.launches[form["ClientToken"]] = form, response
            instance_id = re.search("<instanceId>(.*?)</instanceId>", response.body)[1]
            stored = self.moto.client.describe_instance_attribute(InstanceId=instance_id, Attribute="userData")
            name = self.instance_ids[instance_id] = form["TagSpecification.1.Tag.1.Value"]
            script = base64.b64decode(stored["UserData"]["Value"]).decode()
            self.machines[name] = Machine(name, form, script, attributes={"id": instance_id})
        return response

    def _forward_to_moto(self, request):
        connection = http.client.HTTPConnection(urlsplit(self.moto.url).netloc, timeout=60)
        try:
            connection.request("POST", "/", request.body, dict(request.headers))
            response = connection.getresponse()
            return Response(response.status, response.read().decode())
        finally:
            connection.close()

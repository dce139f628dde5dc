"""Worker groups as Amazon EC2 instances. A power-off terminates the instance and deletes its volumes."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import boto3
import botocore.session
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
from botocore.exceptions import ConnectionError as CannotConnectError
from botocore.validate import ParamValidator
from msgspec import field

from scaler.butler.backend import AnswerLostError, BackendError, Sighting, State
from scaler.butler.backends._boot_script import RUN_ON_EVERY_BOOT, extract_group_log
from scaler.butler.backends._cloud import REQUEST_TIMEOUT_SECONDS, CloudBackend, CloudPool, merge_extra
from scaler.butler.launch import Launch
from scaler.butler.pool import Table, Text
from scaler.transport.retry import poll_until_timeout

_STATES: dict[str, State] = {
    "pending": "starting",
    "shutting-down": "ended",
    "terminated": "ended",
    "stopping": "ended",
    "stopped": "ended",
}
_NOT_FOUND_CODE = "InvalidInstanceID.NotFound"
# EC2 publishes the console output shortly after an instance terminates.
_CONSOLE_TIMEOUT_SECONDS = 90
_CONSOLE_POLL_SECONDS = 3


class Ec2Pool(CloudPool, kw_only=True):
    region: Text
    subnet: Text | None = None
    security_groups: list[Text] = field(default_factory=list)
    role: Text | None = None  # the name or ARN of an instance profile
    key_name: Text | None = None
    profile: Text | None = None  # the AWS profile of the Butler's credentials

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.image.startswith("ami-"):
            raise ValueError(f'`image` must be the id of an AMI, such as "ami-0123456789abcdef0", not {self.image!r}')


class Ec2Backend(CloudBackend[Ec2Pool]):
    """Manages EC2 instances. The handle is the instance id."""

    settings = Ec2Pool
    spot_notice = "ec2"
    max_script_bytes = 16 * 1024
    on_boot = RUN_ON_EVERY_BOOT

    def build_request(self, group_id: str, script: str, image: Table | None = None) -> Table:
        pool = self.pool
        tags = [{"Key": key, "Value": value} for key, value in ({"Name": group_id} | self.get_labels(group_id)).items()]
        interface = {
            "DeviceIndex": 0,
            "SubnetId": pool.subnet,
            "Groups": pool.security_groups or None,
            "AssociatePublicIpAddress": pool.public_address,
            "DeleteOnTermination": True,
        }
        spot = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        request = {
            "ClientToken": group_id,  # makes the SDK's retries idempotent
            "MinCount": 1,
            "MaxCount": 1,
            "ImageId": pool.image,
            "InstanceType": pool.instance_type,
            "KeyName": pool.key_name,
            "IamInstanceProfile": pool.role and {"Arn" if pool.role.startswith("arn:") else "Name": pool.role},
            "InstanceMarketOptions": {"MarketType": "spot", "SpotOptions": spot} if pool.spot else None,
            "InstanceInitiatedShutdownBehavior": "terminate",
            "MetadataOptions": {"HttpTokens": "required"},
            "NetworkInterfaces": [merge_extra(interface, pool.extra_network, "extra_network")],
            "BlockDeviceMappings": self._build_block_device_mappings(
                image or {"RootDeviceName": "the image's root device"}
            ),
            "TagSpecifications": [
                {"ResourceType": resource_type, "Tags": tags}
                for resource_type in ("instance", "volume", "network-interface")
            ],
            "UserData": script,  # the SDK encodes it
        }
        return merge_extra(request, pool.extra, "extra")

    def validate_request(self, request: Table) -> None:
        operation = botocore.session.get_session().get_service_model("ec2").operation_model("RunInstances")
        report = ParamValidator().validate(request, operation.input_shape)
        if report.has_errors():
            raise ValueError(f"EC2 would reject the request: {report.generate_report()}")

    def start_group(self, launch: Launch) -> str:
        script = self.build_script(launch)
        with _translate_errors():
            response = self._client.run_instances(**self.build_request(launch.group_id, script, self._image))
        return str(response["Instances"][0]["InstanceId"])

    def list_groups(self) -> Iterator[Sighting]:
        filters = [{"Name": f"tag:{key}", "Values": [value]} for key, value in self.scope.labels.items()]
        with _translate_errors():
            paginator = self._client.get_paginator("describe_instances")
            pages = paginator.paginate(Filters=filters, PaginationConfig={"PageSize": 1000})
            yield from map(_make_sighting, pages.search("Reservations[].Instances[]"))

    def stop_group(self, group_id: str, handle: str) -> None:
        with _translate_errors(ignored_code=_NOT_FOUND_CODE):
            self._client.terminate_instances(InstanceIds=[handle])

    def read_log(self, group_id: str, handle: str) -> str:
        console = ""
        with _translate_errors(ignored_code=_NOT_FOUND_CODE):
            reservations = self._client.describe_instances(InstanceIds=[handle])["Reservations"]
            reasons = [
                instance.get("StateReason", {}) for reservation in reservations for instance in reservation["Instances"]
            ]
            wrote_log = any(reason.get("Code") == "Client.InstanceInitiatedShutdown" for reason in reasons)
            for _ in poll_until_timeout(_CONSOLE_TIMEOUT_SECONDS if wrote_log else 0, _CONSOLE_POLL_SECONDS):
                console = self._client.get_console_output(InstanceId=handle).get("Output", "")
                if extract_group_log(console):
                    break
        return extract_group_log(console) or console

    def _build_block_device_mappings(self, image: Table) -> list[Table]:
        """Return the volume mappings for `image`, each with `DeleteOnTermination` set to override the image's value."""
        pool, root = self.pool, image["RootDeviceName"]
        volumes = {
            mapping["DeviceName"]: {"DeleteOnTermination": True, "VolumeSize": mapping["Ebs"]["VolumeSize"]}
            for mapping in image.get("BlockDeviceMappings", ())
            if "Ebs" in mapping
        }
        disk = {"DeleteOnTermination": True, "VolumeSize": pool.disk_gb, "VolumeType": pool.disk_type}
        volumes[root] = volumes.get(root, {}) | merge_extra(disk, pool.extra_disk, "extra_disk")
        return [{"DeviceName": device, "Ebs": volume} for device, volume in volumes.items()]

    @cached_property
    def _image(self) -> Table:
        images: list[Table] = self._client.describe_images(ImageIds=[self.pool.image])["Images"]
        if not images:
            raise BackendError(f"the image {self.pool.image} is not available in {self.pool.region}")
        return images[0]

    @cached_property
    def _client(self) -> Any:
        configuration = Config(
            connect_timeout=REQUEST_TIMEOUT_SECONDS,
            read_timeout=REQUEST_TIMEOUT_SECONDS,
            retries={"mode": "standard", "total_max_attempts": 4},
        )
        session = boto3.Session(profile_name=self.pool.profile, region_name=self.pool.region)
        return session.client("ec2", endpoint_url=self.pool.endpoint, config=configuration)


def _make_sighting(instance: Table) -> Sighting:
    tags = {tag["Key"]: tag["Value"] for tag in instance.get("Tags", ())}
    name, reason = instance["State"]["Name"], instance.get("StateReason", {})
    state = _STATES.get(name, "running")
    code = reason.get("Code", "")
    if state == "ended" and code and not code.endswith(("InitiatedShutdown", "SpotInstanceTermination")):
        state = "failed"
    message = "" if state == "running" else reason.get("Message") or f"the instance is {name}"
    return Sighting(tags.get("scaler-group", ""), instance["InstanceId"], state, message)


@contextmanager
def _translate_errors(ignored_code: str | None = None) -> Iterator[None]:
    """Convert SDK exceptions to `BackendError` or `AnswerLostError`, and suppress the error code `ignored_code`."""
    try:
        yield
    except ClientError as error:
        code = error.response["Error"].get("Code") or ""
        if code == ignored_code:
            return
        # Capacity and throttling errors have a 5xx status, but guarantee that the call had no effect.
        is_rejection = code.startswith(("Insufficient", "RequestLimitExceeded"))
        is_server_error = error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500 and not is_rejection
        # The mismatch means that a previous Butler process created this instance with a different ticket.
        is_inconclusive = is_server_error or code == "IdempotentParameterMismatch"
        raise (AnswerLostError if is_inconclusive else BackendError)(str(error)) from None
    except (HTTPClientError, CannotConnectError) as error:
        raise AnswerLostError(str(error)) from None
    except BotoCoreError as error:
        raise BackendError(str(error)) from None


BACKEND = Ec2Backend

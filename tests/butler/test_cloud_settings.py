"""The requests and boot scripts that cloud pool settings produce. No provider is called."""

import subprocess
import tomllib
from pathlib import Path

import pytest

from scaler.butler.backend import BackendError
from scaler.butler.configuration import load_configuration
from scaler.errors import ConfigurationError
from tests.butler.support import build_example_launch, write_file

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def load_provisioner(tmp_path):
    """Return a function that loads the first pool of a back end's example, with overrides."""

    def load_provisioner(backend, **changes):
        example = tomllib.loads((EXAMPLES / f"{backend}.toml").read_text())
        path = write_file(tmp_path / "butler.toml", example["pool"][0] | changes, scheduler=example["scheduler"])
        return load_configuration(path).provisioners[0]

    return load_provisioner


@pytest.mark.parametrize("backend", ["ec2", "gce", "azure"])
def test_each_example_renders_a_request_and_a_valid_script(backend):
    for provisioner in load_configuration(EXAMPLES / f"{backend}.toml").provisioners:
        rendered = provisioner.backend.render(build_example_launch(provisioner))
        assert provisioner.pool.instance_type in rendered
        assert (f"--spot-notice={backend}" in rendered) == provisioner.pool.spot
        subprocess.run(
            ["sh", "-n"],
            input=provisioner.backend.build_script(build_example_launch(provisioner)),
            text=True,
            check=True,
        )


@pytest.mark.parametrize(
    ("backend", "changes", "message"),
    [
        ("ec2", {"max_groups": None}, "must set `max_groups`"),
        ("ec2", {"image": "ubuntu"}, "`image` must be the id of an AMI"),
        ("ec2", {"endpoint": "localhost:1"}, "`endpoint` must begin with https://"),
        ("ec2", {"labels": {"scaler-pool": "other"}}, "`labels` may not set scaler-pool"),
        ("ec2", {"scaler_wheel": None}, "`packages` needs `scaler_wheel`"),
        ("ec2", {"scaler_wheel": "scaler-engine"}, "the Butler's own version"),
        ("ec2", {"scaler_wheel": "/opt/scaler_engine-0.0.1-py3-none-any.whl"}, "the Butler's own version"),
        ("ec2", {"extra": {"Monitring": {}}}, 'Unknown parameter in input: "Monitring"'),
        ("ec2", {"extra": {"MaxCount": 50}}, "`extra.MaxCount` is already set"),
        ("ec2", {"extra_disk": {"DeleteOnTermination": False}}, "`extra_disk.DeleteOnTermination` is already set"),
        ("gce", {"service_account": None}, "the key `service_account` is missing"),
        ("gce", {"gpu_type": "nvidia-tesla-t4"}, "`gpu_type` needs `gpus`"),
        ("gce", {"labels": {"team": "Pricing"}}, "lowercase letters"),
        ("gce", {"time_limit_seconds": 10**8}, "under 120 days"),
        ("gce", {"extra": {"minCpuPlatfrom": "x"}}, 'no field named "minCpuPlatfrom"'),
        ("gce", {"extra": {"scheduling": {"automaticRestart": True}}}, "`extra.scheduling.automaticRestart` is"),
        ("azure", {"identity": None}, "the key `identity` is missing"),
        ("azure", {"subnet": "workers"}, "`subnet` must be a full resource id"),
        ("azure", {"image": "debian-12"}, "PUBLISHER:OFFER:SKU:VERSION"),
        ("azure", {"extra_network": {"deleteOption": "Detach"}}, "`extra_network.deleteOption` is already set"),
    ],
)
def test_invalid_setting_error_names_key(load_provisioner, backend, changes, message):
    with pytest.raises(ConfigurationError) as error:
        load_provisioner(backend, **changes)
    assert message in str(error.value)


def test_oversized_script_is_rejected_before_any_call(load_provisioner):
    provisioner = load_provisioner("ec2", setup=["true " + "é" * 9000], endpoint="http://127.0.0.1:1")
    with pytest.raises(BackendError, match="ec2 limit is 16384"):
        provisioner.backend.start_group(build_example_launch(provisioner))


def test_ec2_overrides_image_volume_retention(load_provisioner):
    retained_volume = {"DeleteOnTermination": False, "SnapshotId": "snap-1", "VolumeSize": 8}
    mappings = [{"DeviceName": "/dev/xvda", "Ebs": retained_volume}, {"DeviceName": "/dev/sdf", "Ebs": retained_volume}]
    image = {"RootDeviceName": "/dev/xvda", "BlockDeviceMappings": [*mappings, {"DeviceName": "/dev/sdb"}]}
    request = load_provisioner("ec2", extra_disk={"Encrypted": True}).backend.build_request("name", "script", image)
    assert request["BlockDeviceMappings"] == [
        {"DeviceName": "/dev/xvda", "Ebs": {"DeleteOnTermination": True, "VolumeSize": 40, "Encrypted": True}},
        {"DeviceName": "/dev/sdf", "Ebs": {"DeleteOnTermination": True, "VolumeSize": 8}},
    ]
    assert request["InstanceMarketOptions"]["SpotOptions"]["InstanceInterruptionBehavior"] == "terminate"


def test_gce_deletes_vm_on_preemption_or_time_limit(load_provisioner):
    provisioner = load_provisioner("gce", extra={"metadata": {"items": [{"key": "mine", "value": "1"}]}})
    request = provisioner.backend.build_request("name", "script")
    assert request["scheduling"] == {
        "automaticRestart": False,
        "provisioningModel": "SPOT",
        "onHostMaintenance": "TERMINATE",
        "maxRunDuration": {"seconds": 86400 + 120},
        "instanceTerminationAction": "DELETE",
    }
    assert [item["key"] for item in request["metadata"]["items"]][::2] == ["startup-script", "mine"]
    assert request["networkInterfaces"][0]["subnetwork"] == "regions/us-central1/subnetworks/default"


def test_azure_request_has_only_sdk_fields(load_provisioner):
    from azure.mgmt.compute.models import VirtualMachine

    def assert_fields_are_known(model):
        fields = {field._rest_name: name for name, field in model._attr_to_rest_field.items()}
        for key in model:
            value = getattr(model, fields[key])
            for item in value if isinstance(value, list) else [value]:
                if hasattr(item, "_attr_to_rest_field"):
                    assert_fields_are_known(item)

    request = load_provisioner("azure", zone="1", security_group="/subscriptions/x").backend.build_request(
        "name", "script"
    )
    assert_fields_are_known(VirtualMachine(request))
    assert request["properties"].items() >= {"priority": "Spot", "evictionPolicy": "Delete"}.items()

"""The vendors' SDKs against fake clouds that drop responses, lack capacity and paginate listings."""

import uuid
from contextlib import closing, suppress

import pytest

from scaler.butler.backend import AnswerLostError, BackendError
from scaler.butler.configuration import load_configuration
from tests.butler.clouds.azure import RESOURCE_GROUP, Azure
from tests.butler.clouds.ec2 import Ec2, run_moto
from tests.butler.clouds.gce import Gce
from tests.butler.support import RunningButler, write_file
from tests.support import wait_until

CLOUDS = [pytest.param("ec2", marks=pytest.mark.servers), "gce", "azure"]


@pytest.fixture(scope="module")
def moto():
    with run_moto() as moto:
        yield moto


@pytest.fixture(params=CLOUDS)
def cloud(request, tmp_path, monkeypatch):
    factories = {"ec2": lambda: Ec2(request.getfixturevalue("moto")), "gce": Gce, "azure": lambda: Azure(tmp_path)}
    with closing(factories[request.param]()) as cloud:
        cloud.set_dummy_credentials(monkeypatch)
        yield cloud


@pytest.fixture
def provisioner(cloud, tmp_path):
    pool = {
        "name": "remote",
        "max_groups": 100,
        "listing_interval_seconds": 0.1,
        "scheduler_address": "tcp://127.0.0.1:1",
    }
    path = write_file(tmp_path / "butler.toml", pool | cloud.get_pool_settings(), butler={"cluster": uuid.uuid4().hex})
    (provisioner,) = load_configuration(path).provisioners
    yield provisioner
    for sighting in provisioner.list_groups():
        provisioner.backend.stop_group(sighting.group_id, sighting.handle)
    assert not cloud.list_resources()


def start_group(provisioner, seed="one", token="a token"):
    group_id = provisioner.scope.make_group_id(seed)
    return group_id, provisioner.backend.start_group(provisioner.build_launch(group_id, 1, [], token))


def complete_operations(cloud):
    with cloud.lock:
        cloud.advance_operations()
        cloud.advance_operations()


def get_states(provisioner):
    return {sighting.group_id: sighting.state for sighting in provisioner.list_groups()}


def test_request_with_lost_response_is_retried_and_creates_one_vm(cloud, provisioner):
    cloud.responses_to_drop = 1
    group_id, handle = start_group(provisioner)
    assert cloud.responses_to_drop < 0
    assert [(sighting.group_id, sighting.handle) for sighting in provisioner.list_groups()] == [(group_id, handle)]


def test_start_repeated_after_restart_creates_no_duplicate_vm(cloud, provisioner):
    group_id, _ = start_group(provisioner)
    with suppress(AnswerLostError):  # the Butler would then look for the group in a listing
        start_group(provisioner, token="another token")
    assert [sighting.group_id for sighting in provisioner.list_groups()] == [group_id]


def test_capacity_error_reports_provider_message(cloud, provisioner):
    cloud.has_capacity = False
    butler = RunningButler([provisioner])
    try:
        butler.request_groups()
        (reason,) = wait_until(lambda: complete_operations(cloud) or butler.get_failure_reasons(), 60)
    finally:
        butler.stop(release_all=True)
    assert cloud.capacity_message in reason


@pytest.mark.parametrize("cloud", ["gce", "azure"], indirect=True)
class TestLongOperations:
    def test_listing_reads_every_page_without_per_vm_calls(self, cloud, provisioner):
        group_ids = [start_group(provisioner, str(index))[0] for index in range(5)]
        assert get_states(provisioner) == dict.fromkeys(group_ids, "starting")
        complete_operations(cloud)
        cloud.calls.clear()
        assert get_states(provisioner) == dict.fromkeys(group_ids, "running")
        assert len(cloud.calls) == 3

    def test_deletion_that_fails_asynchronously_raises(self, cloud, provisioner):
        group_id, handle = start_group(provisioner)
        complete_operations(cloud)
        cloud.fails_deletions = True
        with pytest.raises(BackendError, match="Internal error"):
            provisioner.backend.stop_group(group_id, handle)
        cloud.fails_deletions = False
        assert get_states(provisioner) == {group_id: "ended"}

    def test_hundred_vms_are_requested_before_any_is_running(self, cloud, provisioner):
        cloud.keeps_starts_pending = True
        butler = RunningButler([provisioner])
        try:
            assert len(butler.request_groups(count=100)["worker_groups"]) == 100
            wait_until(lambda: len(cloud.machines) == 100, 60)
            assert {machine.state for machine in cloud.machines.values()} == {"creating"}
        finally:
            butler.stop(release_all=True)
        assert not cloud.list_resources()


@pytest.mark.parametrize("cloud", ["azure"], indirect=True)
class TestAzure:
    def test_vm_with_same_name_in_other_resource_group_is_ignored(self, cloud, provisioner):
        name = provisioner.scope.make_group_id("one")
        path = f"{RESOURCE_GROUP}-of-others/providers/Microsoft.Compute/virtualMachines/{name}"
        cloud.unrelated_machines.append({"name": name, "id": path, "location": "westeurope"})
        assert provisioner.list_groups() == []

    def test_vm_with_failed_extension_is_still_running(self, cloud, provisioner):
        group_id, _ = start_group(provisioner)
        cloud.machines[group_id].state = "extension failed"
        assert get_states(provisioner) == {group_id: "running"}

"""Boot scripts running in VMs of the fake clouds, without a Butler and with a real cluster."""

import subprocess
import sys
import sysconfig
import time
import zipfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from scaler import Client
from scaler.transport.credentials import load_token
from tests.butler import test_conformance
from tests.butler.support import is_listening
from tests.support import get_free_port, wait_until

pytestmark = pytest.mark.servers
testbed = test_conformance.testbed


@pytest.fixture(scope="module", params=["ec2", "gce", "azure"])
def provider(request, tmp_path_factory):
    harness_type = test_conformance.HARNESSES[request.param]
    with harness_type.run_provider(tmp_path_factory.mktemp(request.param)) as provider:
        yield harness_type, provider


def boot_without_butler(testbed, **changes):
    provisioner = testbed.make_provisioner(**changes)
    group_id = provisioner.scope.make_group_id("alone")
    return (
        provisioner,
        group_id,
        provisioner.backend.start_group(provisioner.build_launch(group_id, 1, [], load_token())),
    )


def wait_for_stop_and_read_log(testbed, provisioner, group_id, handle):
    """Wait for the VM `group_id` to stop itself, check that it is not billed, delete it, and return its log."""
    testbed.wait_until(lambda: group_id in testbed.harness.guest_runner.powered_off)
    machine = testbed.harness.cloud.machines.get(group_id)
    assert (machine and machine.state) == {"ec2": None, "gce": "stopped", "azure": "deallocated"}[
        provisioner.pool.backend
    ]
    assert [sighting.state for sighting in provisioner.list_groups()] == ["ended"]
    log = provisioner.backend.read_log(group_id, handle)
    provisioner.backend.stop_group(group_id, handle)
    return log


def test_vm_deletes_itself_and_its_resources_when_group_exits(testbed):
    _, group_id, _ = boot_without_butler(testbed)
    worker = testbed.wait_until(lambda: testbed.scheduler.find_worker(group_id))
    assert worker.environment["HOME"] == "/root"
    assert testbed.harness.list_resources()
    worker.connection.close()
    testbed.wait_until_no_resources_remain()


def test_vm_deletes_itself_on_failure_after_startup_deadline(testbed):
    wait_script = "until [ -e /var/lib/scaler/startup-complete ]; do sleep 0.1; done; exit 1"
    boot_without_butler(testbed, startup_deadline_seconds=3, command=["sh", "-c", wait_script])
    testbed.wait_until_no_resources_remain()


def test_vm_stops_and_keeps_log_on_failure_during_startup(testbed):
    started = boot_without_butler(testbed, setup=["seq 5000", "echo 'größe $x' >&2", "exit 3"])
    assert wait_for_stop_and_read_log(testbed, *started).splitlines()[-3:] == [
        "5000",
        "größe $x",
        "the group exited with status 3",
    ]


def test_vm_stops_when_setup_exceeds_startup_deadline(testbed):
    started = boot_without_butler(testbed, setup=["sleep 600"], startup_deadline_seconds=1)
    assert "setup did not finish within 1 s" in wait_for_stop_and_read_log(testbed, *started)


def test_vm_stops_when_group_exceeds_time_limit(testbed):
    started = boot_without_butler(testbed, command=["sh", "-c", "sleep 600"], time_limit_seconds=1)
    assert "status 124" in wait_for_stop_and_read_log(testbed, *started)


@pytest.mark.parametrize("provider", ["azure"], indirect=True)
def test_boot_script_is_installed_as_cloud_init_per_boot_script(testbed):
    started = boot_without_butler(
        testbed, setup=["cmp /machine/script /var/lib/cloud/scripts/per-boot/scaler", "exit 7"]
    )
    assert wait_for_stop_and_read_log(testbed, *started).strip() == "the group exited with status 7"


@contextmanager
def run_real_cluster(testbed, **changes):
    address = f"tcp://127.0.0.1:{(port := get_free_port())}"
    butler = testbed.start_butler(command=None, scheduler_address=address, **changes)
    command = [sys.executable, "-m", "scaler", "scheduler", address, f"--butler={butler.url}"]
    with subprocess.Popen(command) as scheduler:
        try:
            wait_until(lambda: is_listening(port), 60)
            with Client(address) as client:
                yield client
        finally:
            scheduler.terminate()


def read_boot_script():
    return Path("/machine/script").read_text()


def wait_for_result(testbed, future):
    testbed.wait_until(future.done)
    return future.result()


def test_tagged_task_starts_vm_that_is_deleted_when_idle(testbed):
    with run_real_cluster(testbed, tags=["cloud:remote"]) as client:
        assert not testbed.harness.list_resources()
        future = client.options(tags=["cloud"]).submit(read_boot_script)
        assert "--tags=cloud:remote" in wait_for_result(testbed, future)
        testbed.wait_until_no_resources_remain()


def test_spot_notice_drains_and_replaces_vm(testbed):
    def wait_for_resume_file():
        Path("/machine/busy").touch(exist_ok=False)
        while not Path("/machine/resume").exists():
            time.sleep(0.05)
        return read_boot_script()

    cloud, directory = testbed.harness.cloud, testbed.harness.directory
    # A `min_groups` group is never released when idle, so only the spot notice can terminate it.
    with run_real_cluster(testbed, spot=True, min_groups=1, max_groups=1) as client:
        future = client.submit(wait_for_resume_file)
        (busy_file,) = testbed.wait_until(lambda: list(directory.glob("*/busy")))
        cloud.has_spot_notice = True
        testbed.wait_until(lambda: "drain" in busy_file.with_name("log").read_text())
        cloud.has_spot_notice = False
        busy_file.with_name("resume").touch()
        assert busy_file.parent.name in wait_for_result(testbed, future)
        assert busy_file.parent.name not in wait_for_result(testbed, client.submit(read_boot_script))
        testbed.wait_until(lambda: busy_file.parent.name not in cloud.machines)


def make_wheels(directory):
    """Build Scaler's wheel and a user package's wheel in `directory`, and return the former's file name."""
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", f"--directory={directory}"]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True)
    (scaler_wheel,) = directory.glob("*.whl")
    with zipfile.ZipFile(directory / "pricing-1.0-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pricing.py", "PRICE = 42\n")
        wheel.writestr("pricing-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: pricing\nVersion: 1.0\n")
        wheel.writestr("pricing-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        wheel.writestr("pricing-1.0.dist-info/RECORD", "")
    return scaler_wheel.name


@pytest.mark.parametrize("provider", ["gce"], indirect=True)  # the installation is the same in every cloud
def test_new_vm_installs_scaler_wheel_and_user_packages(testbed, tmp_path):
    def inspect_installation():
        import pricing

        return sys.modules["scaler"].__file__, pricing.PRICE

    # Scaler's dependencies come from this environment instead of a package index.
    wheels, dependencies = tmp_path / "wheels", tmp_path / "dependencies"
    dependencies.mkdir()
    for path in Path(sysconfig.get_path("purelib")).iterdir():
        if "scaler" not in path.name:
            (dependencies / path.name).symlink_to(path)
    settings = {
        "scaler_wheel": f"/wheels/{make_wheels(wheels)}",
        "packages": ["pricing >= 1"],
        "environment": {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "/wheels", "PYTHONPATH": "/dependencies"},
    }
    testbed.harness.guest_runner.mounts += [f"{wheels}:/wheels:ro", f"{dependencies}:/dependencies:ro"]
    with run_real_cluster(testbed, **settings) as client:
        scaler_file, price = wait_for_result(testbed, client.submit(inspect_installation))
    assert scaler_file.startswith("/opt/scaler/")
    assert price == 42

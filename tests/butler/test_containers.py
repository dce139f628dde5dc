"""Container back-end behaviour on real engines, beyond the conformance suite."""

import json
from pathlib import Path

import pytest

from scaler.butler.configuration import load_configuration
from tests.butler import test_conformance
from tests.servers.podman import PROJECT_MOUNTS

pytestmark = pytest.mark.servers
testbed = test_conformance.testbed

EXAMPLES = Path(__file__).parents[2] / "examples"
PRINT_LIMITS_CODE = """\
import json, shutil
from scaler.system.machine import get_cpu_count, get_memory_limit_bytes
print(json.dumps([get_cpu_count(), get_memory_limit_bytes() >> 20, shutil.disk_usage("/dev/shm").total >> 20]))
"""


@pytest.fixture(scope="module", params=["podman", "docker", "lxc", "kubernetes"])
def provider(request, tmp_path_factory):
    harness_type = test_conformance.HARNESSES[request.param]
    with harness_type.run_provider(tmp_path_factory.mktemp(request.param)) as provider:
        yield harness_type, provider


def run_in_group(testbed, line, **settings):
    """Run the shell `line` in a group of `testbed` with `settings`, and return its output."""
    butler = testbed.start_butler(setup=[f'export OUTPUT="$({line})"'], **settings)
    return testbed.start_connected_group(butler)[1].environment["OUTPUT"]


def test_worker_detects_pool_limits(testbed):
    output = run_in_group(
        testbed, 'python3 -c "$CODE"', environment={"CODE": PRINT_LIMITS_CODE}, cpus=1, memory="512mb"
    )
    assert json.loads(output) == [1, 512, 256]


def test_seccomp_filter_is_enabled(testbed):
    assert run_in_group(testbed, "grep ^Seccomp: /proc/self/status").split() == ["Seccomp:", "2"]


def test_mounts_preserve_special_characters_and_modes(testbed, tmp_path):
    directory = tmp_path / 'a "b", c\\$(d)'
    directory.mkdir()
    mounts = [*PROJECT_MOUNTS, f"{directory}:/writable", f"{directory}:/read only:ro"]
    line = "echo text >/writable/file; touch '/read only/other' || true; cat '/read only/file'"
    assert run_in_group(testbed, line, mounts=mounts) == "text"
    assert [file.name for file in directory.iterdir()] == ["file"]


def test_group_exits_with_worker_despite_background_processes(testbed):
    butler = testbed.start_butler(setup=["sleep 1000 &", "exit 3"])
    butler.request_groups()
    assert "exited with status 3" in testbed.wait_until(butler.get_failure_reasons)[0]
    testbed.wait_until_no_resources_remain()


def test_group_that_ignores_sigterm_is_removed(testbed):
    butler = testbed.start_butler(setup=["trap '' TERM"])
    group_id, worker = testbed.start_connected_group(butler)
    butler.release_groups(group_id)
    testbed.wait_until(lambda: worker.has_exited)
    testbed.wait_until_no_resources_remain()


@pytest.mark.parametrize("provider", ["podman", "docker"], indirect=True)
def test_missing_image_reports_engine_message(testbed):
    butler = testbed.start_butler(image="localhost/absent")
    butler.request_groups()
    assert "localhost/absent" in testbed.wait_until(butler.get_failure_reasons)[0]


@pytest.mark.parametrize("provider", ["kubernetes"], indirect=True)
def test_api_server_accepts_example_pods(testbed):
    for example in load_configuration(EXAMPLES / "kubernetes.toml").provisioners:
        example.pool.kubeconfig = testbed.harness.get_pool_settings()["kubeconfig"]
        group_id = example.scope.make_group_id("example")
        handle = example.backend.start_group(example.build_launch(group_id, 1, [], token="example"))
        # No node satisfies their requests.
        assert [sighting.state for sighting in example.list_groups()] == ["starting"]
        example.backend.stop_group(group_id, handle)


@pytest.mark.parametrize("provider", ["kubernetes"], indirect=True)
def test_unknown_pod_field_is_rejected_by_name(testbed):
    butler = testbed.start_butler(pod={"spec": {"toleratons": []}})
    butler.request_groups()
    assert "toleratons" in testbed.wait_until(butler.get_failure_reasons)[0]


@pytest.mark.parametrize("provider", ["podman", "docker", "lxc"], indirect=True)  # the fake node starts pods serially
def test_groups_start_and_stop_concurrently(testbed):
    butler = testbed.start_butler(max_groups=12)
    group_ids = [group["worker_group_id"] for group in butler.request_groups(count=12)["worker_groups"]]
    testbed.wait_until(lambda: len(testbed.scheduler.workers) == 12)
    testbed.wait_until(lambda: {butler.get_state(group_id) for group_id in group_ids} == {"running"})
    butler.release_groups(*group_ids)
    testbed.wait_until_no_resources_remain()
    assert not butler.get_failure_reasons()

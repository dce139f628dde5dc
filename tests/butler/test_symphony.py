"""The Symphony back end and its service, beyond the conformance suite."""

import ast
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from xml.etree import ElementTree

import pytest

from scaler.butler.backend import BackendError
from scaler.butler.backends.symphony import SymphonyPool
from tests.butler.harnesses.symphony import SymphonyHarness
from tests.butler.test_conformance import Testbed
from tests.servers.batch.symphony import PASSWORD
from tests.support import wait_until


@pytest.fixture
def testbed(tmp_path, monkeypatch):
    testbed = Testbed(SymphonyHarness(None, tmp_path, monkeypatch))
    with closing(testbed.harness), closing(testbed.scheduler):
        yield testbed
        for butler in testbed.butlers:
            butler.stop(release_all=True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"user": "nobody"}, "Incorrect user name or password"),
        ({"password_file": "/absent"}, "cannot read the `password_file` /absent"),
        ({"application": "Absent"}, "Absent is not registered"),
    ],
)
def test_invalid_setting_error_names_cause(testbed, changes, message):
    with pytest.raises(BackendError, match=message):
        testbed.make_provisioner(**changes).list_groups()


def test_missing_soamapi_error_names_api_python(testbed, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    with pytest.raises(BackendError, match=r"No module named 'soamapi'.*`api_python`") as error:
        testbed.make_provisioner().list_groups()
    assert "Traceback" not in str(error.value)


def test_missing_grid_interpreter_is_reported(testbed):
    butler = testbed.start_butler(command=None, python="/absent/python")
    butler.request_groups()
    assert "cannot run /absent/python" in wait_until(butler.get_failure_reasons)[0]


def test_aborted_session_terminates_group(testbed):
    butler = testbed.start_butler()
    group_id, worker = testbed.start_connected_group(butler)
    (session,) = testbed.harness.system.sessions.values()
    testbed.harness.system.end_session(session, "aborted")
    wait_until(lambda: worker.has_exited)
    wait_until(lambda: "the session is aborted" in butler.get_groups()[group_id].get("reason", ""))


def test_group_exits_when_service_is_killed(testbed):
    butler = testbed.start_butler()
    _, worker = testbed.start_connected_group(butler)
    (session,) = testbed.harness.system.sessions.values()
    session.service.kill()
    wait_until(lambda: worker.has_exited)
    assert "The service instance exited" in wait_until(butler.get_failure_reasons)[0]
    testbed.wait_until_no_resources_remain()


def test_password_is_not_rendered(testbed):
    provisioner = testbed.make_provisioner()
    assert PASSWORD not in provisioner.backend.render(provisioner.build_launch("group", 1, [], "token"))


@pytest.mark.parametrize("program", ["driver.py", "service.py"])
def test_programs_are_standalone_and_parse_as_python_3_6(program):
    tree = ast.parse((files("scaler.butler.symphony") / program).read_text(), feature_version=(3, 6))
    modules = {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert modules <= {"contextlib", "typing"}


def test_example_profile_matches_default_settings():
    profile = ElementTree.parse(Path(__file__).parents[2] / "examples" / "symphony-profile.xml")
    pool = SymphonyPool(name="grid", backend="symphony", user="albert")
    assert profile.find("{*}Consumer").get("applicationName") == pool.application
    assert profile.find("{*}SessionTypes/{*}Type").get("name") == pool.session_type

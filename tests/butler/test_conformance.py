"""The conformance suite for back ends, driven through the webhooks. Each file in `harnesses/` adds one back end."""

import importlib
import time
import uuid
from pathlib import Path

import pytest

from scaler.butler.backend import AnswerLostError
from scaler.butler.configuration import load_configuration
from scaler.transport.credentials import TICKET_STUB, Ticket, load_token
from tests.butler.support import FAKE_WORKER_CODE, FakeScheduler, RunningButler, write_file
from tests.support import wait_until

HARNESSES = {
    path.stem: importlib.import_module(f"tests.butler.harnesses.{path.stem}").HARNESS
    for path in sorted(Path(__file__).with_name("harnesses").glob("[!_]*.py"))
}
SPECIAL_TEXTS = ["it's", 'say "hi"', "a b|c", "$(echo no)", "`echo no`", "$$x $home", "a\n#sbatch b", "%j\\n", "größe"]


class Testbed:
    """One provider's `harness`, a fake scheduler, and the Butlers that a test starts."""

    __test__ = False

    def __init__(self, harness):
        self.harness = harness
        self.scheduler = FakeScheduler(harness.scheduler_host)
        self.cluster = uuid.uuid4().hex[:8]
        self.butlers = []

    def make_provisioner(self, cluster=None, **changes):
        settings = {
            "name": "conformance",
            "max_groups": 3,
            "listing_interval_seconds": 0.1,
            "scheduler_address": self.scheduler.address,
            "command": [self.harness.python, "-c", FAKE_WORKER_CODE],
        } | self.harness.get_pool_settings()
        changes["environment"] = settings.get("environment", {}) | changes.get("environment", {})
        butler = {"cluster": cluster or self.cluster}
        path = write_file(self.harness.directory / "butler.toml", settings | changes, butler=butler)
        (provisioner,) = load_configuration(path).provisioners
        provisioner.backend.listing_lag_seconds = min(provisioner.backend.listing_lag_seconds, 2)
        return provisioner

    def start_butler(self, provisioner=None, **changes):
        self.butlers.append(RunningButler([provisioner or self.make_provisioner(**changes)]))
        return self.butlers[-1]

    def wait_until(self, condition):
        return wait_until(lambda: self.harness.advance() or condition(), self.harness.timeout_seconds)

    def start_connected_group(self, butler, tags=()):
        group_id = butler.start_group(tags)
        return group_id, self.wait_until(lambda: self.scheduler.find_worker(group_id))

    def wait_until_no_resources_remain(self):
        self.wait_until(lambda: not self.harness.list_resources())


@pytest.fixture(
    scope="module", params=[pytest.param(name, marks=harness_type.marks) for name, harness_type in HARNESSES.items()]
)
def provider(request, tmp_path_factory):
    harness_type = HARNESSES[request.param]
    with harness_type.run_provider(tmp_path_factory.mktemp(request.param)) as provider:
        yield harness_type, provider


@pytest.fixture
def testbed(provider, tmp_path, monkeypatch):
    harness_type, server = provider
    testbed = Testbed(harness_type(server, tmp_path, monkeypatch))
    yield testbed
    try:
        for butler in testbed.butlers:
            butler.stop(release_all=True)
        testbed.wait_until_no_resources_remain()
    finally:
        testbed.scheduler.close()
        testbed.harness.close()


def test_group_matches_response_and_is_deleted_on_release(testbed):
    butler = testbed.start_butler(tags=["kind:special"], workers=2)
    assert not testbed.harness.list_resources()
    (group,) = butler.request_groups(["kind"], count=2)["worker_groups"]
    worker = testbed.wait_until(lambda: testbed.scheduler.find_worker(group["worker_group_id"]))
    assert worker.options["workers"] == "2"
    assert worker.options["worker-ids"].split(",") == group["worker_ids"]
    assert "kind:special" in worker.options["tags"].split(",")
    testbed.wait_until(lambda: butler.get_state(group["worker_group_id"]) == "running")
    assert testbed.harness.list_resources()

    butler.release_groups(group["worker_group_id"])
    testbed.wait_until(lambda: worker.has_exited)
    testbed.wait_until_no_resources_remain()
    assert not butler.get_failure_reasons()


def test_releasing_one_group_keeps_others_running(testbed):
    butler = testbed.start_butler()
    first, *others = [group["worker_group_id"] for group in butler.request_groups(count=10)["worker_groups"]]
    testbed.wait_until(lambda: len(testbed.scheduler.workers) == 3)
    butler.release_groups(first)
    testbed.wait_until(lambda: testbed.scheduler.find_worker(first).has_exited)
    testbed.wait_until(lambda: [butler.get_state(group_id) for group_id in others] == ["running", "running"])
    assert not any(testbed.scheduler.find_worker(group_id).has_exited for group_id in others)


def test_rejected_start_reports_provider_message(testbed):
    changes, message = testbed.harness.reject_starts()
    butler = testbed.start_butler(**changes)
    butler.request_groups()
    assert message in testbed.wait_until(butler.get_failure_reasons)[0]


def test_pending_group_reports_reason_and_times_out(testbed):
    changes, message = testbed.harness.keep_starts_pending()
    butler = testbed.start_butler(startup_deadline_seconds=3, **changes)
    group_id = butler.start_group()
    assert butler.get_state(group_id) == "starting"
    (reason,) = testbed.wait_until(butler.get_failure_reasons)
    assert "did not start within 3 s" in reason
    assert message in reason
    testbed.wait_until_no_resources_remain()


def test_releasing_pending_group_cancels_it(testbed):
    butler = testbed.start_butler(**testbed.harness.keep_starts_pending()[0])
    butler.release_groups(butler.start_group())
    testbed.wait_until_no_resources_remain()
    assert not testbed.scheduler.workers


def test_group_that_fails_before_connecting_reports_log_tail(testbed):
    butler = testbed.start_butler(setup=["echo 'no module' named numpy >&2", "false"])
    butler.request_groups()
    (reason,) = testbed.wait_until(butler.get_failure_reasons)
    assert "no module named numpy" in reason or not testbed.harness.shows_logs
    assert not testbed.scheduler.workers
    testbed.wait_until_no_resources_remain()


def test_lost_response_creates_no_duplicate_group(testbed):
    provisioner = testbed.make_provisioner()
    start_group = provisioner.backend.start_group

    def start_and_drop_response(launch):
        start_group(launch)
        raise AnswerLostError("timed out")

    provisioner.backend.start_group = start_and_drop_response
    butler = testbed.start_butler(provisioner)
    response = butler.request_groups(key="once")
    assert butler.request_groups(key="once") == response
    group_id = response["worker_groups"][0]["worker_group_id"]
    worker = testbed.wait_until(lambda: testbed.scheduler.find_worker(group_id))
    assert [sighting.group_id for sighting in provisioner.list_groups()] == [group_id]
    butler.release_groups(group_id)
    testbed.wait_until(lambda: worker.has_exited)


def test_stop_is_idempotent(testbed):
    provisioner = testbed.make_provisioner()
    butler = testbed.start_butler(provisioner)
    group_id, worker = testbed.start_connected_group(butler)
    butler.stop()
    (sighting,) = provisioner.list_groups()
    provisioner.backend.stop_group(group_id, sighting.handle)
    provisioner.backend.stop_group(group_id, sighting.handle)
    testbed.wait_until(lambda: worker.has_exited)
    testbed.wait_until_no_resources_remain()
    provisioner.backend.stop_group(group_id, sighting.handle)
    testbed.wait_until(lambda: all(sighting.state in ("ended", "failed") for sighting in provisioner.list_groups()))


def test_failed_listing_does_not_change_group_state(testbed):
    butler = testbed.start_butler(max_groups=1)
    group_id, worker = testbed.start_connected_group(butler)
    testbed.wait_until(lambda: butler.get_state(group_id) == "running")
    with testbed.harness.simulate_outage():
        wait_until(lambda: "cannot be listed" in butler.get_groups()[group_id].get("reason", ""), 60)
        assert butler.get_state(group_id) == "running"
        assert not butler.request_groups()["worker_groups"]
    testbed.wait_until(lambda: "cannot be listed" not in butler.get_groups()[group_id].get("reason", ""))
    assert not worker.has_exited


def test_restarted_butler_adopts_its_groups(testbed):
    first = testbed.start_butler(max_groups=1)
    group_id, worker = testbed.start_connected_group(first)
    first.stop()

    second = testbed.start_butler(max_groups=1)
    testbed.wait_until(lambda: second.get_state(group_id) == "running")
    assert "is full" in second.request_groups()["refusals"][0]["reason"]
    assert not worker.has_exited
    second.release_groups(group_id)
    testbed.wait_until(lambda: worker.has_exited)


@pytest.mark.parametrize("other", [{"cluster": "another"}, {"name": "another"}], ids=["cluster", "pool"])
def test_groups_of_other_cluster_or_pool_are_ignored(testbed, other):
    owner = testbed.start_butler()
    group_id, worker = testbed.start_connected_group(owner)
    other_butler = testbed.start_butler(**other)
    assert other_butler.get_groups() == {}
    other_butler.release_groups(group_id)
    other_butler.stop(release_all=True)
    assert [sighting.group_id for sighting in owner.provisioners[0].list_groups()] == [group_id]
    assert not worker.has_exited


def test_group_exits_without_scheduler_and_butler(testbed):
    provisioner = testbed.make_provisioner()
    butler = testbed.start_butler(provisioner)
    _, worker = testbed.start_connected_group(butler)
    butler.stop()
    worker.connection.close()
    testbed.wait_until(lambda: all(sighting.state in ("ended", "failed") for sighting in provisioner.list_groups()))
    testbed.start_butler()  # deletes terminated resources, such as an exited container
    testbed.wait_until_no_resources_remain()


@pytest.mark.parametrize("setup", [[], ["export FROM_SETUP=yes"]], ids=["bare", "after-setup"])
def test_special_characters_reach_worker_unchanged(testbed, setup):
    environment = {f"TEXT_{index}": text for index, text in enumerate(SPECIAL_TEXTS)}
    butler = testbed.start_butler(name="It's $(a) pool|\n", tags=SPECIAL_TEXTS, environment=environment, setup=setup)
    _, worker = testbed.start_connected_group(butler, SPECIAL_TEXTS)
    assert set(worker.options["tags"].split(",")) >= set(SPECIAL_TEXTS)
    assert worker.environment.items() >= environment.items()
    assert worker.environment.get("FROM_SETUP") == ("yes" if setup else None)


def test_group_gets_credential_without_exposing_token(testbed):
    butler = testbed.start_butler()
    group_id, worker = testbed.start_connected_group(butler)
    token = load_token()
    assert group_id in testbed.harness.get_exposed_text()
    assert token not in testbed.harness.get_exposed_text() + repr(worker.environment) + repr(worker.options)
    if token_file := worker.environment.get("SCALER_TOKEN_FILE"):
        assert Path(token_file).read_text().strip() == token
        assert Path(token_file).stat().st_mode & 0o077 == 0
    else:
        ticket = Ticket.parse(worker.environment["SCALER_TICKET"])
        _, deadline = TICKET_STUB.unpack(ticket.stub)
        assert ticket == Ticket.issue(token, group_id, deadline)
        assert time.time() < deadline <= time.time() + butler.provisioners[0].backend.startup_deadline_seconds


def test_time_limit_sets_lifetime_and_drain_options(testbed):
    _, worker = testbed.start_connected_group(testbed.start_butler(time_limit_seconds=3600, drain_seconds=300))
    assert 3500 < int(worker.options["lifetime"]) <= 3600
    assert float(worker.options["drain-seconds"]) == 300


def test_render_shows_worker_command_and_starts_nothing(testbed):
    provisioner = testbed.make_provisioner()
    group_id = provisioner.scope.make_group_id("example")
    rendered = provisioner.backend.render(provisioner.build_launch(group_id, 1, ["kind:special"], load_token()))
    assert f"--group-id={group_id}" in rendered
    assert load_token() not in rendered
    assert not testbed.harness.list_resources()

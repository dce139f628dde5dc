"""The scheduler's requests to Butlers, and how it handles their faults."""

import pytest

from scaler.protocol import messages
from scaler.protocol.values import FailureKind, Origin
from scaler.protocol.webhooks import GroupState, Refusal, WorkerGroup, WorkerResponse
from scaler.scheduler.core.autoscaling.records import RequestSucceeded
from tests.scaling.harness import FakeButler, ScalingCluster


@pytest.fixture
def butler():
    return FakeButler()


@pytest.fixture
def cluster(butler):
    return ScalingCluster(butler, responsiveness=1)


def list_requested_demand(butler):
    return [[(demand.tags, demand.count) for demand in request.body.tasks] for request in butler.requests]


# Scaling up.


def test_demand_is_summed_by_tags_minus_starting_workers(cluster, butler):
    cluster.submit_many(3)
    cluster.submit_many(2, priority=5)
    cluster.submit_many(2, tags=["gpu"])
    cluster.advance_time(5)
    cluster.submit()
    cluster.advance_time(5)
    assert list_requested_demand(butler) == [[([], 5), (["gpu"], 2)], [([], 1)]]


def test_responsiveness_zero_requests_one_worker_for_any_queue_length(butler):
    cluster = ScalingCluster(butler, responsiveness=0)
    cluster.submit_many(100)
    cluster.advance_time(20)
    cluster.connect_groups(butler)
    cluster.advance_time(100)
    assert len(butler.requests) == len(butler.groups) == 1


def test_tasks_that_exceed_the_default_estimate_get_workers_before_any_finishes(butler):
    cluster = ScalingCluster(butler, responsiveness=0.5)
    cluster.submit_many(40)
    cluster.advance_time(10)
    assert len(cluster.connect_groups(butler)) <= 10
    cluster.advance_time(3)
    assert len(butler.groups) >= 30


@pytest.mark.parametrize(("butlers", "expects_prefetch"), [([FakeButler()], False), ([], True)])
def test_responsiveness_one_disables_prefetching_only_with_a_butler(butlers, expects_prefetch):
    cluster = ScalingCluster(*butlers, responsiveness=1)
    worker = cluster.add_worker()
    first, *_ = cluster.submit_many(50)
    cluster.finish(first, seconds=1e-5)
    assert (len(cluster.get_assigned_tasks(worker)) > 1) == expects_prefetch


@pytest.mark.parametrize("responsiveness", [0, 0.5, 1])
def test_oversized_slow_starting_group_is_requested_once_and_not_cancelled(responsiveness):
    cluster = ScalingCluster(butler := FakeButler(group_size=8), responsiveness=responsiveness)
    cluster.submit_many(3)
    cluster.advance_time(300)
    assert (len(butler.requests), butler.releases) == (1, [])
    assert cluster.get_warnings() == ["tasks cannot start: no worker is connected; a group is still starting"]
    assert [(group.state, group.expected_workers) for group in cluster.get_status().groups] == [("starting", 8)]


def test_blocked_tasks_are_not_demand(cluster, butler):
    task = cluster.submit()
    for _ in range(9):
        task = cluster.submit(dependencies=[task])
    cluster.advance_time(1)
    cluster.connect_groups(butler)
    cluster.advance_time(60)
    assert list_requested_demand(butler) == [[([], 1)]]


def test_longer_measured_duration_requests_more_workers(butler):
    cluster = ScalingCluster(butler)
    cluster.submit_many(20)
    cluster.advance_time(1)
    first_workers = len(cluster.connect_groups(butler))
    cluster.advance_time(30)
    assert first_workers < len(butler.groups) == 20


def test_butlers_are_called_sequentially_in_configured_order():
    cluster = ScalingCluster(first := FakeButler(max_groups=2), second := FakeButler(), responsiveness=1)
    cluster.submit_many(5)
    cluster.advance_time(5)
    assert (list_requested_demand(first), list_requested_demand(second)) == ([[([], 5)]], [[([], 3)]])

    first.handle_request = lambda request: None
    cluster.submit()
    cluster.advance_time(20)
    assert (len(first.requests), len(second.requests)) == (2, 1)


def test_group_may_connect_before_the_butlers_response(cluster, butler):
    butler.handle_request = lambda request: None
    task = cluster.submit()
    cluster.run_autoscaler()
    cluster.add_group(1, id="early", from_butler=True)
    cluster.finish(task)
    cluster.advance_time(20)
    cluster.handle(RequestSucceeded(butler.requests[0], WorkerResponse([WorkerGroup("early", ["worker"])])))
    cluster.advance_time(30)
    assert butler.releases == ["early"]
    assert not cluster.get_status().groups


# Scaling down.


def test_only_idle_groups_of_butlers_are_released(butler):
    cluster = ScalingCluster(butler)
    static_worker = cluster.add_worker(tags=["other"], reserved_for=["other"])
    task = cluster.submit()
    cluster.advance_time(1)
    cluster.connect_groups(butler)
    cluster.advance_time(100)
    assert not butler.releases
    cluster.finish(task)
    cluster.advance_time(30)
    assert len(butler.releases) == 1
    assert cluster.list_workers() == [static_worker]


def test_idle_gpu_group_is_released_while_untagged_tasks_keep_arriving(cluster, butler):
    cluster.submit(tags=["gpu"])
    cluster.submit()
    cluster.advance_time(1)
    cluster.connect_groups(butler)
    for _ in range(30):
        cluster.finish_all()
        cluster.submit()
        cluster.advance_time(1)
    assert list(butler.groups.values()) == [[]]
    assert len(butler.requests) == 1


def test_starting_group_is_cancelled_when_the_queue_is_empty(cluster, butler):
    cluster.submit_many(2)
    cluster.advance_time(1)
    fast, slow = butler.groups
    cluster.add_group(1, id=fast, from_butler=True)
    cluster.finish_all()
    cluster.advance_time(30)
    assert sorted(butler.releases) == sorted([fast, slow])


def test_untagged_group_is_not_cancelled_for_gpu_workers_that_may_be_reserved(butler):
    cluster = ScalingCluster(butler)
    groups = [WorkerGroup("gpu", ["worker"] * 8, ["gpu"]), WorkerGroup("plain", ["worker"] * 8, [])]
    butler.handle_request = lambda request: WorkerResponse(groups)
    cluster.submit(tags=["gpu"])
    cluster.submit()
    cluster.advance_time(60)
    assert (len(butler.requests), butler.releases) == (1, [])


def test_recurring_demand_keeps_its_group(butler):
    cluster = ScalingCluster(butler)
    for _ in range(10):
        cluster.submit()
        cluster.advance_time(20)
        cluster.connect_groups(butler)
        cluster.finish_all()
        cluster.advance_time(10)
        if len(butler.requests) > 1:
            cluster.submit()
            assert cluster.finish_all()
    assert len(butler.requests) <= 3


def test_draining_group_is_replaced_and_then_released(butler):
    cluster = ScalingCluster(butler, responsiveness=0)
    first, _ = cluster.submit_many(2)
    cluster.advance_time(1)
    [worker], [id] = cluster.connect_groups(butler), butler.groups
    cluster.send_messages(worker.group, messages.Draining())
    cluster.advance_time(5)
    assert (len(butler.groups), butler.releases) == (2, [])
    cluster.finish(first)
    cluster.send_messages(worker.group, messages.CloseSession())
    cluster.run_autoscaler()
    assert butler.releases == [id]


def test_lost_group_is_released_and_gets_no_task_after_reconnecting(cluster, butler):
    cluster.submit()
    cluster.advance_time(1)
    [worker], [id] = cluster.connect_groups(butler), butler.groups
    cluster.disconnect(worker.group)
    cluster.run_autoscaler()
    assert butler.releases == [id]
    [worker] = cluster.add_group(1, id=id, from_butler=True)
    assert not cluster.get_assigned_tasks(worker)
    cluster.run_autoscaler()
    assert not cluster.list_workers()


def test_failed_release_is_retried_with_backoff_and_the_group_exits(cluster, butler):
    butler.release_error = "answered 502"
    cluster.add_group(1, id="stuck", from_butler=True)
    cluster.advance_time(120)
    assert not cluster.list_workers()
    assert [(group.state, group.reason) for group in cluster.get_status().groups] == [("releasing", "answered 502")]
    assert 3 < len(butler.releases) < 15
    butler.release_error = ""
    cluster.advance_time(20)
    assert not cluster.get_status().groups


def test_group_of_unknown_origin_is_released_at_every_butler_despite_an_outage():
    cluster = ScalingCluster(down := FakeButler(), up := FakeButler())
    down.release_error = "cannot be reached"
    cluster.add_group(1, id="orphan", from_butler=True)
    cluster.advance_time(30)
    assert (set(down.releases), up.releases) == ({"orphan"}, ["orphan"])


def test_group_listed_with_keep_is_not_released(cluster, butler):
    butler.listing = [GroupState("minimum", "running", keep=True)]
    cluster.add_group(1, id="minimum", from_butler=True)
    cluster.advance_time(100)
    assert not butler.releases
    butler.listing = [GroupState("minimum", "running")]
    cluster.advance_time(10)
    assert butler.releases == ["minimum"]


# Faults.


@pytest.mark.parametrize(
    "response",
    ["answered 500", WorkerResponse([]), WorkerResponse([WorkerGroup("hollow", [])])],
    ids=["failure", "no group", "no worker"],
)
def test_failing_butler_is_backed_off_and_the_next_is_used(response):
    cluster = ScalingCluster(failing := FakeButler(), working := FakeButler(max_groups=1), responsiveness=1)
    failing.handle_request = lambda request: response
    cluster.submit_many(5)
    cluster.advance_time(120)
    assert 3 < len(failing.requests) < 15
    assert len(working.groups) == 1


def test_duplicate_group_id_is_counted_once(cluster, butler):
    butler.handle_request = lambda request: WorkerResponse([WorkerGroup("same", ["worker"])] * 2)
    cluster.submit_many(5)
    cluster.advance_time(120)
    assert len(butler.requests) < 15
    assert list_requested_demand(butler)[-1] == [([], 4)]


def test_groups_that_never_connect_are_released_with_backoff(cluster, butler):
    butler.handle_request = lambda request: WorkerResponse(
        [WorkerGroup(f"ghost-{request.number}", ["worker"], None, 2)]
    )
    cluster.submit()
    cluster.advance_time(300)
    assert 3 < len(butler.requests) < 10
    assert butler.releases == [f"ghost-{request.number}" for request in butler.requests]
    assert "did not connect in time" in cluster.get_warnings()[-1]


@pytest.mark.parametrize("fault", ["wrong tags", "dies at once"])
def test_unusable_groups_are_released_with_backoff(cluster, butler, fault):
    cluster.submit(tags=["gpu"])
    for _ in range(600):
        cluster.advance_time(0.5)
        for worker in cluster.connect_groups(butler, tags=[]):
            if fault == "dies at once":
                cluster.disconnect(worker.group)
    assert 3 < len(butler.requests) == len(butler.releases) < 10


def test_failed_start_reports_the_providers_message(cluster, butler):
    butler.listing = []
    cluster.submit()
    cluster.run_autoscaler()
    [id] = butler.groups
    butler.listing = [GroupState(id, "failed", "module: command not found")]
    cluster.advance_time(5)
    assert butler.releases == [id]
    assert "module: command not found" in cluster.get_warnings()[-1]
    assert "module: command not found" in cluster.get_status().queues[0].reason


def test_request_is_resent_unchanged_only_if_its_response_was_lost(cluster, butler):
    responses = iter(["answered 500", "lost", "lost", WorkerResponse([]), WorkerResponse([])])
    butler.handle_request = lambda request: next(responses, None)
    cluster.submit()
    cluster.advance_time(12)
    assert [request.number for request in butler.requests][:5] == [1, 2, 2, 2, 3]


def refuse_permanently(request):
    return WorkerResponse([], [Refusal(demand.tags, "no pool has it", never=True) for demand in request.body.tasks])


def test_tasks_fail_only_once_every_butler_refuses_permanently():
    cluster = ScalingCluster(first := FakeButler(), second := FakeButler(max_groups=0))
    first.handle_request = refuse_permanently
    cluster.add_worker(tags=["gpu:nvidia"])
    task = cluster.submit(tags=["gpu:nvidai"])
    cluster.advance_time(30)
    assert task not in cluster.results
    assert "nearest known is 'gpu:nvidia'" in cluster.get_warnings()[-1]
    assert "says: no pool has it" in cluster.get_warnings()[-1]
    second.handle_request = refuse_permanently
    cluster.advance_time(30)
    assert cluster.get_failure_kind(task) is FailureKind.NO_WORKER


def test_permanent_refusal_fails_no_task_that_a_busy_worker_can_run(cluster, butler):
    butler.handle_request = refuse_permanently
    cluster.add_worker(tags=["special"])
    tasks = cluster.submit_many(3, tags=["special"])
    cluster.advance_time(30)
    assert cluster.finish_all() == tasks


def test_after_a_restart_groups_are_adopted_and_not_requested_again(cluster, butler):
    butler.listing = [GroupState("back", "running"), GroupState("queued", "starting", workers=2, tags=["gpu:nvidia"])]
    client = cluster.connect(messages.ClientHello(Origin(), session=999))
    cluster.submit_many(3, tags=["gpu"], client=client)
    cluster.advance_time(1)
    cluster.add_group(1, id="back", tags=["gpu"], from_butler=True)
    cluster.advance_time(100)
    assert not butler.requests
    assert not butler.releases
    cluster.finish_all()
    cluster.advance_time(30)
    assert sorted(butler.releases) == ["back", "queued"]

"""The request planner and the pool state machine, with no socket, thread or clock."""

import itertools
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from scaler.butler.backend import Sighting
from scaler.butler.backends.local import LocalBackend
from scaler.butler.pool import Pool
from scaler.butler.pool_state import DEPRIORITIZATION_SECONDS, MAX_BACKOFF_SECONDS, RETENTION_SECONDS, PoolState
from scaler.butler.provisioner import Provisioner
from scaler.butler.request_planner import RequestPlanner
from scaler.butler.scope import Scope
from scaler.protocol.webhooks import Demand
from scaler.transport.address import Address


class RemoteBackend(LocalBackend):
    shares_files = False
    detected_tags = ()
    listing_lag_seconds = 30
    startup_deadline_seconds = 600
    listing_interval_seconds = 10


class Simulation:
    """Simulates the service and the providers for `pools`, on a virtual clock."""

    def __init__(self, *pools):
        self.pools = pools
        self.now = 1000.0
        self.provider = {}  # group id -> (state, reason)
        self.starts, self.stops = [], []
        self.rejecting_pools, self.pools_dropping_responses, self.pools_failing_listing, self.pools_failing_stop = (
            set(),
            set(),
            set(),
            set(),
        )
        self._seeds = map(str, itertools.count())
        self.restart()

    def restart(self):
        self.pool_states = {}
        for table in self.pools:
            pool = Pool(**{"backend": "remote", "max_groups": 4} | table)
            scope = Scope("c", pool.name, Path("unused"))
            provisioner = Provisioner(pool, scope, RemoteBackend(pool, scope), Address("scheduler", 1), Path("unused"))
            self.pool_states[pool.name] = PoolState(provisioner, lambda: next(self._seeds))
        self.advance(0)

    def advance(self, seconds):
        self.now += seconds
        for name, pool_state in self.pool_states.items():
            if pool_state.begin_listing_if_due(self.now):
                if name in self.pools_failing_listing:
                    pool_state.on_listing_failed("timed out", self.now)
                else:
                    pool_group_ids = filter(pool_state.provisioner.scope.owns_group, self.provider)
                    pool_state.on_listed([Sighting(key, key, *self.provider[key]) for key in pool_group_ids], self.now)
            pool_state.on_tick(self.now)
        self.execute_commands()

    def execute_commands(self):
        for name, pool_state in self.pool_states.items():
            while commands := pool_state.pop_commands():
                for action, group in commands:
                    self._execute_command(name, pool_state, action, group)

    def _execute_command(self, name, pool_state, action, group):
        if action == "start":
            self._execute_start(name, pool_state, group)
        elif action == "read_log":
            pool_state.on_log_read(group, "last line\n", self.now)
        elif name in self.pools_failing_stop:
            pool_state.on_stop_failed(group, "try later")
        else:
            self.stops.append(group.id)
            self.provider.pop(group.id, None)
            pool_state.on_stopped(group, self.now)

    def _execute_start(self, name, pool_state, group):
        self.starts.append(group.id)
        if name in self.rejecting_pools:
            pool_state.on_start_rejected(group, "over quota", self.now)
            return
        self.provider[group.id] = ("starting", "Priority")
        if name in self.pools_dropping_responses:
            pool_state.on_start_unconfirmed(group, "timed out", self.now)
        else:
            pool_state.on_started(group, group.id, self.now)

    def make_planner(self, *demands, key=None):
        return RequestPlanner(key or next(self._seeds), demands, list(self.pool_states.values()))

    def request_groups(self, *demands, key=None):
        planner = self.make_planner(*demands, key=key)
        while True:
            planner.allocate_groups(self.now)
            self.execute_commands()
            if not planner.has_failures:
                return planner.build_response(self.now)

    def start_group(self):
        (group,) = self.request_groups(Demand([], 1)).worker_groups
        return group.worker_group_id

    def mark_running(self, group_id):
        self.provider[group_id] = ("running", "")
        self.advance(10)

    def release_group(self, group_id):
        self.pool_states[get_pool_name(group_id)].on_release(group_id, self.now)
        self.execute_commands()

    def get_state(self, group_id):
        return {
            state.worker_group_id: state for state in self.pool_states[get_pool_name(group_id)].get_group_states()
        }.get(group_id)


def get_pool_name(group_id):
    return group_id.split("-")[2]


def get_group_sizes(response):
    return [(get_pool_name(group.worker_group_id), len(group.worker_ids)) for group in response.worker_groups]


PRIMARY, FALLBACK = {"name": "primary"}, {"name": "fallback"}
GPU = {"name": "gpu", "tags": ["gpu:nvidia"]}


def test_first_matching_pool_is_used():
    simulation = Simulation(PRIMARY, GPU)
    assert get_group_sizes(simulation.request_groups(Demand([], 1))) == [("primary", 1)]
    assert get_group_sizes(simulation.request_groups(Demand([" GPU "], 1))) == [("gpu", 1)]


@pytest.mark.parametrize(("count", "workers", "groups"), [(3, None, 1), (9, None, 2), (999, 9, 2), (999, 0, 0)])
def test_starts_minimum_number_of_groups(count, workers, groups):
    response = Simulation(PRIMARY | {"workers": 8}).request_groups(Demand([], count, workers))
    assert (len(response.worker_groups), response.refusals) == (groups, [])


def test_full_pool_falls_back_then_refuses():
    simulation = Simulation(PRIMARY | {"max_groups": 1}, FALLBACK | {"max_groups": 2})
    assert get_group_sizes(simulation.request_groups(Demand([], 10**12))) == [
        ("primary", 1),
        ("fallback", 1),
        ("fallback", 1),
    ]
    (refusal,) = simulation.request_groups(Demand([], 1)).refusals
    assert not refusal.never
    assert refusal.reason == "pool primary is full, at max_groups = 1; pool fallback is full, at max_groups = 2"


def test_untagged_backlog_does_not_starve_gpu_tasks():
    response = Simulation(PRIMARY, GPU | {"max_groups": 1}).request_groups(Demand([], 4716), Demand(["gpu"], 15))
    assert response.refusals == []
    assert sorted(get_group_sizes(response)) == [("gpu", 1)] + [("primary", 1)] * 4


def test_spare_workers_serve_another_demand():
    assert get_group_sizes(Simulation(GPU | {"workers": 8}).request_groups(Demand([], 2), Demand(["gpu"], 3))) == [
        ("gpu", 8)
    ]


def test_unknown_tag_is_refused_permanently_with_suggestion():
    (refusal,) = Simulation(GPU).request_groups(Demand(["gpu:nvidai"], 1, runtime="python:3.11")).refusals
    assert (refusal.tags, refusal.never, refusal.runtime) == (["gpu:nvidai"], True, "python:3.11")
    assert "lacks the tag gpu:nvidai (it has gpu:nvidia)" in refusal.reason


@pytest.mark.parametrize("memory", [{"memory": "128 GB"}, {"tags": ["memory:128gb"]}])
@pytest.mark.parametrize(
    ("tags", "workers", "expected_tags"),
    [
        ([], 4, ["memory:32gb"]),
        (["memory:8gb"], 4, ["memory:32gb", "memory:8gb"]),
        (["memory:50gb"], 2, ["memory:64gb", "memory:50gb"]),
        (["memory:64gb"], 2, ["memory:64gb"]),
        (["memory:131072mb"], 1, ["memory:128gb", "memory:131072mb"]),
    ],
)
def test_worker_count_is_limited_by_memory(memory, tags, workers, expected_tags):
    (group,) = Simulation(PRIMARY | {"workers": 4} | memory).request_groups(Demand(tags, 1)).worker_groups
    assert (len(group.worker_ids), group.tags) == (workers, expected_tags)


@pytest.mark.parametrize(("memory", "message"), [("32gb", "too little memory"), (None, "does not set `memory`")])
def test_insufficient_or_unknown_memory_is_refused_permanently(memory, message):
    (refusal,) = Simulation(PRIMARY | {"memory": memory}).request_groups(Demand(["memory:64gb"], 1)).refusals
    assert refusal.never
    assert message in refusal.reason


def test_gpu_tasks_get_one_worker_for_each_gpu():
    simulation = Simulation(GPU | {"workers": 8, "gpus": 2})
    assert get_group_sizes(simulation.request_groups(Demand(["gpu"], 3))) == [("gpu", 2), ("gpu", 2)]
    assert get_group_sizes(simulation.request_groups(Demand([], 3))) == [("gpu", 8)]


def test_preferred_tags_rank_pools_without_blocking():
    simulation = Simulation(PRIMARY, {"name": "big", "memory": "64gb", "max_groups": 1}, GPU | {"max_groups": 1})
    response = simulation.request_groups(Demand([], 3, prefer=["gpu", "memory:64gb", "unknown"]))
    assert get_group_sizes(response) == [("gpu", 1), ("big", 1), ("primary", 1)]


@pytest.mark.parametrize(("count", "workers"), [(2, 2), (3, 8)])
def test_preferred_memory_applies_only_if_no_task_waits(count, workers):
    simulation = Simulation(PRIMARY | {"memory": "128gb", "workers": 8, "max_groups": 1})
    assert get_group_sizes(simulation.request_groups(Demand([], count, prefer=["memory:64gb"]))) == [
        ("primary", workers)
    ]


def test_reserved_pool_requires_exact_tag():
    simulation = Simulation(PRIMARY | {"reserved_for": ["user:albert"]})
    assert [refusal.never for refusal in simulation.request_groups(Demand([], 1), Demand(["user"], 1)).refusals] == [
        True,
        True,
    ]
    assert simulation.request_groups(Demand(["user:albert"], 1)).worker_groups[0].tags == ["user:albert"]


@pytest.mark.parametrize(
    ("pool", "runtime", "served"),
    [
        ({}, "python:3.12", True),
        ({"tags": ["python:3.12.4"]}, "python:3.12", True),
        ({"tags": ["python:3.12.4"]}, "python:3.1", False),
        ({"runtimes": ["python:3.11"]}, "python:3.12", False),
        ({}, "function:price", False),
        ({"runtimes": ["function:price"]}, "function:price", True),
        ({"runtimes": ["function:price"]}, "python:3.12", False),
    ],
)
def test_pool_must_support_runtime(pool, runtime, served):
    assert bool(Simulation(PRIMARY | pool).request_groups(Demand([], 1, runtime=runtime)).worker_groups) == served


def test_rejected_start_falls_back_within_request():
    simulation = Simulation(PRIMARY, FALLBACK)
    simulation.rejecting_pools = {"primary"}
    assert get_group_sizes(simulation.request_groups(Demand([], 2))) == [("fallback", 1), ("fallback", 1)]


def test_rejecting_pool_backs_off_exponentially():
    simulation = Simulation(PRIMARY)
    simulation.rejecting_pools = {"primary"}
    for _ in range(3600):
        (refusal,) = simulation.request_groups(Demand([], 4)).refusals
        assert "over quota" in refusal.reason
        assert not refusal.never
        simulation.advance(1)
    assert len(simulation.starts) / 4 <= 9 + 3600 / MAX_BACKOFF_SECONDS
    simulation.rejecting_pools = set()
    simulation.advance(MAX_BACKOFF_SECONDS)
    assert simulation.start_group()


@pytest.mark.parametrize("final_state", [("failed", "exit code 1"), ("ended", "terminated")])
def test_early_exit_deprioritizes_pool(final_state):
    simulation = Simulation(PRIMARY, FALLBACK)
    group_id = simulation.start_group()
    simulation.provider[group_id] = final_state
    simulation.advance(10)
    assert simulation.get_state(group_id).state == "failed"
    assert simulation.get_state(group_id).reason == f"{final_state[1]}; its log ends:\nlast line"
    assert simulation.stops == [group_id]
    simulation.advance(60)
    assert get_pool_name(simulation.start_group()) == "fallback"
    simulation.advance(DEPRIORITIZATION_SECONDS)
    assert get_pool_name(simulation.start_group()) == "primary"


def test_job_that_exits_between_listings_after_long_queueing_reports_log():
    simulation = Simulation({"name": "a", "startup_deadline_seconds": 86400, "time_limit_seconds": 3600})
    group_id = simulation.start_group()
    simulation.advance(7200)
    del simulation.provider[group_id]
    simulation.advance(10)
    assert simulation.get_state(group_id).state == "failed"
    assert "last line" in simulation.get_state(group_id).reason


def test_exit_at_queue_time_limit_is_not_failure():
    simulation = Simulation({"name": "a", "startup_deadline_seconds": 86400})
    group_id = simulation.start_group()
    simulation.mark_running(group_id)
    simulation.provider[group_id] = ("ended", "TIMEOUT")
    simulation.advance(3600)
    assert simulation.get_state(group_id).state == "ended"


def test_exit_at_pool_time_limit_is_not_failure():
    simulation = Simulation(PRIMARY | {"time_limit_seconds": 120, "max_groups": 1}, FALLBACK)
    group_id = simulation.start_group()
    simulation.mark_running(group_id)
    simulation.provider[group_id] = ("ended", "")
    simulation.advance(108)
    assert simulation.get_state(group_id).state == "ended"
    assert get_pool_name(simulation.start_group()) == "primary"


def test_group_past_time_limit_is_stopped():
    simulation = Simulation(PRIMARY | {"time_limit_seconds": 120})
    group_id = simulation.start_group()
    simulation.mark_running(group_id)
    simulation.advance(120)
    assert not simulation.stops
    simulation.advance(70)
    assert simulation.stops == [group_id]


@pytest.mark.parametrize("scheduler_is_first", [False, True])
def test_pending_group_times_out_at_startup_deadline(scheduler_is_first):
    simulation = Simulation(PRIMARY, FALLBACK)
    group_id = simulation.start_group()
    simulation.advance(599)
    assert (simulation.get_state(group_id).state, simulation.get_state(group_id).reason) == ("starting", "Priority")
    simulation.advance(1 if scheduler_is_first else 10)
    simulation.release_group(group_id)
    assert "did not start within 600 s: Priority" in simulation.get_state(group_id).reason
    assert simulation.stops == [group_id]
    assert get_pool_name(simulation.start_group()) == "fallback"


def test_new_group_may_be_unlisted_during_listing_lag():
    simulation = Simulation(PRIMARY)
    group_id = simulation.start_group()
    del simulation.provider[group_id]
    simulation.advance(20)
    assert simulation.get_state(group_id).state == "starting"
    simulation.advance(20)
    assert "no longer lists it" in simulation.get_state(group_id).reason


def test_unconfirmed_start_counts_toward_limit_and_can_be_released():
    simulation = Simulation(PRIMARY | {"max_groups": 1})
    simulation.pools_dropping_responses = {"primary"}
    group_id = simulation.start_group()
    simulation.release_group(group_id)
    assert not simulation.request_groups(Demand([], 1)).worker_groups
    simulation.advance(10)
    assert simulation.starts == simulation.stops == [group_id]


def test_unconfirmed_start_listed_after_timeout_is_stopped():
    simulation = Simulation(PRIMARY)
    simulation.pools_dropping_responses = {"primary"}
    group_id = simulation.start_group()
    delayed_entry = simulation.provider.pop(group_id)
    simulation.advance(40)
    assert (simulation.get_state(group_id).state, simulation.get_state(group_id).reason[:9]) == ("failed", "timed out")
    simulation.provider[group_id] = delayed_entry
    simulation.advance(10)
    assert simulation.stops == [group_id]


def test_release_during_start_stops_group_after_start():
    simulation = Simulation(PRIMARY)
    simulation.make_planner(Demand([], 1)).allocate_groups(simulation.now)
    (group_id,) = simulation.pool_states["primary"].groups
    simulation.release_group(group_id)
    assert simulation.starts == simulation.stops == [group_id]


def test_failed_stop_counts_toward_limit_and_is_retried():
    simulation = Simulation(PRIMARY | {"max_groups": 1})
    group_id = simulation.start_group()
    simulation.pools_failing_stop = {"primary"}
    simulation.release_group(group_id)
    assert not simulation.request_groups(Demand([], 1)).worker_groups
    simulation.pools_failing_stop = set()
    simulation.advance(10)
    assert simulation.stops == [group_id]


def test_group_still_running_after_stop_is_stopped_again():
    simulation = Simulation(PRIMARY)
    group_id = simulation.start_group()
    simulation.release_group(group_id)
    simulation.provider[group_id] = ("running", "")
    simulation.advance(100)
    assert simulation.stops == [group_id, group_id]


def test_no_group_starts_before_first_listing():
    simulation = Simulation(PRIMARY)
    simulation.pools_failing_listing = {"primary"}
    simulation.restart()
    (refusal,) = simulation.request_groups(Demand([], 1)).refusals
    assert refusal.reason == "pool primary cannot list its groups: timed out"


def test_listings_are_rate_limited_and_less_frequent_for_empty_pool():
    simulation = Simulation(PRIMARY)
    pool_state = simulation.pool_states["primary"]
    assert not pool_state.begin_listing_if_due(simulation.now + 99)
    simulation.request_groups(Demand([], 4))
    assert not pool_state.begin_listing_if_due(simulation.now + 9)
    assert pool_state.begin_listing_if_due(simulation.now + 10)
    assert not pool_state.begin_listing_if_due(simulation.now + 1000)


def test_request_retried_after_restart_returns_same_groups():
    simulation = Simulation(PRIMARY | {"max_groups": 2})
    response = simulation.request_groups(Demand([], 2), key="k")
    simulation.restart()
    assert simulation.request_groups(Demand([], 2), key="k") == response
    assert len(simulation.starts) == 2


def test_release_of_unlisted_group_after_restart_stops_it():
    simulation = Simulation(PRIMARY)
    group_id = simulation.start_group()
    delayed_entry = simulation.provider.pop(group_id)
    simulation.restart()
    simulation.release_group(group_id)
    simulation.provider[group_id] = delayed_entry
    simulation.advance(10)
    assert simulation.stops == [group_id]


def test_min_groups_are_started_kept_and_replaced():
    simulation = Simulation(PRIMARY | {"min_groups": 2})
    first, second = simulation.starts
    extra = simulation.start_group()
    assert [simulation.get_state(group_id).keep for group_id in (first, second, extra)] == [True, True, False]
    simulation.release_group(first)
    simulation.release_group(extra)
    simulation.advance(1)
    assert len(simulation.provider) == 2
    simulation.restart()
    assert len(simulation.provider) == 2


EVENTS = st.tuples(
    st.sampled_from(["request", "release", "restart", "wait", "running", "failed", "ended", "unlist", "fault"]),
    st.integers(0, 50),
)


@settings(max_examples=150, deadline=None, database=None)
@given(st.lists(EVENTS, max_size=60))
def test_random_events_respect_max_groups_and_leak_no_group(events):
    simulation = Simulation(PRIMARY | {"max_groups": 2, "min_groups": 1}, FALLBACK | {"max_groups": 3})
    faults = [
        simulation.rejecting_pools,
        simulation.pools_dropping_responses,
        simulation.pools_failing_listing,
        simulation.pools_failing_stop,
    ]
    for event, number in events:
        alive = [key for key, (state, _) in simulation.provider.items() if state in ("starting", "running")]
        if event == "request":
            simulation.request_groups(Demand([], number))
        elif event == "restart":
            simulation.restart()
        elif event == "wait":
            simulation.advance(number**2)
        elif event == "fault":
            faults[number % 4].symmetric_difference_update({"primary" if number % 3 else "fallback"})
        elif event == "release" and simulation.starts:
            simulation.release_group(simulation.starts[number % len(simulation.starts)])
        elif event == "unlist" and alive:
            del simulation.provider[alive[number % len(alive)]]
        elif event in ("running", "failed", "ended") and alive:
            simulation.provider[alive[number % len(alive)]] = (event, "")
        pools = [
            get_pool_name(key) for key, (state, _) in simulation.provider.items() if state in ("starting", "running")
        ]
        assert pools.count("primary") <= 2
        assert pools.count("fallback") <= 3

    for fault in faults:
        fault.clear()
    for pool_state in simulation.pool_states.values():
        pool_state.on_close(simulation.now)
    for _ in range(4):
        simulation.advance(RETENTION_SECONDS)
    assert len(set(simulation.starts)) == len(simulation.starts)
    assert simulation.provider == {}
    assert all(pool_state.is_closed and not pool_state.groups for pool_state in simulation.pool_states.values())

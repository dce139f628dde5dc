from hypothesis import given
from hypothesis import strategies as st

from scaler.scheduler.core.autoscaling.policy import MIN_IDLE_TIMEOUT_SECONDS, IdleGroup, Load, Policy

responsiveness_values = st.floats(0, 1)
durations = st.floats(1e-5, 1e5)
startups = st.floats(0.1, 1e4)
loads = st.builds(Load, st.integers(1, 10**7), st.integers(0, 10**5), durations, startups, st.integers(1, 256))


@given(loads)
def test_responsiveness_zero_requests_the_minimum_and_one_a_worker_per_task(load):
    assert Policy(0).compute_additional_workers(load) == (0 if load.worker_count else 1)
    assert Policy(1).compute_additional_workers(load) == load.queued_count


@given(loads, responsiveness_values, responsiveness_values)
def test_requested_worker_count_is_monotonic_in_responsiveness(load, first, second):
    lower, higher = (
        Policy(responsiveness).compute_additional_workers(load) for responsiveness in sorted([first, second])
    )
    assert (not load.worker_count) <= lower <= higher <= load.queued_count


def test_each_responsiveness_step_requests_more_workers_up_to_the_task_count():
    load = Load(queued_count=10_000, worker_count=0, task_seconds=1, startup_seconds=60, group_size=4)
    worker_counts = [Policy(step / 10).compute_additional_workers(load) for step in range(10)]
    assert worker_counts == sorted(set(worker_counts))


def test_default_task_duration_increases_with_responsiveness():
    assert [Policy(responsiveness).get_default_task_seconds(startup_seconds=10) for responsiveness in (0, 0.5, 1)] == [
        0,
        3,
        6,
    ]


def test_queue_that_drains_within_the_startup_time_requests_no_workers():
    load = Load(queued_count=1000, worker_count=4, task_seconds=0.01, startup_seconds=60, group_size=4)
    assert Policy(0.5).compute_additional_workers(load) == 0


def test_low_responsiveness_requests_fewer_workers_for_larger_groups():
    single = Load(queued_count=1000, worker_count=0, task_seconds=400, startup_seconds=10, group_size=1)
    assert (
        Policy(0.1).compute_additional_workers(single._replace(group_size=16))
        < Policy(0.1).compute_additional_workers(single) / 2
    )


@given(responsiveness_values, st.floats(0.1, 2), st.lists(durations, max_size=12), st.integers(0, 10**6), durations)
def test_one_second_startup_limits_the_idle_timeout_to_thirty_seconds(
    responsiveness, startup_seconds, idle_periods, burst_size, task_seconds
):
    assert (
        0
        < Policy(responsiveness).compute_idle_timeout(
            IdleGroup(4, 0, startup_seconds, idle_periods, burst_size, task_seconds)
        )
        < 30
    )


def test_idle_timeout_spans_idle_periods_only_if_that_is_cheaper_than_a_restart():
    def compute_timeout(idle_seconds):
        return Policy(0.5).compute_idle_timeout(IdleGroup(1, 0, 60, [idle_seconds] * 5, 1, 1))

    assert compute_timeout(30) > 30
    assert compute_timeout(1000) < 30


@given(startups, st.lists(durations, max_size=12), st.integers(0, 10**6), durations)
def test_responsiveness_zero_gives_the_minimum_idle_timeout(startup_seconds, idle_periods, burst_size, task_seconds):
    assert (
        Policy(0).compute_idle_timeout(IdleGroup(4, 0, startup_seconds, idle_periods, burst_size, task_seconds))
        == MIN_IDLE_TIMEOUT_SECONDS
    )


def test_idle_timeout_above_the_minimum_grows_with_every_step_of_responsiveness():
    group = IdleGroup(4, 0, startup_seconds=60, idle_periods_seconds=[], burst_size=4, task_seconds=1)
    timeouts = [Policy(step / 10).compute_idle_timeout(group) for step in range(3, 11)]
    assert timeouts == sorted(set(timeouts))


def test_responsiveness_one_gives_a_long_idle_timeout_only_to_groups_that_bursts_need():
    group = IdleGroup(
        4, other_worker_count=4, startup_seconds=60, idle_periods_seconds=[], burst_size=100, task_seconds=1
    )
    assert Policy(1).compute_idle_timeout(group) > 20 * 60
    assert Policy(1).compute_idle_timeout(group._replace(burst_size=4)) < 60

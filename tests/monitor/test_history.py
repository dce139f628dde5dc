"""What the core records for the status and the dashboard."""

from scaler.protocol import messages
from scaler.protocol.values import Failure, FailureKind, Value
from scaler.scheduler.core.failure_log import MAX_FAILURE_ENTRIES
from scaler.scheduler.core.monitoring import history, timeline
from scaler.scheduler.core.monitoring.status import MAX_EXPLAINED_QUEUES
from tests.monitor.support import FakeCluster


def create_exception(message, line=1):
    return Value(failure=Failure(FailureKind.EXCEPTION, message, f'Traceback:\n  File "work.py", line {line}\n'))


def test_progress_is_counted_by_function(fake_cluster):
    fake_cluster.add_worker()
    done, failed, _, cancelled, _ = fake_cluster.submit_many(5, name="price")
    fake_cluster.submit(name="train", tags=["gpu"])
    fake_cluster.finish(done, seconds=1)
    fake_cluster.fail(failed, seconds=3)
    fake_cluster.cancel(cancelled)
    price, train = fake_cluster.get_status().functions
    assert (price.name, price.waiting, price.running, price.done, price.failed) == ("price", 1, 1, 1, 1)
    assert (price.cancelled, price.mean_seconds) == (1, 2)
    assert (train.waiting, train.mean_seconds) == (1, None)


def test_failures_at_one_line_are_one_entry_with_the_latest_message(fake_cluster):
    fake_cluster.add_worker()
    for value in (
        create_exception("KeyError: 1"),
        create_exception("KeyError: 2", line=9),
        create_exception("KeyError: 3"),
    ):
        fake_cluster.advance_time(1)
        fake_cluster.finish(fake_cluster.submit(), value)
    fake_cluster.advance_time(2)
    failures = fake_cluster.get_status().failures
    assert [(failure.count, failure.message, failure.seconds_ago) for failure in failures] == [
        (2, "KeyError: 3", 2),
        (1, "KeyError: 2", 3),
    ]
    assert "line 9" in failures[1].traceback


def test_traceback_is_stored_once_and_not_sent_to_clients(fake_cluster):
    fake_cluster.add_worker()
    task = fake_cluster.submit(name="cause")
    fake_cluster.submit(name="dependent", dependencies=[task])
    fake_cluster.finish(task, create_exception("KeyError: 1"))
    assert fake_cluster.results[task].failure.traceback == ""
    assert {failure.function: bool(failure.traceback) for failure in fake_cluster.get_status().failures} == {
        "cause": True,
        "dependent": False,
    }


def test_retried_attempt_is_not_logged_as_a_failure(fake_cluster):
    fake_cluster.add_worker()
    task = fake_cluster.submit(retries=1)
    fake_cluster.finish(task, create_exception("KeyError: 1"))
    assert fake_cluster.get_status().failures == []
    fake_cluster.finish(task, create_exception("KeyError: 2"))
    assert [failure.message for failure in fake_cluster.get_status().failures] == ["KeyError: 2"]


def test_only_the_latest_failures_are_kept(fake_cluster):
    fake_cluster.add_worker()
    for line in range(2 * MAX_FAILURE_ENTRIES):
        fake_cluster.finish(fake_cluster.submit(), create_exception(f"KeyError: {line}", line))
    failures = fake_cluster.get_status().failures
    assert (len(failures), failures[0].message) == (MAX_FAILURE_ENTRIES, f"KeyError: {line}")


def test_unservable_queues_sort_first_and_all_have_a_reason(fake_cluster):
    fake_cluster.add_worker()
    fake_cluster.submit_many(50)
    for index in range(MAX_EXPLAINED_QUEUES + 1):
        fake_cluster.submit_many(30 - index, tags=[f"rack:{index}"])
    first, *_, unexplained, served = fake_cluster.get_status().queues
    assert "no worker has the tag 'rack:0'" in first.reason
    assert unexplained.reason == "no worker can run them"
    assert (served.tags, served.queued, served.workers) == ((), 49, 1)


def test_a_workers_batches_within_a_period_are_one_span(fake_cluster):
    fake_cluster.add_worker(id="group")
    fake_cluster.advance_time(1)
    first, *rest = fake_cluster.submit_many(100, name="small")
    fake_cluster.fail(first, seconds=0.001)
    fake_cluster.finish_all(seconds=0.001)
    (span,) = fake_cluster.get_update().spans
    assert (span.group, span.worker, span.function, span.ended_at) == ("group", 0, "small", 1)
    assert (span.tasks, span.failed, round(span.busy_seconds, 6)) == (1 + len(rest), 1, 0.1)


def test_update_contains_only_new_samples_and_open_spans(fake_cluster):
    fake_cluster.add_worker(id="group")
    for name in "old", "open":
        fake_cluster.advance_time(1)
        fake_cluster.finish(fake_cluster.submit(name=name))
    previous_update = fake_cluster.get_update()
    fake_cluster.advance_time(1)
    fake_cluster.finish(fake_cluster.submit(name="new"))
    fake_cluster.submit(name="slow")
    fake_cluster.advance_time(1)
    update = fake_cluster.get_update(since=previous_update.samples[-1].at, from_period=previous_update.period)
    assert [(span.function, span.started_at, span.ended_at) for span in update.spans] == [("open", 1, 2), ("new", 2, 3)]
    assert [(task.function, task.started_at) for task in update.running] == [("slow", 3)]
    assert [(sample.at, sample.busy_workers) for sample in update.samples] == [(2.5, 0), (3, 0), (3.5, 1), (4, 1)]


def test_the_history_is_bounded(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_SPANS", 10)
    fake_cluster = FakeCluster()
    for _ in range(history.MAX_GROUP_EVENTS):
        worker = fake_cluster.add_worker()
        fake_cluster.finish(fake_cluster.submit())
        fake_cluster.advance_time(4)
        fake_cluster.disconnect(worker.group)
    update = fake_cluster.get_update()
    assert len(update.spans) == 10
    assert (len(update.events), len(update.samples)) == (history.MAX_GROUP_EVENTS, history.MAX_SAMPLES)


def test_group_state_transitions_are_recorded(fake_cluster):
    worker = fake_cluster.add_worker(id="group")
    for message in messages.MemoryUse(1, 4), messages.Draining():
        fake_cluster.send_messages(worker.group, message)
        fake_cluster.advance_time(1)
    (group,) = fake_cluster.get_status().groups
    assert (group.memory_bytes, group.memory_limit_bytes) == (1, 4)
    fake_cluster.send_messages(worker.group, messages.CloseSession())
    fake_cluster.advance_time(1)
    assert [(event.group, event.state) for event in fake_cluster.get_update().events] == [
        ("group", "running"),
        ("group", "draining"),
        ("group", "gone"),
    ]

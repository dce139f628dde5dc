from scaler.protocol.messages import ClientHello, CloseSession, Evict, Output, Submit, Welcome
from scaler.protocol.values import Call, Origin, TaskOptions, Value
from scaler.scheduler.core.events import CongestionChanged
from scaler.scheduler.core.task_output import MAX_CONGESTED_CHARACTERS
from tests.scheduler.harness import RUNTIME


def test_context_is_an_input_like_the_function(cluster):
    worker = cluster.add_worker()
    inputs = {
        101: Value(b"function"),
        102: Value(b"context", references=(103,)),
        103: Value(b"held"),
        104: Value(b"other"),
    }
    calls = [Call(id, 101, b"", context=context) for id, context in [(1001, 102), (1002, 102), (1003, 104), (1004, 0)]]
    cluster.send_messages(cluster.client, Submit("work", TaskOptions(RUNTIME), calls, inputs))
    for call, expected in zip(calls, [{101, 102, 103}, {101, 102, 103}, {101, 104}, {101}], strict=True):
        cluster.check_invariants()
        assert set(worker.assignments[call.id].inputs) == expected
        cluster.finish(call.id)
    assert cluster.get_status().objects == len(calls)


def test_session_close_is_sent_only_to_groups_that_ran_its_tasks(cluster):
    used, unused = cluster.add_worker(), cluster.add_worker()
    cluster.finish(cluster.submit())
    cluster.send_messages(cluster.client, CloseSession())
    assert Evict([], [cluster.client]) in cluster.received[used.group]
    assert Evict([], [cluster.client]) not in cluster.received[unused.group]


def test_functions_of_one_name_have_separate_estimates_and_one_status_row(cluster):
    worker = cluster.add_worker()

    def submit(function_key, ids):
        calls = [Call(id, 101, b"") for id in ids]
        cluster.send_messages(
            cluster.client, Submit("<lambda>", TaskOptions(RUNTIME), calls, {101: Value()}, None, function_key)
        )

    submit("fast", [1001])
    cluster.finish(1001, seconds=1e-5)
    submit("slow", [1002, 1003])
    assert list(worker.assignments) == [1002]
    assert [(row.name, row.done, row.running, row.waiting) for row in cluster.get_status().functions] == [
        ("<lambda>", 1, 1, 1)
    ]


def test_disconnected_client_keeps_its_tasks_for_its_own_timeout(cluster):
    client = cluster.connect(ClientHello(Origin(), timeout_seconds=600))
    cluster.add_worker()
    task = cluster.submit(client=client)
    cluster.disconnect(client, has_died=False)
    cluster.advance_time(600)
    assert task not in cluster.stopping_tasks
    cluster.advance_time(1)
    assert task in cluster.stopping_tasks


def test_client_is_notified_of_session_expiry_and_can_submit_again(cluster):
    client = cluster.add_client(timeout_seconds=5)
    cluster.disconnect(client, has_died=False)
    cluster.advance_time(6)
    cluster.add_client(session=client)
    assert [welcome.has_expired for welcome in cluster.get_messages(client, Welcome)] == [False, True]
    worker = cluster.add_worker()
    assert cluster.get_worker(cluster.submit(client=client)) is worker


def test_output_for_a_disconnected_client_is_reported_as_dropped(cluster):
    worker = cluster.add_worker()
    cluster.disconnect(cluster.client, has_died=False)
    cluster.send_messages(worker.group, Output(cluster.client, "12345"))
    cluster.add_client(session=cluster.client)
    [notice] = cluster.get_messages(cluster.client, Output)
    assert "dropped 5 characters" in notice.text


def test_output_beyond_a_congested_clients_buffer_is_reported_as_dropped(cluster):
    worker, connection = cluster.add_worker(), cluster.connections[cluster.client]
    cluster.handle(CongestionChanged(connection, is_congested=True))
    cluster.send_messages(
        worker.group, Output(cluster.client, "x" * MAX_CONGESTED_CHARACTERS), Output(cluster.client, "123")
    )
    cluster.handle(CongestionChanged(connection, is_congested=False))
    buffered, notice = cluster.get_messages(cluster.client, Output)
    assert len(buffered.text) == MAX_CONGESTED_CHARACTERS
    assert "dropped 3 characters" in notice.text

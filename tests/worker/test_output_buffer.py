"""Task output that the agent cannot send is either kept or reported as dropped."""

from scaler.protocol.messages import Output, TasksFinished
from scaler.transport.address import Address
from scaler.worker.group.output_buffer import MAX_BUFFERED_MESSAGES
from scaler.worker.group.scheduler_connection import SchedulerConnection
from scaler.worker.settings import GroupSettings


class FakeLink:
    def __init__(self, is_congested):
        self.is_congested = is_congested
        self.sent = []
        self.send = self.sent.extend


def create_connection():
    return SchedulerConnection(GroupSettings(scheduler=Address("127.0.0.1", 1), worker_count=1), "token", print)


def test_each_client_is_notified_of_output_dropped_during_a_disconnection():
    connection = create_connection()
    outputs = [Output(7, "abc"), Output(8, "defg"), Output(7, "hi"), *[Output(9, "kept")] * MAX_BUFFERED_MESSAGES]
    for output in outputs:
        connection.send_output(output)
    connection._stream = stream = FakeLink(is_congested=False)
    connection.send([])
    connection.send([])
    assert [(notice.owner, notice.is_error) for notice in stream.sent[:2]] == [(7, True), (8, True)]
    assert "5 characters of task output were dropped" in stream.sent[0].text
    assert stream.sent[2:] == outputs[3:]


def test_notice_precedes_the_result_on_a_congested_connection():
    connection = create_connection()
    connection._stream = stream = FakeLink(is_congested=True)
    connection.send_output(Output(7, "abc"))
    assert stream.sent == []
    connection.send([TasksFinished(0, {})])
    notice, done = stream.sent
    assert (notice.owner, "3 characters" in notice.text, done) == (7, True, TasksFinished(0, {}))

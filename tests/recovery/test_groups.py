"""Groups that are killed, drained or stopped at their time limit."""

import os
import signal

import psutil
import pytest

from scaler import WorkerDiedError
from tests.recovery.deployment import start_daemon
from tests.support import has_exited, wait_until

pytestmark = pytest.mark.filterwarnings("ignore::scaler.errors.TaskWaitingWarning")


@pytest.mark.parametrize("process_to_kill", ["agent", "fork server"])
def test_killed_group_loses_no_result_and_leaves_no_process(deployment, process_to_kill):
    recorder = deployment.recorder
    deployment.start_scheduler()
    agent = deployment.start_group()
    client = deployment.connect_client()
    daemon = psutil.Process(client.submit(start_daemon).result())
    unread = client.submit(lambda: bytes(2**20 * recorder("finished")))
    recorder.block("running")
    running = client.submit(lambda data: recorder("running", len(data)), unread)
    recorder.wait_for_start("running")

    processes = [agent, daemon, *agent.children(recursive=True)]
    (agent if process_to_kill == "agent" else agent.children()[0]).kill()
    wait_until(lambda: all(map(has_exited, processes)))
    recorder.unblock("running")
    deployment.start_group()

    assert running.result() == 2**20 + 1
    assert unread.result() == bytes(2**20)
    assert recorder.rerun_counts == {"running": 2}


def test_task_that_repeatedly_kills_its_group_fails_without_affecting_others(deployment):
    deployment.start_scheduler()
    agents = [deployment.start_command("worker", deployment.address, "--workers=1") for _ in range(5)]
    client = deployment.connect_client()
    group_killer = client.submit(lambda: (psutil.Process(os.getppid()).parent().kill(), signal.pause()))
    with pytest.raises(WorkerDiedError, match="3 attempts"):
        group_killer.result()
    assert client.map(abs, [-1, -2]) == [1, 2]
    assert any(agent.poll() is None for agent in agents)


def test_sigterm_drains_the_running_task_and_accepts_no_new_task(deployment):
    recorder = deployment.recorder
    deployment.start_scheduler()
    agent = deployment.start_group(workers=2)
    client = deployment.connect_client()
    recorder.block("running")
    running = client.submit(recorder, "running")
    recorder.wait_for_start("running")

    agent.terminate()
    wait_until(lambda: deployment.status.groups[0].state == "draining")
    later = client.submit(recorder, "later")
    wait_until(lambda: deployment.status.tasks.queued == 1)
    recorder.unblock("running")

    assert running.result() == 1
    assert agent.wait(30) == 0
    assert recorder.runs == ["running"]
    deployment.start_group()
    assert later.result() == 1


def test_sigterm_after_scheduler_shutdown_exits_without_reconnecting(deployment):
    deployment.start_scheduler()
    agent = deployment.start_group()
    deployment.recorder.block("endless")
    deployment.connect_client().submit(deployment.recorder, "endless")
    deployment.recorder.wait_for_start("endless")
    (process,) = agent.children()[0].children()
    deployment.scheduler.send_signal(signal.SIGINT)
    deployment.scheduler.wait(30)
    wait_until(lambda: has_exited(process))

    agent.terminate()
    assert agent.wait(30) == 0


def test_graceful_group_exits_are_not_counted_as_crashes(deployment):
    """The task is interrupted by four group exits, which exceeds the crash limit."""
    recorder = deployment.recorder
    deployment.start_scheduler()
    recorder.block("long")
    future = deployment.connect_client().submit(recorder, "long")
    for runs in range(1, 5):
        agent = deployment.start_group()
        wait_until(lambda runs=runs: len(recorder.runs) == runs)
        agent.send_signal(signal.SIGINT)
        assert agent.wait(30) == 0
    recorder.unblock("long")
    deployment.start_group()
    assert future.result() == 1


def test_group_exits_at_its_time_limit_and_returns_running_tasks(deployment):
    recorder = deployment.recorder
    deployment.start_scheduler()
    recorder.block("long")
    future = deployment.connect_client().submit(recorder, "long")
    while not recorder.runs:  # under load, a group may reach its time limit before it starts the task
        assert deployment.start_command("worker", deployment.address, "--workers=1", "--lifetime=1.5").wait(60) == 0
    assert "its time limit is near" in deployment.log
    recorder.unblock("long")
    deployment.start_group()
    assert future.result() == 1
    assert recorder.rerun_counts == {"long": 2}

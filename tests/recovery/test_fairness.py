"""No client starves another. Delays are measured in task counts, so they are independent of machine load."""

import subprocess
import sys
from contextlib import suppress

import psutil

from scaler.protocol.messages import GetStatus
from tests.recovery.deployment import PROJECT_DIRECTORY, suspend_process_tree
from tests.support import wait_until
from tests.trust.peers import register_client


def test_first_task_waits_for_one_task_of_a_client_with_a_million(deployment):
    deployment.start_scheduler()
    deployment.start_group()
    script = """if True:
        import sys, scaler
        from tests.recovery.deployment import TaskRecorder
        def names():
            yield from map(str, range(1_000_000))
            print("all queued", flush=True)
        scaler.Client(sys.argv[1]).map(TaskRecorder(sys.argv[2]), names())
    """
    deployment.recorder.block("0", "1")
    arguments = [sys.executable, "-c", script, deployment.address, deployment.directory]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, cwd=PROJECT_DIRECTORY) as bulk_client:
        try:
            assert bulk_client.stdout.readline() == b"all queued\n"
            deployment.recorder.wait_for_start("0")
            client = deployment.connect_client()
            future = client.options(tags=["python"]).submit(deployment.recorder, "other")
            wait_until(lambda: any(queue.tags for queue in deployment.status.queues))
            deployment.recorder.unblock("0")
            assert future.result() == 1
            assert deployment.recorder.runs[:2] == ["0", "other"]
        finally:
            bulk_client.kill()


def test_suspended_client_does_not_delay_other_clients(deployment):
    deployment.start_scheduler()
    deployment.start_group(workers=2)
    script = """if True:
        import sys, scaler
        client = scaler.Client(sys.argv[1])
        gate = client.options(tags=["gate"]).submit(int, 4000)
        futures = [client.submit(bytes, gate) for _ in range(5000)]
        print(sum(len(future.result()) for future in futures))
    """
    with psutil.Popen([sys.executable, "-c", script, deployment.address], stdout=subprocess.PIPE) as frozen:
        try:
            wait_until(lambda: deployment.status.tasks.blocked == 5000)
            suspend_process_tree(frozen)
            deployment.start_group("--tags=gate")
            wait_until(lambda: deployment.status.tasks.done == 5001, 60)  # 20 MB, far more than the kernel buffers
            assert deployment.connect_client().map(abs, range(-1000, 0)) == list(range(1000, 0, -1))
            frozen.resume()
            assert int(frozen.stdout.readline()) == 5000 * 4000
        finally:
            frozen.kill()


def test_scheduler_memory_is_bounded_for_a_peer_that_never_reads(deployment):
    deployment.start_scheduler()
    deployment.start_group()
    non_reading_peer = deployment.enter_context(register_client(deployment.address))
    non_reading_peer.socket.settimeout(2)
    before = deployment.scheduler.memory_info().rss
    with suppress(TimeoutError):  # the scheduler has paused reading
        for _ in range(500):
            non_reading_peer.send([GetStatus()] * 2000)  # the responses would total 200 MB
    assert deployment.connect_client().submit(abs, -1).result() == 1
    assert deployment.scheduler.memory_info().rss - before < 64 * 2**20

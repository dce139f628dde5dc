"""A local cluster starts in unusual processes, and can be shut down from any context."""

import gc
import os
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from scaler import SchedulerClusterCombo
from tests.support import has_exited, wait_until

RUN_TASK = """
from scaler import Client
with Client() as client:
    print(client.submit(pow, 2, 10).result())
"""
OPEN_MANY_FILES = """
import os, resource
resource.setrlimit(resource.RLIMIT_NOFILE, (2048, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
descriptors = [os.open(os.devnull, os.O_RDONLY) for _ in range(1100)]
"""
REMOVE_HOME = """
import os
del os.environ["SCALER_TOKEN"], os.environ["XDG_CONFIG_HOME"]
os.environ["HOME"] = os.devnull
"""
BLOCK_SIGNALS = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD, signal.SIGINT, signal.SIGTERM])
"""


@pytest.mark.parametrize("setup", [OPEN_MANY_FILES, REMOVE_HOME, BLOCK_SIGNALS], ids=["files", "home", "signals"])
def test_local_cluster_runs_a_task_in_an_unusual_process(setup, tmp_path):
    command, environment = [sys.executable, "-c", setup + RUN_TASK], os.environ | {"TMPDIR": str(tmp_path)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=25)
    assert (result.stdout, result.stderr) == ("1024\n", "")


def test_shutdown_from_several_threads_returns_after_the_cluster_has_exited():
    cluster = SchedulerClusterCombo(0)
    supervisor = psutil.Process(cluster._process.pid)

    def shut_down(_):
        cluster.shutdown()
        return has_exited(supervisor)

    with ThreadPoolExecutor(4) as executor:
        assert list(executor.map(shut_down, range(4))) == [True] * 4
    assert "shut down" in repr(cluster)


def test_shutdown_is_reentrant_from_a_signal_handler(monkeypatch):
    cluster = SchedulerClusterCombo(0)
    waitid = os.waitid

    def interrupt_and_wait(*arguments):
        monkeypatch.setattr(os, "waitid", waitid)
        signal.raise_signal(signal.SIGUSR1)
        return waitid(*arguments)

    previous_handler = signal.signal(signal.SIGUSR1, lambda *_: cluster.shutdown())
    monkeypatch.setattr(os, "waitid", interrupt_and_wait)
    try:
        cluster.shutdown()
    finally:
        signal.signal(signal.SIGUSR1, previous_handler)
    assert (os.waitid, cluster._process.returncode) == (waitid, 0)


def test_finalizer_stops_the_cluster_without_blocking():
    class Owner:
        pass

    cluster, owner = SchedulerClusterCombo(0), Owner()
    supervisor = psutil.Process(cluster._process.pid)
    owner.cycle = owner
    weakref.finalize(owner, cluster.shutdown, wait=False)
    supervisor.suspend()  # a blocking shutdown would never return
    del owner, cluster
    gc.collect()
    supervisor.resume()
    wait_until(lambda: has_exited(supervisor))

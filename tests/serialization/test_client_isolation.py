"""No client's task changes what another client's task sees, and a worker frees a client's state at disconnection."""

import os
import signal
import subprocess
import sys
import threading
import time

import numpy
import psutil
import pytest

from scaler import Client
from scaler.worker.process.task_loader import ENTRY_OVERHEAD_BYTES, MAX_SMALL_CACHE_BYTES
from tests.support import wait_until

# For each setting: a statement that changes it, and an expression that reads it.
SETTINGS = {
    "environment": ("import os; os.environ['REGION'] = 'emea'", "__import__('os').getenv('REGION')"),
    "directory": ("import os; os.chdir('/')", "__import__('os').getcwd()"),
    "umask": ("import os; os.umask(0o777)", "open('/proc/self/status').read().split('Umask:')[1].split()[0]"),
    "signal": ("import signal; signal.signal(10, signal.SIG_IGN)", "str(__import__('signal').getsignal(10))"),
    "search path": ("import sys; sys.path.append('/plugins')", "__import__('sys').path"),
    "recursion limit": ("import sys; sys.setrecursionlimit(500)", "__import__('sys').getrecursionlimit()"),
    "logging": ("import logging; logging.root.setLevel(5)", "__import__('logging').root.level"),
    "warnings": ("import warnings; warnings.simplefilter('error')", "__import__('warnings').filters[0][2:]"),
    "decimal": ("import decimal; decimal.getcontext().prec = 3", "str(__import__('decimal').Decimal(1) / 3)"),
    "numpy": ("import numpy; numpy.seterr(divide='raise')", "__import__('numpy').geterr()"),
    "pandas": (
        "import pandas; pandas.set_option('display.precision', 1)",
        "__import__('pandas').options.display.precision",
    ),
    "script": ("import __main__; __main__.rate = 1", "hasattr(__import__('__main__'), 'rate')"),
}


@pytest.fixture(scope="module")
def cluster(single_worker_cluster):
    return single_worker_cluster


@pytest.fixture
def other_client(cluster):
    with Client(cluster.get_address()) as client:
        yield client


def get_process_id(client):
    return client.submit(os.getpid).result()


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_stays_with_the_client_that_changed_it(client, other_client, name):
    statement, expression = SETTINGS[name]
    process_id, default = get_process_id(client), other_client.submit(eval, expression, {}).result()
    client.submit(exec, statement, {}).result()
    changed = client.submit(eval, expression, {}).result()
    assert changed != default
    assert other_client.submit(eval, expression, {}).result() == default
    assert client.submit(eval, expression, {}).result() == changed
    assert get_process_id(client) == process_id


def test_seeding_a_global_generator_does_not_reach_later_tasks(client, other_client):
    draws = []
    for reader in (client, client, other_client, other_client):
        client.submit(lambda: numpy.random.seed(0)).result()
        draws.append(reader.submit(numpy.random.rand).result())
    assert len(set(draws)) == 4


@pytest.mark.parametrize(
    "statement",
    [
        "sys.stdout.close()",
        "sys.stderr.detach()",
        "sys.stdout = io.TextIOWrapper(sys.stdout.buffer)",
        "with open(os.devnull, 'w') as sys.stdout: pass",
        "del sys.stdout",
        "os.close(1)",
    ],
)
@pytest.mark.parametrize("stream_output", [False, True])
def test_standard_streams_are_restored_between_tasks(cluster, statement, stream_output):
    with Client(cluster.get_address(), stream_output=stream_output) as client:
        client.submit(exec, f"import io, os, sys\n{statement}", {}).result()
        for name in ("stdout", "stderr"):
            client.submit(exec, f"import sys; print(file=sys.{name}, flush=True)", {}).result()


def test_a_timer_ends_with_its_task(client):
    def replace_timer(_):
        return signal.setitimer(signal.ITIMER_REAL, 100)

    assert client.map(replace_timer, range(100)) == [(0, 0)] * 100


def leak_memory():
    vars(sys)["leaked"] = b"x" * 400_000_000


def leak_thread():
    threading.Thread(target=time.sleep, args=[100], daemon=True).start()


def leak_process():
    subprocess.Popen(["sleep", "100"])


def lower_limit():
    resource = __import__("resource")
    resource.setrlimit(resource.RLIMIT_NOFILE, (100, 100))


@pytest.mark.parametrize("corrupt_process_state", [leak_memory, leak_thread, leak_process, lower_limit])
def test_a_process_that_a_client_leaves_unfit_is_replaced(client, other_client, corrupt_process_state):
    process_id = get_process_id(client)
    client.submit(corrupt_process_state).result()
    client.disconnect()
    wait_until(lambda: get_process_id(other_client) != process_id)


def test_a_process_is_replaced_after_a_memory_error_without_failing_other_tasks(client):
    process_id = get_process_id(client)
    futures = [client.submit(bytearray, size) for size in (1, 2**60, 2, 3)]
    assert [type(future.exception()) for future in futures] == [type(None), MemoryError, type(None), type(None)]
    assert get_process_id(client) != process_id


def test_globals_and_shared_objects_are_freed_when_their_client_disconnects(client, other_client):
    namespace = {"__name__": "__main__"}
    exec("table = None\ndef load(shared):\n    global table; table = b'x' * 30_000_000", namespace)
    process = psutil.Process(get_process_id(other_client))
    initial_bytes = process.memory_info().rss
    client.submit(namespace["load"], client.send_object(b"y" * 30_000_000, shared=True)).result()
    assert process.memory_info().rss > initial_bytes + 50e6
    client.disconnect()
    wait_until(lambda: process.memory_info().rss < initial_bytes + 20e6)


def test_a_worker_keeps_a_bounded_number_of_functions(client):
    def count_functions():
        objects = __import__("gc").get_objects()
        return sum(getattr(obj, "__name__", None) == "<lambda>" for obj in objects if type(obj).__name__ == "function")

    limit = MAX_SMALL_CACHE_BYTES // ENTRY_OVERHEAD_BYTES
    futures = [client.submit(lambda number=number: number) for number in range(2 * limit)]
    assert [future.result() for future in futures] == list(range(2 * limit))
    assert client.submit(count_functions).result() < 1.5 * limit

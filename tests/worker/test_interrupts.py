"""A cancelled or timed-out task cleans up before its process tree is killed, and leaks nothing."""

import asyncio
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from multiprocessing.shared_memory import SharedMemory
from pathlib import Path

import psutil
import pytest

from scaler import Client, ProcessorDiedError, SchedulerClusterCombo, TaskTimeoutError
from tests.support import run_scaler, wait_until

LONG_SECONDS = 600
# A subprocess that takes a moment to clean up after SIGTERM.
SLOW_SUBPROCESS = 'trap "sleep 0.2; touch cleaned; exit" TERM; touch started; while :; do sleep 0.01; done'


@contextmanager
def record_cleanup(directory):
    """Create the file `started` in `directory` on entry. On exit, sleep and then create `cleaned`."""
    try:
        (directory / "started").touch()
        yield
    finally:
        time.sleep(0.05)  # a second interrupt would abort this
        (directory / "cleaned").touch()


def sleep_in_main_thread(directory):
    with record_cleanup(directory):
        time.sleep(LONG_SECONDS)


def run_busy_loop(directory):
    with record_cleanup(directory):
        while True:
            with suppress(Exception):
                abs(0)


def wait_for_subprocess(directory):
    with record_cleanup(directory):
        subprocess.run(["sleep", str(LONG_SECONDS)])


def wait_for_event(directory):
    with record_cleanup(directory):
        threading.Event().wait()


def wait_for_nested_task(directory):
    with Client() as client:
        child = client.submit(time.sleep, LONG_SECONDS)
        with record_cleanup(directory):
            child.result()


def sleep_after_nested_task_is_cancelled(directory):
    with Client() as client:
        child = client.submit(time.sleep, LONG_SECONDS)
        with record_cleanup(directory):
            with suppress(Exception):
                child.result()
            time.sleep(LONG_SECONDS)


async def sleep_in_event_loop(directory):
    with record_cleanup(directory):
        try:
            await asyncio.sleep(LONG_SECONDS)
        finally:
            await asyncio.sleep(0.01)


async def await_nested_task(directory):
    with Client() as client:
        child = client.submit(time.sleep, LONG_SECONDS)
        try:
            (directory / "started").touch()
            await child
        finally:
            time.sleep(0.05)
            await asyncio.sleep(0.05)
            (directory / "cleaned").touch()


async def block_event_loop(directory):
    sleep_in_main_thread(directory)


def terminate_subprocess_without_waiting(directory):
    process = subprocess.Popen(["sh", "-c", SLOW_SUBPROCESS], cwd=directory)
    try:
        time.sleep(LONG_SECONDS)
    finally:
        process.terminate()


@pytest.mark.parametrize(
    "task",
    [
        sleep_in_main_thread,
        run_busy_loop,
        wait_for_subprocess,
        wait_for_event,
        wait_for_nested_task,
        sleep_after_nested_task_is_cancelled,
        sleep_in_event_loop,
        await_nested_task,
        block_event_loop,
        terminate_subprocess_without_waiting,
    ],
)
def test_cancelled_task_cleans_up(client, tmp_path, task):
    future = client.submit(task, tmp_path)
    wait_until((tmp_path / "started").exists)
    assert future.cancel()
    wait_until((tmp_path / "cleaned").exists)


def test_timed_out_task_has_cleaned_up_when_its_error_arrives(client, tmp_path):
    with pytest.raises(TaskTimeoutError):
        client.options(timeout=0.3).submit(sleep_in_main_thread, tmp_path).result()
    assert (tmp_path / "cleaned").exists()


def test_task_that_is_interrupted_while_printing_can_still_print(cluster, capsys):
    def print_until_interrupted():
        try:
            while True:
                print("x" * 300_000)
                time.sleep(0.001)
        finally:
            print("cleaned")

    with Client(cluster.get_address(), stream_output=True) as client, pytest.raises(TaskTimeoutError):
        client.options(timeout=0.05).submit(print_until_interrupted).result()
    assert capsys.readouterr().out.endswith("cleaned\n")


def test_task_that_catches_its_timeout_still_fails(client):
    def return_partial_result():
        with suppress(BaseException):
            time.sleep(LONG_SECONDS)
        return "partial"

    with pytest.raises(TaskTimeoutError):
        client.options(timeout=0.1).submit(return_partial_result).result()


def test_task_of_a_killed_client_cleans_up(cluster, tmp_path):
    script = "import scaler, sys; scaler.Client(sys.argv[1]).submit(exec, sys.argv[2], {}).result()"
    task = "import os, time\ntry:\n os.mkdir('{0}/started'); time.sleep(600)\nfinally:\n os.mkdir('{0}/cleaned')"
    with subprocess.Popen([sys.executable, "-c", script, cluster.get_address(), task.format(tmp_path)]) as process:
        try:
            wait_until((tmp_path / "started").exists)
        finally:
            process.kill()
    wait_until((tmp_path / "cleaned").exists)


def test_task_cleans_up_when_its_group_is_interrupted(client, tmp_path):
    with run_scaler("worker", client.address, "--workers=1", "--tags=interrupted"):
        future = client.options(tags="interrupted").submit(sleep_in_main_thread, tmp_path)
        wait_until((tmp_path / "started").exists)
    assert (tmp_path / "cleaned").exists()
    assert not future.done()


def test_task_cleans_up_when_its_local_cluster_is_closed(tmp_path):
    with SchedulerClusterCombo(1) as cluster, Client(cluster.get_address()) as client:
        client.submit(sleep_in_main_thread, tmp_path)
        wait_until((tmp_path / "started").exists)
    assert (tmp_path / "cleaned").exists()


def test_process_tree_is_killed_if_the_task_ignores_the_interrupt(client, tmp_path):
    def ignore_interrupt():
        process = subprocess.Popen(["sleep", str(LONG_SECONDS)], start_new_session=True)
        (tmp_path / "ids").symlink_to(f"{os.getpid()} {process.pid}")
        while True:
            with suppress(BaseException):
                time.sleep(LONG_SECONDS)

    future = client.submit(ignore_interrupt)
    wait_until((tmp_path / "ids").is_symlink)
    future.cancel()
    wait_until(lambda: not any(psutil.pid_exists(int(id)) for id in os.readlink(tmp_path / "ids").split()))


def test_interrupts_never_reach_other_tasks(client):
    """The timeouts expire at about the time at which their tasks end and the next ones start."""
    with_timeout, futures = client.options(timeout=0.004), []
    for index in range(60):
        futures.append((with_timeout.submit(time.sleep, 0.002 + index * 0.0002), client.submit(time.sleep, 0.002)))
    for timed_future, other_future in futures:
        assert timed_future.exception() is None or isinstance(timed_future.exception(), TaskTimeoutError)
        assert other_future.result() is None


def create_shared_resources(directory, crashes):
    memory, lock = SharedMemory(create=True, size=16), multiprocessing.get_context("spawn").Lock()
    with (directory / "paths").open("a") as file:
        print(f"/dev/shm/{memory.name}", f"/dev/shm/sem.{lock._semlock.name[1:]}", file=file)
    (directory / "started").touch()
    os.kill(os.getpid(), signal.SIGKILL) if crashes else time.sleep(LONG_SECONDS)


def wait_until_resources_are_removed(directory):
    paths = (directory / "paths").read_text().split()
    assert paths
    wait_until(lambda: not any(Path(path).exists() for path in paths))


def test_shared_memory_and_semaphores_are_removed_after_a_crash(client, tmp_path):
    with pytest.raises(ProcessorDiedError):
        client.submit(create_shared_resources, tmp_path, crashes=True).result()
    wait_until_resources_are_removed(tmp_path)


def test_shared_memory_and_semaphores_are_removed_when_the_agent_is_killed(client, tmp_path):
    with run_scaler("worker", client.address, "--workers=1", "--tags=killed") as agent:
        client.options(tags="killed").submit(create_shared_resources, tmp_path, crashes=False)
        wait_until((tmp_path / "started").exists)
        agent.kill()
    wait_until_resources_are_removed(tmp_path)


def test_cancel_removes_the_shared_memory_that_a_task_created_but_not_what_it_attached(client, tmp_path):
    def attach_and_create(name):
        with closing(SharedMemory(name)):
            create_shared_resources(tmp_path, crashes=False)

    with closing(SharedMemory(create=True, size=16)) as memory:
        future = client.submit(attach_and_create, memory.name)
        wait_until((tmp_path / "started").exists)
        future.cancel()
        wait_until_resources_are_removed(tmp_path)
        memory.unlink()  # raises if the worker has removed it

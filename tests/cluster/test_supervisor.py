"""Restarts and signal handling of the supervisor, which runs in a subprocess with `sleep` as its service."""

import signal
import subprocess
import sys
from contextlib import contextmanager, suppress

import psutil
import pytest

from tests.support import wait_until

PROGRAM = """
import os, signal, sys
from scaler.cluster.supervisor import Service, Supervisor

def run_service():
    if "crash" in sys.argv:
        os.write(1, b"crashed\\n")
        os._exit(3)
    if "ignore-sigterm" in sys.argv:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.write(1, b"started\\n")
    os.execlp("sleep", "sleep", "600")

signal.signal(signal.SIGHUP, signal.SIG_IGN if "nohup" in sys.argv else signal.SIG_DFL)
supervisor = Supervisor(max_restart_delay_seconds=60, max_restart_count=2)
child = supervisor.start(Service("sleeper", run_service, signal.SIGTERM))
supervisor.run()
print("stopping", flush=True)
supervisor.stop(child)
print(child.exit_code)
"""


@contextmanager
def run_supervisor(*arguments):
    with subprocess.Popen([sys.executable, "-c", PROGRAM, *arguments], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            with suppress(psutil.NoSuchProcess):
                for child in psutil.Process(process.pid).children():
                    child.kill()
            process.kill()


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_signal_stops_the_service_with_its_stop_signal(signal_number):
    with run_supervisor() as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(signal_number)
        assert process.stdout.read().split() == ["stopping", str(-signal.SIGTERM)]


def test_ignored_sighup_stays_ignored_and_a_killed_service_is_restarted():
    with run_supervisor("nohup") as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(signal.SIGHUP)
        psutil.Process(process.pid).children()[0].kill()
        assert process.stdout.readline() == "started\n"


def test_supervision_ends_after_the_maximum_number_of_restarts():
    with run_supervisor("crash") as process:
        assert process.stdout.read().split() == ["crashed", "crashed", "crashed", "stopping", "3"]


@pytest.mark.parametrize(
    ("second_signal", "fatal_signal"), [(signal.SIGINT, signal.SIGKILL), (signal.SIGHUP, signal.SIGUSR1)]
)
def test_second_signal_kills_the_service_unless_it_is_sighup(second_signal, fatal_signal):
    with run_supervisor("ignore-sigterm") as process:
        assert process.stdout.readline() == "started\n"
        supervisor = psutil.Process(process.pid)
        (service,) = supervisor.children()
        process.send_signal(signal.SIGHUP)
        assert process.stdout.readline() == "stopping\n"
        wait_until(lambda: supervisor.status() == psutil.STATUS_SLEEPING)
        switch_count = supervisor.num_ctx_switches().voluntary
        process.send_signal(second_signal)
        if fatal_signal == signal.SIGUSR1:
            wait_until(lambda: supervisor.num_ctx_switches().voluntary > switch_count)  # it has handled the signal
            service.send_signal(fatal_signal)
        assert int(process.stdout.read()) == -fatal_signal

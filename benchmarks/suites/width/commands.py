"""Startup latency of the command-line programs. Each function takes an adapter class and returns milliseconds."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from operator import neg
from pathlib import Path

from benchmarks.adapters import Adapter
from benchmarks.measurement import Stopwatch, check_equal
from benchmarks.suites.width.deployment import Deployment

CLUSTER_FILE_TEMPLATE = """
[scheduler]
address = "tcp://{host}:{scheduler}"

[[pool]]
name = "plain"
backend = "local"
workers = {workers}
max_groups = 1
"""


@contextmanager
def run_setup_commands(adapter_class: type[Adapter]) -> Iterator[type[Adapter]]:
    """Run the one-time setup commands of `adapter_class`, and yield the class."""
    with Deployment(adapter_class) as deployment:
        for command in adapter_class.commands.setup:
            deployment.run_command(command)
    yield adapter_class


def time_help(adapter_class: type[Adapter], _: int) -> float:
    """Time the `--help` command of `adapter_class` until it exits."""
    with Deployment(adapter_class) as deployment, Stopwatch() as elapsed:
        output = deployment.run_command(f"{adapter_class.commands.executable} --help")
    check_equal("usage" in output.lower(), True)
    return elapsed.milliseconds


def time_scheduler(adapter_class: type[Adapter], _: int) -> float:
    """Time the scheduler command of `adapter_class` until a client has connected."""
    with Deployment(adapter_class) as deployment, Stopwatch() as elapsed:
        deployment.start_scheduler()
    return elapsed.milliseconds


def time_worker(adapter_class: type[Adapter], number: int) -> float:
    """Time the worker command of `adapter_class` until the result of the first task, `neg(number)`."""
    with Deployment(adapter_class) as deployment:
        adapter = deployment.start_scheduler()
        with Stopwatch() as elapsed:
            deployment.start_command(adapter_class.commands.worker)
            check_equal(adapter.get_result(adapter.submit_single_use(neg, number)), -number)
    return elapsed.milliseconds


def time_store(adapter_class: type[Adapter], _: int) -> float:
    """Time the store command of `adapter_class` until its port accepts connections."""
    with Deployment(adapter_class) as deployment, Stopwatch() as elapsed:
        deployment.start_command(adapter_class.commands.store)
        deployment.wait_for_port("store")
    return elapsed.milliseconds


def time_status(adapter_class: type[Adapter], _: int) -> float:
    """Time the status command of `adapter_class` until it exits."""
    return _time_monitoring_command(adapter_class, adapter_class.commands.status)


def time_top(adapter_class: type[Adapter], _: int) -> float:
    """Time the `top` command of `adapter_class` until it has printed one screen and exited."""
    return _time_monitoring_command(adapter_class, "scaler top tcp://{host}:{scheduler}")


def time_butler(adapter_class: type[Adapter], _: int) -> float:
    """Time the `butler` command of `adapter_class` until its port accepts connections."""
    with Deployment(adapter_class) as deployment:
        path = _write_cluster_file(deployment)
        with Stopwatch() as elapsed:
            deployment.start_command(f"scaler butler {path} --address {{host}}:{{butler}}")
            deployment.wait_for_port("butler")
    return elapsed.milliseconds


def time_up(adapter_class: type[Adapter], number: int) -> float:
    """Time the `up` command of `adapter_class` until the result of the first task, `neg(number)`."""
    with Deployment(adapter_class) as deployment:
        path = _write_cluster_file(deployment)
        with Stopwatch() as elapsed:
            deployment.start_command(f"scaler up {path}")
            adapter = deployment.connect_client()
            check_equal(adapter.get_result(adapter.submit(neg, number)), -number)
    return elapsed.milliseconds


def time_demo(adapter_class: type[Adapter], _: int) -> float:
    """Time the `demo` command of `adapter_class` with one task until it exits. The demo verifies its own result."""
    with Deployment(adapter_class) as deployment, Stopwatch() as elapsed:
        deployment.run_command("scaler demo --options 1 --tasks-per-option 1 --workers {workers}")
    return elapsed.milliseconds


def _time_monitoring_command(adapter_class: type[Adapter], command: str) -> float:
    """Start the scheduler of `adapter_class`, then time `command` until it exits."""
    with Deployment(adapter_class) as deployment:
        deployment.start_scheduler()
        with Stopwatch() as elapsed:
            output = deployment.run_command(command)
    check_equal(bool(output.strip()), True)
    return elapsed.milliseconds


def _write_cluster_file(deployment: Deployment) -> Path:
    path = Path(deployment.enter_context(tempfile.TemporaryDirectory()), "cluster.toml")
    path.write_text(CLUSTER_FILE_TEMPLATE.format_map(deployment))
    return path

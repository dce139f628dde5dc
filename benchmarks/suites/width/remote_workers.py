"""Clusters whose workers connect through a proxy that adds latency. The client and the scheduler are colocated.

Scaler's workers run in separate namespaces, which requires root, so they use TLS and share no memory with the store.
The peers' workers stay on loopback. Ray is excluded, because its nodes connect to ports that cannot be proxied.
"""

import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager

from benchmarks.adapters import Adapter
from benchmarks.sampling import wait_for_workers
from benchmarks.suites.width.deployment import Deployment


@contextmanager
def start_cluster(delay_seconds: float, adapter_class: type[Adapter]) -> Iterator[Adapter]:
    """Yield an instance of `adapter_class` whose workers have a one-way latency of `delay_seconds`."""
    start = {"ScalerAdapter": _start_on_remote_machine, "ParslAdapter": _start_from_adapter}.get(
        adapter_class.__name__, _start_from_commands
    )
    with start(delay_seconds, adapter_class) as adapter:
        wait_for_workers(adapter)
        yield adapter


@contextmanager
def _start_from_commands(delay_seconds: float, adapter_class: type[Adapter]) -> Iterator[Adapter]:
    """Start the scheduler and the workers with the commands of `adapter_class`."""
    with Deployment(adapter_class, delay_seconds) as deployment:
        adapter = deployment.start_scheduler()
        for command in adapter_class.commands.remote_workers:
            deployment.start_command(command)
        yield adapter


@contextmanager
def _start_from_adapter(delay_seconds: float, adapter_class: type[Adapter]) -> Iterator[Adapter]:
    """Start the cluster with the constructor of `adapter_class`, for an engine that has no commands."""
    with Deployment(adapter_class, delay_seconds) as deployment:
        _, proxy_port = deployment["scheduler_proxy"].split(":")
        with closing(adapter_class(worker_port=deployment["scheduler"], proxy_port=proxy_port)) as adapter:
            yield adapter


@contextmanager
def _start_on_remote_machine(delay_seconds: float, adapter_class: type[Adapter]) -> Iterator[Adapter]:
    """Start the scheduler locally, and the workers of `adapter_class` in separate namespaces."""
    from tests.servers.machines import Network

    with (
        tempfile.TemporaryDirectory() as directory,
        Network(directory) as network,
        Deployment(adapter_class, delay_seconds, network.host) as deployment,
    ):
        adapter = deployment.start_scheduler()
        machine = network.add_machine("remote")
        for command in adapter_class.commands.remote_workers:
            machine.start(*deployment.format_command(command))
        yield adapter

"""Scaler only: the overhead of TLS on small tasks. The two clusters differ only in whether they listen on loopback."""

import functools
import socket
import subprocess

import psutil

from benchmarks import sampling
from benchmarks.adapters import LOOPBACK_HOST, Adapter
from benchmarks.adapters.scaler import ScalerAdapter
from benchmarks.measurement import measure_median_ratio
from benchmarks.suites import peers
from benchmarks.targets import UpperBound
from benchmarks.workload import Suite, Workload

SMALL_TASK_WORKLOADS = ("submit", "map", "round-trip", "tree", "chain")
TLS_HOST = "10.77.0.1"  # exists only in the benchmark's network namespace
PAIR_COUNT = 15


@functools.cache
def get_tls_cluster() -> Adapter:
    """Return a cluster whose client and group use TLS. It starts on the first call and runs until the process exits."""
    addresses = [address for interface in psutil.net_if_addrs().values() for address in interface]
    hosts = [address.address for address in addresses if address.family == socket.AF_INET]
    if hosts != [LOOPBACK_HOST]:
        raise RuntimeError(f"this suite adds the address {TLS_HOST}, so it requires a loopback-only network namespace")
    subprocess.run(["ip", "address", "add", f"{TLS_HOST}/32", "dev", "lo"], check=True)
    adapter = ScalerAdapter(f"tcp://{TLS_HOST}:0")
    sampling.wait_for_workers(adapter)
    return adapter


def measure_tls_overhead(workload: Workload, plaintext_adapter: Adapter, size: int) -> float:
    """Return the time of `workload` at `size` with TLS, divided by its time on `plaintext_adapter`."""
    tls_adapter = get_tls_cluster()
    return measure_median_ratio(
        lambda: workload.measure(tls_adapter, size), lambda: workload.measure(plaintext_adapter, size), PAIR_COUNT
    )


SUITE = Suite(
    name="tls",
    module=__name__,
    engines=("scaler",),
    workloads=tuple(
        Workload(
            f"tls-{workload.name}",
            workload.title,
            "time with TLS / without",
            functools.partial(measure_tls_overhead, workload),
            workload.size,
            UpperBound(1.15),
        )
        for workload in peers.SUITE.workloads
        if workload.name in SMALL_TASK_WORKLOADS
    ),
)

if __name__ == "__main__":
    sampling.run_on_new_cluster(SUITE)

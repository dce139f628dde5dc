"""Scaler only: the workloads of the `peers` suite on each of the five stores.

The client and the workers share this machine's node cache, so each object is encrypted and uploaded, and none is
downloaded.
"""

import dataclasses
import sys
import tempfile
from contextlib import ExitStack

import cloudpickle

from benchmarks import sampling
from benchmarks.engines import SCALER, SCALER_WITH_EXTERNAL_STORES
from benchmarks.suites import peers
from benchmarks.workload import Suite

SUITE = Suite(
    name="by-store",
    module=__name__,
    engines=tuple(engine.name for engine in (SCALER, *SCALER_WITH_EXTERNAL_STORES)),
    workloads=tuple(dataclasses.replace(workload, target=None) for workload in peers.SUITE.workloads),
)

if __name__ == "__main__":
    from tests.servers.stores import STORE_SERVERS

    cloudpickle.register_pickle_by_value(peers)
    with ExitStack() as stack:
        adapter_options = {}
        if sys.argv[-1] in STORE_SERVERS:
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            adapter_options["storage"] = stack.enter_context(STORE_SERVERS[sys.argv.pop()](directory)).url
        sampling.run_on_new_cluster(SUITE, **adapter_options)

"""A test suite. Each workload returns how many ran before it on its cluster, and the one of size 2 fails its check."""

from contextlib import nullcontext

from benchmarks import sampling
from benchmarks.measurement import check_equal
from benchmarks.workload import SharedCluster, Suite, Workload

CLUSTER = SharedCluster(lambda _: nullcontext([]))


def count_previous_workloads(previous_sizes, size):
    check_equal(size != 2, True)
    previous_sizes.append(size)
    return len(previous_sizes) - 1


SUITE = Suite(
    name="faulty",
    module=__name__,
    engines=("scaler",),
    workloads=tuple(
        Workload(f"workload-{size}", "", "", count_previous_workloads, size, warm_up_size=0, cluster=CLUSTER)
        for size in range(4)
    ),
)

if __name__ == "__main__":
    sampling.run_on_shared_cluster(SUITE)

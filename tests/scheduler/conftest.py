import pytest

from tests.scheduler.harness import Cluster


@pytest.fixture
def cluster():
    """The core with fake peers. It overrides the real cluster that other test directories use."""
    cluster = Cluster()
    yield cluster
    cluster.check_invariants()

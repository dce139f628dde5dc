import pytest

from tests.monitor.support import FakeCluster


@pytest.fixture
def fake_cluster():
    fake_cluster = FakeCluster()
    yield fake_cluster
    fake_cluster.check_invariants()

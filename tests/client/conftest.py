import pytest

from scaler import Client
from tests.client.helpers import Latch


@pytest.fixture
def latch(tmp_path):
    return Latch(tmp_path)


@pytest.fixture
def single_worker_client(single_worker_cluster):
    """A client of a one-worker cluster, where every task runs in the process of the earlier ones."""
    with Client(single_worker_cluster.get_address()) as client:
        yield client

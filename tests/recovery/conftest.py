import pytest

from tests.recovery.deployment import Deployment


@pytest.fixture
def deployment(tmp_path):
    with Deployment(tmp_path) as deployment:
        yield deployment

import os
import secrets

import cloudpickle
import pytest
from hypothesis import settings

import tests.support  # noqa: F401
from scaler import Client, SchedulerClusterCombo

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def _isolate_environment(tmp_path_factory):
    """Replace the user's token, configuration directory and SCALER_* variables for the test session."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith("SCALER_")]:
            patch.delenv(name)
        patch.setenv("XDG_CONFIG_HOME", str(tmp_path_factory.mktemp("configuration")))
        patch.setenv("SCALER_TOKEN", secrets.token_hex(32))
        yield


@pytest.fixture(scope="module", autouse=True)
def _pickle_module_by_value(request):
    """Pickle the test module's functions by value, like those of a user's script."""
    cloudpickle.register_pickle_by_value(request.module)
    yield
    cloudpickle.unregister_pickle_by_value(request.module)


@pytest.fixture(scope="module")
def cluster():
    with SchedulerClusterCombo(n_workers=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def single_worker_cluster():
    with SchedulerClusterCombo(n_workers=1) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster.get_address()) as client:
        yield client

"""The module paths, parameters and attributes that programs written for OpenGRIS Scaler use."""

import inspect
import pickle
import time

import pytest

from scaler import Client, TaskTimeoutError, TaskWaitingWarning
from scaler.client.future import ScalerFuture
from scaler.client.object_reference import ObjectReference
from scaler.cluster.combo import SchedulerClusterCombo
from scaler.utility import exceptions
from scaler.worker.agent.processor.processor import Processor
from tests.support import get_free_address, get_status, run_scaler, wait_until


@pytest.fixture(scope="module")
def cluster():
    with SchedulerClusterCombo(
        address=get_free_address(),
        n_workers=1,
        per_worker_capabilities={"licence": -1},
        client_timeout_seconds=60,
        worker_timeout_seconds=60,
        task_timeout_seconds=1,
        per_worker_task_queue_size=10,
        logging_paths=("/dev/stdout",),
        logging_level="ERROR",
        logging_config_file=None,
    ) as cluster:
        yield cluster


@pytest.mark.parametrize("name", exceptions.__all__)
def test_exceptions_are_exported_from_both_modules(name):
    assert getattr(exceptions, name) is getattr(__import__("scaler"), name)


def test_the_clients_parameters_have_the_opengris_order():
    expected = "address profiling timeout_seconds heartbeat_interval_seconds serializer stream_output"
    assert list(inspect.signature(Client).parameters)[:7] == [*expected.split(), "object_storage_address"]


def test_capabilities_are_read_as_tags(client):
    options = {"capabilities": {"licence": 1}, "reserialize": True}
    assert client.submit_verbose(round, args=(1.26,), kwargs={"ndigits": 1}, **options).result() == 1.3
    assert client.map(abs, [-1], **options) == client.starmap(abs, [[-1]], **options) == [1]
    assert client.get({"a": -1, "b": (abs, "a")}, keys=["b"], block=True, **options) == {"b": 1}
    with pytest.warns(TaskWaitingWarning, match="'license' .the nearest known is 'licence'") as warned:  # noqa: PT031
        unschedulable = client.submit_verbose(int, (), {}, capabilities={"license": 1})
        wait_until(lambda: warned.list)
    with pytest.raises(ValueError, match="not ended"):
        unschedulable.profiling_info()


def test_futures_references_and_clients_have_their_attributes(client):
    future = client.submit(lambda: Processor.get_current_processor() is not None)
    assert (future.result(), Processor.get_current_processor()) == (True, None)
    assert isinstance(future, ScalerFuture)
    assert isinstance(client.send_object(1, name="one"), ObjectReference)
    assert future.task_id != client.submit(int).task_id
    with pickle.loads(pickle.dumps(client)) as copy:
        assert len({client.identity, copy.identity}) == 2
        assert copy.submit(int).result() == 0


def test_the_clusters_task_timeout_applies_to_every_task(client):
    assert isinstance(client.submit(time.sleep, 100).exception(), TaskTimeoutError)


def test_a_protected_scheduler_refuses_to_shut_down(cluster, client):
    with pytest.raises(ValueError, match="protected"):
        client.shutdown()
    assert get_status(cluster.get_address()).workers == 1


def test_a_task_waits_for_a_worker_and_a_client_may_shut_down_an_unprotected_cluster():
    with SchedulerClusterCombo(n_workers=0, protected=False) as cluster, Client(cluster.get_address()) as client:
        future = client.submit(abs, -1)
        with run_scaler("worker", cluster.get_address(), "--workers", 1) as worker:
            assert future.result() == 1
            client.shutdown()
            assert worker.wait() == 0

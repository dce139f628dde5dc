import gc
import itertools
import operator
import os
import threading
import time

import numpy
import pandas
import pytest
from joblib import Parallel, delayed, effective_n_jobs, parallel_config

from scaler import Client, SerializationError
from scaler.integrations.joblib import dispatch_window
from tests.support import get_status, run_scaler, run_scheduler_command, wait_until


@pytest.fixture(autouse=True)
def _use_cluster(client):
    with parallel_config(backend=client.joblib_backend()):
        yield


def test_calls_run_on_the_workers_and_return_in_order():
    assert effective_n_jobs(-1) == 2
    assert os.getpid() not in Parallel()(delayed(os.getpid)() for _ in range(10))
    assert Parallel()(delayed(pow)(number, exp=2) for number in range(3000)) == [number**2 for number in range(3000)]
    assert Parallel(batch_size=2)([delayed(abs)(-1), delayed(str)(2), delayed(abs)(-3)]) == [1, "2", 3]
    assert sorted(Parallel(return_as="generator_unordered")(delayed(abs)(-n) for n in range(5))) == [0, 1, 2, 3, 4]


@pytest.mark.filterwarnings("ignore::scaler.errors.TaskWaitingWarning")
def test_an_empty_cluster_sees_all_demand_and_new_workers_receive_tasks(tmp_path):
    def wait_for_five_workers(number):
        """Return `number` once more workers run concurrently than joblib's default limit allows."""
        (tmp_path / str(os.getpid())).touch()
        while len(os.listdir(tmp_path)) < 5:
            time.sleep(0.01)
        return number

    with run_scheduler_command() as address, Client(address) as client, parallel_config(client.joblib_backend()):
        results = Parallel(n_jobs=-1, return_as="generator")(
            delayed(wait_for_five_workers)(number) for number in range(300)
        )
        wait_until(lambda: get_status(address).tasks.queued == 300)
        with run_scaler("worker", address, "--workers", 5):
            assert list(results) == list(range(300))


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::scaler.errors.TaskWaitingWarning")
@pytest.mark.parametrize(
    ("options", "argument_bytes", "expected_count"),
    [({}, 1, 50), ({}, 100_000, 4 + 10), ({"n_jobs": 3}, 1, 6), ({"pre_dispatch": 8}, 1, 8)],
    ids=["calls", "bytes", "n_jobs", "pre_dispatch"],
)
def test_read_ahead_of_an_infinite_input_is_bounded(client, monkeypatch, options, argument_bytes, expected_count):
    monkeypatch.setattr(dispatch_window, "MAX_READ_AHEAD_TASKS", 50)
    monkeypatch.setattr(dispatch_window, "MAX_READ_AHEAD_BYTES", 1_000_000)
    with parallel_config(client.options(tags=["absent"]).joblib_backend()):
        parallel = Parallel(return_as="generator", **options)
        results = parallel(delayed(len)(os.urandom(argument_bytes)) for _ in itertools.count())
    wait_until(lambda: parallel.n_dispatched_tasks >= expected_count)
    if options:
        assert "dispatch_next" not in vars(parallel)
    else:
        assert not parallel.dispatch_next()
    assert parallel.n_dispatched_tasks == expected_count
    results.close()
    wait_until(lambda: "0 unfinished" in repr(client))
    wait_until(lambda: "scaler-joblib" not in [thread.name for thread in threading.enumerate()])


def test_a_parallel_object_is_reusable_with_another_n_jobs():
    parallel = Parallel()
    for parallel.n_jobs in (-1, -1, 2):
        assert parallel(delayed(abs)(-number) for number in range(50)) == list(range(50))


def test_a_failure_is_raised_and_cancels_the_rest(client):
    with pytest.raises(TypeError):
        Parallel()(delayed(time.sleep)(seconds) for seconds in [100, "bad", 100])
    wait_until(lambda: "0 unfinished" in repr(client))


def test_a_late_unpicklable_argument_raises():
    with pytest.raises(SerializationError):
        Parallel()(delayed(id)(value) for value in [*range(50), threading.Lock()])


def test_a_large_array_is_sent_once_for_each_call(client, monkeypatch):
    written_sizes = []
    session = client.session
    write = session.write_object
    monkeypatch.setattr(
        session, "write_object", lambda chunks: written_sizes.append(sum(map(len, chunks))) or write(chunks)
    )
    array = numpy.ones(500_000)

    def compute_total(number, data):
        assert not data["array"].flags.writeable
        return (data["array"] + number).sum()

    with Parallel() as parallel:
        for value in (1, 2):
            array[:] = value
            results = parallel(delayed(compute_total)(number, data={"array": array}) for number in range(20))
            assert results == [(value + number) * len(array) for number in range(20)]
    assert sum(written_sizes) < 2.1 * array.nbytes


@pytest.mark.parametrize("batch_size", ["auto", 5])
def test_each_call_gets_its_own_copy_of_a_large_frame(batch_size):
    def increment_cell(frame):
        frame.iloc[0, 0] += 1
        return frame.iloc[0, 0]

    frame = pandas.DataFrame(numpy.zeros((200_000, 1)))
    assert Parallel(batch_size=batch_size)(delayed(increment_cell)(frame) for _ in range(10)) == [1] * 10


def test_scikit_learn_results_equal_local_results(client, monkeypatch):
    from sklearn.datasets import make_classification
    from sklearn.model_selection import GridSearchCV
    from sklearn.tree import DecisionTreeClassifier

    def run_search(n_jobs):
        def compute_scores(model, *data):
            return {"accuracy": model.score(*data), "process": os.getpid()}

        model = DecisionTreeClassifier(random_state=0)
        grid = GridSearchCV(model, {"max_depth": [1, 3]}, scoring=compute_scores, refit=False, cv=2, n_jobs=n_jobs)
        return grid.fit(*make_classification(random_state=0)).cv_results_

    cluster_results, local_results = run_search(-1), run_search(1)
    assert list(cluster_results["mean_test_accuracy"]) == list(local_results["mean_test_accuracy"])
    assert os.getpid() not in cluster_results["split0_test_process"]


def test_the_back_end_is_registered_and_opens_a_default_client(cluster, client, monkeypatch):
    from scaler.integrations.joblib import ScalerBackend

    with parallel_config(backend="scaler", client=client):
        assert Parallel()(delayed(abs)(-n) for n in range(3)) == [0, 1, 2]
    monkeypatch.setenv("SCALER_ADDRESS", cluster.get_address())
    with parallel_config(backend="scaler"):
        assert Parallel()([delayed(lambda: Client().address)()]) == [cluster.get_address()]
    ScalerBackend.default_client.client_state.close_session()


@pytest.mark.parametrize("n_jobs", [-1, 2])
def test_the_input_iterator_may_block_on_another_parallel_call(n_jobs):
    def run_inner_call(number):
        return Parallel(n_jobs)([delayed(abs)(-number)])[0]

    assert Parallel(n_jobs)(delayed(abs)(run_inner_call(number)) for number in range(12)) == list(range(12))
    first = Parallel(n_jobs, return_as="generator", batch_size=1)(delayed(abs)(-number) for number in range(50))
    assert Parallel(n_jobs)(delayed(str)(number) for number in first) == list(map(str, range(50)))
    wait_until(lambda: "scaler-joblib-callbacks" not in [thread.name for thread in threading.enumerate()])


def test_a_write_to_a_memmap_raises(tmp_path):
    memmap = numpy.memmap(tmp_path / "out", float, "w+", shape=4)
    assert Parallel()([delayed(len)(memmap)]) == [4]
    with pytest.raises(ValueError, match="read-only"):
        Parallel()([delayed(operator.setitem)(memmap, 0, 1)])
    with pytest.raises(ValueError, match="read-only"):
        Parallel()([delayed(operator.setitem)(numpy.asarray(memmap)[1:], 0, 1)])


def test_equal_objects_stay_distinct():
    class Counter:
        count = 0

        def add(self):
            self.count += 1
            return self.count

    assert Parallel(batch_size=1)(delayed(Counter().add)() for _ in range(5)) == [1] * 5


def test_a_failed_call_does_not_cancel_another_on_the_same_back_end(tmp_path):
    def wait_for_file(number):
        while not (tmp_path / "go").exists():
            time.sleep(0.01)
        return number

    results = Parallel(return_as="generator")([delayed(wait_for_file)(1)])
    with pytest.raises(ZeroDivisionError):
        Parallel()([delayed(divmod)(1, 0)])
    (tmp_path / "go").touch()
    assert list(results) == [1]


def test_interleaved_calls_run_their_own_functions():
    class InterleavingFunction:
        """Starts another call between the serialization of a batch's function and its submission, as a thread may."""

        def __getattr__(self, name):
            if name == "function":
                Parallel()([delayed(abs)(-1)])
            raise AttributeError(name)

        def __call__(self, number):
            return "own"

    assert Parallel()([delayed(InterleavingFunction())(-1)]) == ["own"]


@pytest.mark.parametrize("container", [numpy.asarray, pandas.Series])
def test_each_call_sees_a_large_argument_that_the_input_modifies(container):
    def generate_calls():
        for number in range(10):
            values[0] = number
            yield delayed(operator.getitem)(values, 0)
            values[0] = 0

    values = container(numpy.zeros(200_000))
    assert Parallel()(generate_calls()) == list(range(10))


@pytest.mark.parametrize("options", [{}, {"n_jobs": 2}, {"pre_dispatch": "all"}, {"pre_dispatch": 50}])
def test_a_late_modification_of_a_large_argument_raises(options):
    def generate_calls():
        for number in range(10):
            values[0] = number // 5
            yield delayed(operator.getitem)(values, 0)

    values = numpy.zeros(200_000)
    with pytest.raises(RuntimeError, match="was modified"):
        Parallel(**options)(generate_calls())


def test_an_unmodified_large_frame_is_accepted_and_released(client):
    def generate_calls():
        for _ in range(5):
            yield delayed(len)(frame)
            assert frame.loc["row-1", "number"] == 1  # this fills caches in the index

    row_names = [f"row-{number}" for number in range(100_000)]
    frame = pandas.DataFrame({"number": range(100_000), "name": row_names}, index=row_names)
    assert Parallel()(generate_calls()) == [100_000] * 5
    gc.collect()  # a reference cycle can keep one of joblib's frames, and with it the last batch
    wait_until(lambda: not client.session.read_state(lambda state: state.pins.stored_keys))

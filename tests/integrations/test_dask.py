import os
import time

import dask
import dask.array
import dask.bag
import dask.dataframe
import numpy
import pandas
import pytest
from dask.graph_manipulation import clone

from scaler import ConfigurationError


def test_delayed_runs_on_the_workers(client):
    process_id_tasks = [dask.delayed(os.getpid)() for _ in range(4)]
    process_ids, nested_result = dask.compute(
        process_id_tasks, dask.delayed(dict)(a=[process_id_tasks[0], 1], b=dask.delayed(5)), scheduler=client
    )
    assert os.getpid() not in process_ids
    assert nested_result == {"a": [process_ids[0], 1], "b": 5}


def test_a_long_chain_and_a_future_as_input(client):
    node = dask.delayed(abs)(client.submit(int, "-7"))
    for _ in range(1200):
        node = node + 1
    assert node.compute(scheduler=client.options(priority=1).get) == 1207


def test_dask_arrays_match_local_results(client):
    values = numpy.random.default_rng(0).random((200, 200))
    array = dask.array.from_array(values, chunks=64)
    with dask.config.set(scheduler=client):
        numpy.testing.assert_allclose((array @ array.T).mean(axis=0).compute(), (values @ values.T).mean(axis=0))
        numpy.testing.assert_array_equal((array + 1).rechunk(50).persist().compute(), values + 1)
        assert dask.array.ones(3).sum().persist().compute() == 3


@pytest.fixture
def _remove_temporary_directory(tmp_path):
    """Make Dask's disk shuffle fail, by configuring a directory that does not exist."""
    with dask.config.set(temporary_directory=str(tmp_path / "missing")):
        yield


@pytest.mark.usefixtures("_remove_temporary_directory")
@pytest.mark.parametrize("partition_count", [1, 4])
def test_data_frames_with_shuffles(client, partition_count):
    frame = pandas.DataFrame({"key": numpy.arange(4000) * 7 % 101, "value": numpy.arange(4000), "word": "text"})
    dask_frame = dask.dataframe.from_pandas(frame, npartitions=partition_count)

    def sort_rows(table):
        return sorted(table.itertuples(index=False))

    with dask.config.set(scheduler=client):
        assert dask_frame.groupby("key").value.sum().compute().to_dict() == frame.groupby("key").value.sum().to_dict()
        assert sort_rows(dask_frame.shuffle("key").compute()) == sort_rows(frame)
        assert list(dask_frame.set_index("key").persist().compute().index) == sorted(frame.key)
        assert len(dask_frame.merge(dask_frame[dask_frame.value < 50], on="key")) == len(
            frame.merge(frame[:50], on="key")
        )


@pytest.mark.usefixtures("_remove_temporary_directory")
@pytest.mark.parametrize("partition_count", [1, 4])
def test_bags_with_shuffles(client, partition_count):
    bag = dask.bag.from_sequence(range(3000), npartitions=partition_count).map(lambda number: number + 1)
    assert bag.filter(lambda number: number % 2).sum().compute(scheduler=client) == 1500**2
    sizes = bag.groupby(lambda number: number % 3).starmap(lambda key, group: (key, len(group)))
    assert sorted(sizes.compute(scheduler=client)) == [(0, 1000), (1, 1000), (2, 1000)]
    regrouped = sizes.groupby(lambda pair: pair[1]).map(lambda pair: len(pair[1]))
    assert regrouped.compute(scheduler=client) == [3]
    assert clone(regrouped).compute(scheduler=client) == [3]


def test_a_failure_is_raised_and_cancels_the_rest(client):
    failing_task = dask.delayed(divmod)(1, 0)
    with pytest.raises(ZeroDivisionError):
        dask.compute(dask.delayed(time.sleep)(100), failing_task, scheduler=client)
    assert "0 unfinished" in repr(client)


def test_a_dictionary_graph_returns_a_dictionary(client):
    assert client.get({"a": -1, "b": (abs, "a")}, ["b"]) == {"b": 1}


def test_the_keywords_of_local_schedulers_are_accepted(client):
    total = dask.array.arange(10, chunks=3).sum()
    assert total.compute(scheduler=client, num_workers=2, chunksize=1, pool=None, rerun_exceptions_locally=False) == 45
    with pytest.raises(TypeError, match="num_workers"):
        client.get({"a": 1}, ["a"], num_workers=2)


def test_the_initializer_runs_once_in_each_process(client, tmp_path):
    def initialize():
        (tmp_path / str(os.getpid())).touch(exist_ok=False)

    tasks = [dask.delayed(lambda: (tmp_path / str(os.getpid())).exists())() for _ in range(10)]
    assert all(dask.compute(*tasks, scheduler=client, initializer=initialize))


@pytest.mark.filterwarnings("ignore:Dask annotations")
@pytest.mark.parametrize("collection_type", ["delayed", "array", "bag", "data frame"])
def test_the_retries_annotation_retries_a_task(client, tmp_path, collection_type):
    def fail_once(value):
        if not (tmp_path / "failed").exists():
            (tmp_path / "failed").touch()
            raise OSError("the first attempt fails")
        return value

    frame = pandas.DataFrame({"value": [1]})
    with dask.annotate(retries=1):
        if collection_type == "data frame":  # Dask records no annotations in a data frame
            total = dask.dataframe.from_pandas(frame).map_partitions(fail_once, meta=frame).value.sum()
            assert total.compute(scheduler=client) == 1
            return
        collection = {
            "delayed": lambda: dask.delayed(fail_once)(numpy.ones(1)),
            "array": lambda: dask.array.ones(1).map_blocks(fail_once, meta=numpy.ones(0)),
            "bag": lambda: dask.bag.from_sequence([1]).map(fail_once),
        }[collection_type]()
    assert collection.sum().compute(scheduler=client) == 1


@pytest.mark.filterwarnings("ignore::scaler.errors.TaskWaitingWarning")
def test_the_priority_and_resources_annotations_become_options(client):
    with dask.annotate(priority=lambda key: 7, resources={"GPU": 1}):
        task = dask.delayed(abs)(-1)
    [future] = client.options(tags=["large"]).get(task.dask, [task.key], block=False)
    task_options = client.session.read_state(lambda state: state.pending[future.id].template.task_options)
    assert (task_options.priority, task_options.tags) == (7, ("gpu", "large"))


def test_the_workers_annotation_is_refused_unless_it_is_optional(client):
    with dask.annotate(workers=["alice"]):
        task = dask.delayed(abs)(-1)
    with pytest.raises(ConfigurationError, match="resources"):
        task.compute(scheduler=client)
    with dask.annotate(workers=["alice"], allow_other_workers=True):
        assert dask.delayed(abs)(-1).compute(scheduler=client) == 1

import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import dask
import pargraph
import pytest

from tests.support import wait_until

VALUE_BYTES = 200_000


def copy_first(first, second=None):
    return bytes(first)


def wait_for_release(value, directory):
    (directory / "started").touch()
    while not (directory / "released").exists():
        time.sleep(0.01)
    return len(value)


def create_chain(directory):
    graph = {"step-0": bytes(VALUE_BYTES)} | {f"step-{i}": (copy_first, f"step-{i - 1}") for i in range(1, 20)}
    return graph | {"directory": directory, "output": (wait_for_release, "step-19", "directory")}


def create_tree(directory):
    graph = {f"node-{i}": bytes(VALUE_BYTES) for i in range(16, 32)}
    graph |= {f"node-{i}": (copy_first, f"node-{2 * i}", f"node-{2 * i + 1}") for i in range(1, 16)}
    return graph | {"directory": directory, "output": (wait_for_release, "node-1", "directory")}


def create_wide_graph(directory):
    graph = {"data": bytes(VALUE_BYTES)} | {f"copy-{i}": (copy_first, "data") for i in range(20)}
    graph["joined"] = (lambda *values: values[0], *[f"copy-{i}" for i in range(20)])
    return graph | {"directory": directory, "output": (wait_for_release, "joined", "directory")}


def assert_only_last_input_is_stored(client, directory, compute):
    def count_stored_values():
        return client.session.read_state(lambda state: len(state.pins.stored_keys))

    with ThreadPoolExecutor() as executor:
        result = executor.submit(compute)
        try:
            wait_until((directory / "started").exists)
            wait_until(lambda: count_stored_values() == 1)
        finally:
            (directory / "released").touch()
    assert result.result() == VALUE_BYTES


@pytest.mark.parametrize("create_graph", [create_chain, create_tree, create_wide_graph])
@pytest.mark.parametrize("is_dask", [False, True], ids=["dictionary", "dask"])
def test_a_blocking_get_frees_intermediate_results(client, tmp_path, create_graph, is_dask):
    def compute():
        graph = create_graph(tmp_path)
        return client.get(graph, [["output"]])[0][0] if is_dask else client.get(graph, ["output"])["output"]

    assert_only_last_input_is_stored(client, tmp_path, compute)


def test_dask_compute_frees_intermediate_results(client, tmp_path):
    node = dask.delayed(bytes)(VALUE_BYTES)
    for _ in range(20):
        node = dask.delayed(copy_first)(node)
    output = dask.delayed(wait_for_release)(node, tmp_path)
    assert_only_last_input_is_stored(client, tmp_path, lambda: output.compute(scheduler=client))


def test_a_pargraph_graph_frees_intermediate_results(client, tmp_path):
    @pargraph.delayed
    def copy_value(value):
        return bytes(value)

    @pargraph.graph
    def run_chain(value, directory):
        for _ in range(20):
            value = copy_value(value)
        return pargraph.delayed(wait_for_release)(value, directory)

    graph, keys = run_chain.to_graph().to_dict(value=bytes(VALUE_BYTES), directory=tmp_path)
    assert_only_last_input_is_stored(client, tmp_path, lambda: client.get(graph, keys)[keys[0]])


def test_an_output_that_is_also_an_input_is_kept(client):
    graph = {"a": bytes(VALUE_BYTES), "b": (copy_first, "a", "a"), "c": (len, "b")}
    assert client.get(graph, ["c", "b", "a"]) == {"c": VALUE_BYTES, "b": graph["a"], "a": graph["a"]}


def test_a_lazy_mapping_runs_the_function_of_each_key(client):
    class LazyGraph(Mapping):
        def __getitem__(self, key):
            return (lambda: key**2,)

        def __iter__(self):
            raise AssertionError("only the requested keys are read")

        def __len__(self):
            return 10**12

    assert client.get(LazyGraph(), range(20)) == {key: key**2 for key in range(20)}

"""Submitting single calls, maps, graphs and objects."""

import gc
import operator
import os
import threading
import tracemalloc
from dataclasses import dataclass
from functools import partial
from graphlib import CycleError
from itertools import count, islice

import numpy
import pytest

from scaler import Client, ConfigurationError, MissingObjects, SerializationError
from scaler.client.map import MAX_READ_AHEAD_TASKS
from tests.client.helpers import LARGE_BYTES, wait_until_empty
from tests.support import get_status, wait_until


def return_argument(value):
    return value


def add_one(number):
    return number + 1


@dataclass
class CallableWrapper:
    content: object

    def __call__(self, extra):
        return self.content + extra


def test_positional_and_keyword_arguments_are_passed(client):
    def echo_arguments(first, /, *rest, fn, self=None, **others):
        return first, rest, fn, self, others

    assert client.submit(echo_arguments, 1, 2, fn=3, self=4, timeout=5).result() == (1, (2,), 3, 4, {"timeout": 5})


@pytest.mark.parametrize(
    "function",
    [lambda n: n + 1, partial(operator.add, 1), CallableWrapper(1), CallableWrapper(1).__call__, (1).__add__, add_one],
)
def test_each_type_of_callable_can_be_submitted(client, function):
    assert [client.submit(function, 2).result() for _ in range(3)] == [3, 3, 3]


def test_wrong_arguments_fail_the_future(client):
    assert isinstance(client.submit(add_one, 1, 2).exception(), TypeError)


@pytest.mark.parametrize("size", [10, LARGE_BYTES])
def test_futures_and_references_resolve_at_any_depth(client, size):
    future, reference = client.submit(bytes, size), client.send_object(b"x" * size)
    result = client.submit(return_argument, value={"deep": [(future, CallableWrapper(reference))], future: 1}).result()
    assert result == {"deep": [(bytes(size), CallableWrapper(b"x" * size))], bytes(size): 1}
    assert client.submit(len, client.send_object([future, reference])).result() == 2
    assert client.submit(lambda: len(future) + len(reference)).result() == 2 * size


def test_a_finished_or_dropped_future_can_be_an_argument(client, latch):
    finished = client.submit(add_one, 1)
    finished.result()
    total = client.submit(operator.add, finished, client.submit(latch.wait, 5))
    del finished
    gc.collect()
    latch.open()
    assert total.result() == 7


def test_map_and_starmap_keep_order(client):
    assert client.map(operator.sub, range(5000), count(0, 2)) == [-n for n in range(5000)]
    assert client.starmap(pow, ([n, 2] for n in range(100))) == [n * n for n in range(100)]
    assert client.map(len, [(1, 2), (3,)]) == [2, 1]
    assert client.map(len, []) == client.starmap(len, []) == list(client.imap(len, [])) == []


def test_map_takes_futures_and_values_of_any_size(client):
    items = [client.submit(bytes, 3), client.send_object(bytes(LARGE_BYTES)), b"", bytes(LARGE_BYTES), bytes(5000)]
    assert list(map(len, client.map(return_argument, items))) == [3, LARGE_BYTES, 0, LARGE_BYTES, 5000]


def test_map_serializes_each_item_before_the_generator_modifies_it(client):
    def generate_states():
        array = numpy.zeros(10_000)
        for number in range(20):
            array[:] = number
            yield array

    assert client.map(numpy.mean, generate_states()) == list(range(20))


def test_a_failed_map_raises_its_first_failure_and_cancels_the_rest(cluster, client, latch):
    with pytest.raises(ZeroDivisionError):
        client.map(lambda n: latch.wait() if n else 1 / n, range(100))
    wait_until_empty(cluster)
    assert client.map(add_one, [1]) == [2]


def test_an_exception_in_the_input_of_map_propagates(cluster, client):
    with pytest.raises(ZeroDivisionError):
        client.map(add_one, (1 // n for n in range(500, -1, -1)))
    wait_until_empty(cluster)


def test_imap_has_a_bounded_read_ahead_on_an_infinite_input(cluster, client):
    source = count()
    results = client.imap(add_one, source)
    assert next(results) == 1
    assert next(source) < 100
    results.close()
    source = count()
    assert list(islice(client.imap(add_one, source), 30_000)) == list(range(1, 30_001))
    assert next(source) <= 30_000 + 2 * MAX_READ_AHEAD_TASKS
    wait_until_empty(cluster)


def test_imap_frees_the_results_that_it_has_yielded(client):
    results = client.imap(add_one, count())
    tracemalloc.start()
    try:
        for _ in islice(results, 50_000):
            pass
        held_bytes = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert held_bytes < 700 * MAX_READ_AHEAD_TASKS


def test_imap_of_large_results_does_not_fill_the_store(cluster, client, monkeypatch):
    monkeypatch.setattr("scaler.client.map.MAX_READ_AHEAD_BYTES", 8 * LARGE_BYTES)
    results = client.imap(lambda _: bytes(LARGE_BYTES), count())
    assert sum(map(len, islice(results, 150))) == 150 * LARGE_BYTES
    wait_until(lambda: get_status(cluster.get_address()).stored_bytes < 40 * LARGE_BYTES)


def test_imap_yields_the_results_before_a_failure(client):
    results = client.imap(lambda n: 6 // n, [3, 2, 1, 0, 1])
    assert list(islice(results, 3)) == [2, 3, 6]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_a_graph_runs_each_needed_call_once(client, latch):
    graph = {
        "data": (1, 2),
        ("root", 0): (lambda _: latch.record_start(), "data"),
        "left": (add_one, ("root", 0)),
        "right": (operator.neg, ("root", 0)),
        "outside": client.submit(add_one, 9),
        "total": (lambda *parts: sum(parts), "left", "right", "outside", "left"),
        "unneeded": (latch.record_start,),
    }
    assert client.get(graph, ["total", "data", "outside"]) == {"total": 13, "data": (1, 2), "outside": 10}
    assert len(latch.read_starts()) == 1


def test_a_failure_in_a_graph_fails_only_its_dependents(client):
    graph = {"zero": 0, "bad": (lambda n: 1 / n, "zero"), "after": (add_one, "bad"), "good": (add_one, "zero")}
    futures = client.get(graph, ["after", "good", "zero"], block=False)
    assert isinstance(futures["after"].exception(), ZeroDivisionError)
    assert (futures["good"].result(), futures["zero"].result()) == (1, 0)
    with pytest.raises(ZeroDivisionError):
        client.get(graph, ["good", "after"])


def test_a_graph_may_be_deeper_than_the_recursion_limit(client):
    graph = {0: 0} | {index + 1: (add_one, index) for index in range(1500)}
    assert client.get(graph, [1500]) == {1500: 1500}


def test_a_shared_object_is_loaded_once_in_each_process(single_worker_client):
    def append_process_id(items):
        items.append(os.getpid())
        return len(items)

    assert single_worker_client.map(append_process_id, [single_worker_client.send_object([], shared=True)] * 3) == [
        1,
        2,
        3,
    ]
    assert single_worker_client.map(append_process_id, [single_worker_client.send_object([])] * 3) == [1, 1, 1]


@pytest.mark.parametrize("size", [10, LARGE_BYTES])
def test_clear_cancels_tasks_and_drops_objects(cluster, client, latch, size):
    reference, unfinished = client.send_object(bytes(size), name="table"), client.submit(latch.wait)
    client.clear()
    assert unfinished.cancelled()
    with pytest.raises(MissingObjects, match="table"):
        client.submit(len, reference)
    wait_until_empty(cluster)
    assert client.submit(len, client.send_object(bytes(size))).result() == size


def test_options_accumulate_and_do_not_modify_the_client(client):
    unschedulable = client.options(tags=["nobody-has-this"]).options(priority=1).submit(int)
    assert client.options(tags="os:linux, python", prefer="gpu").submit(int).result() == 0
    assert client.submit(int).result() == 0
    assert not unschedulable.done()


def test_a_higher_priority_runs_first(single_worker_client, latch):
    client = single_worker_client
    client.submit(latch.wait)
    latch.wait_for_starts()
    futures = [client.options(priority=priority).submit(latch.record_start) for priority in (0, -1, 5)]
    wait_until(lambda: get_status(client.address).tasks.queued == 3)
    latch.open()
    assert [future.result() for future in futures] == [3, 4, 2]


BAD_INPUTS = [
    (lambda client: client.submit(len, [threading.Lock()]), SerializationError, "an argument .*lock"),
    (lambda client: client.map(len, [[]] * 50 + [threading.Lock()]), SerializationError, "an argument .*lock"),
    (lambda client: client.submit(threading.Lock().acquire), SerializationError, "the function .*lock"),
    (lambda client: client.send_object(n for n in ()), SerializationError, "the object .*generator"),
    (lambda client: client.submit("len"), TypeError, "'str' is not callable"),
    (lambda client: client.map(len), TypeError, "at least one iterable"),
    (lambda client: client.map(len, 5), TypeError, "not iterable"),
    (lambda client: client.get({"a": (len, "b"), "b": (len, "a")}, ["a"]), CycleError, "'a' -> 'b' -> 'a'"),
    (lambda client: client.get({"a": (len, "a")}, ["a"]), CycleError, "'a' -> 'a'"),
    (lambda client: client.get({"a": (len, "b")}, ["a"]), KeyError, "'a' needs 'b'"),
    (lambda client: client.get({"a": (len, [1])}, ["a"]), KeyError, r"'a' needs \[1\]"),
    (lambda client: client.get({"a": 1}, ["b"]), KeyError, "asks for 'b'"),
    (lambda client: client.get({"a": 1}, ["a", "a"]), KeyError, "twice"),
    (lambda client: client.get({"ab": 1}, "ab"), TypeError, "keys must be a list"),
    (lambda client: client.options(retries=-1), ConfigurationError, "retries"),
    (lambda client: client.options(priority=1.5), ConfigurationError, "priority"),
    (lambda client: client.options(priority=10**30), ConfigurationError, "priority"),
    (lambda client: client.options(timeout=0), ConfigurationError, "timeout"),
    (lambda client: client.options(timeout=float("nan")), ConfigurationError, "timeout"),
    (lambda client: client.options(timeout="1"), ConfigurationError, "timeout"),
    (lambda client: client.options(tags=[1]), ConfigurationError, "a tag must be a string"),
    (lambda client: client.options(tags=5), ConfigurationError, "tags must be a list"),
    (lambda client: client.options(tags=[" "]), ConfigurationError, "empty"),
    (lambda client: client.options(tags=["a\udcff"]), ConfigurationError, "not valid Unicode"),
    (lambda client: Client(client.address, timeout_seconds="60"), ConfigurationError, "timeout_seconds"),
    (lambda client: Client(client.address, serializer=object()), ConfigurationError, "serialize and deserialize"),
]


@pytest.mark.parametrize(("invalid_call", "error", "message"), BAD_INPUTS, ids=[message for *_, message in BAD_INPUTS])
def test_invalid_input_raises_a_specific_error_and_leaves_the_client_usable(client, invalid_call, error, message):
    with pytest.raises(error, match=message):
        invalid_call(client)
    assert client.submit(add_one, 1).result() == 2

"""A function that many tasks use arrives each time as it is on the client."""

import colorsys
import copyreg
import os
from fractions import Fraction

import cloudpickle
import pytest

from scaler import Client, SchedulerClusterCombo, SerializationError
from scaler.serialization.payloads import load
from scaler.serialization.self_contained import dump_self_contained
from scaler.serialization.snapshot import Snapshot


@pytest.fixture(scope="module")
def cluster():
    with SchedulerClusterCombo(n_workers=1) as cluster:
        yield cluster


def execute_script(source):
    namespace = {"__name__": "__main__"}
    exec(source, namespace)
    return namespace


def call(function):
    return function()


def test_closure_modifications_are_isolated_between_tasks(client):
    namespace = execute_script(
        "def create(count, items):\n"
        "    def increment(*, step: int = 1, seen=[]):\n"
        "        nonlocal count\n"
        "        count += step\n"
        "        items.append(1), seen.append(1)\n"
        "        increment.mark = getattr(increment, 'mark', 0) + 1\n"
        "        return count, len(items), len(seen), increment.mark\n"
        "    return increment\n"
    )
    increment = namespace["create"](0, [])
    assert [client.submit(increment).result() for _ in range(3)] == [(1, 1, 1, 1)] * 3
    assert client.map(call, [increment] * 3) == client.starmap(increment, [()] * 3) == [(1, 1, 1, 1)] * 3


@pytest.mark.parametrize(
    "change",
    [
        "number = 1",
        "number = Fraction(1)",
        "items.append(1)",
        "items = [1]",
        "helper = lambda: 1",
        "helper.__defaults__ = (1,)",
        "helper.__code__ = (lambda given: 1).__code__",
        "function.__defaults__ = (1,)",
        "function.__kwdefaults__['named'] = 1",
        "function.__closure__[0].cell_contents = 1",
        "abs = lambda _: 1",
    ],
)
def test_a_change_between_submits_is_seen(client, change):
    namespace = execute_script(
        "from fractions import Fraction\n"
        "number, items, helper = 0, [], lambda given=0: given\n"
        "def create(cell):\n"
        "    return lambda given=0, *, named=0: number + sum(items) + helper() + given + named + cell + abs(0)\n"
        "function = create(0)\n"
    )
    function = namespace["function"]
    for expected in (0, 1):
        futures = [future for _ in range(3) for future in (client.submit(function), client.submit(call, function))]
        assert [future.result() for future in futures] == [expected] * 6
        exec(change, namespace)


def test_a_global_keeps_task_modifications_until_the_client_changes_it(client):
    namespace = execute_script("items, rate = [], 1\ndef append(): items.append(rate); return items")
    results = []
    for change in ("", "", "rate = 2", "items = []", "items.append(0)"):
        exec(change, namespace)
        results.append(client.submit(namespace["append"]).result())
    assert results == [[1], [1, 1], [1, 1, 2], [2], [0, 2]]


def test_an_argument_that_is_part_of_a_global_is_the_clients_value(client):
    namespace = execute_script(
        "rows = [[0], [1]]\n"
        "def modify_global(): rows[0].append('global'); return rows[0]\n"
        "def modify_argument(row): row.append('argument'); return row is rows[0], row\n"
    )
    assert client.submit(namespace["modify_global"]).result() == [0, "global"]
    assert client.map(namespace["modify_argument"], [namespace["rows"][0]] * 2) == [(True, [0, "argument"])] * 2
    assert client.submit(namespace["modify_global"]).result() == [0, "global", "global"]


def test_a_cache_is_cleared_when_the_client_changes_what_its_function_reads(client):
    namespace = execute_script(
        "import functools, os\nrate, other = 1, 1\n"
        "@functools.cache\ndef load(): return rate, os.urandom(8)\n"
        "def read(): return other and load()\n"
    )
    results = []
    for change in ("", "other = 2", "rate = 2"):
        exec(change, namespace)
        results.append(client.submit(namespace["read"]).result())
    assert results[0] == results[1]
    assert results[2][0] == 2


def test_an_unpicklable_global_of_the_script_is_named(client):
    namespace = execute_script("rows = (n for n in ())\ndef read(): return rows")
    with pytest.raises(SerializationError, match="the global 'rows' cannot be serialized: TypeError"):
        client.submit(namespace["read"])


def test_the_environment_is_the_workers_own_however_it_is_reached(cluster, monkeypatch):
    monkeypatch.setenv("SECRET", "the client's")
    environment = os.environ
    with Client(cluster.get_address()) as client:
        assert client.submit(lambda: environment.get("SECRET")).result() is None


def test_registering_with_cloudpickle_or_copyreg_takes_effect(client, monkeypatch):
    monkeypatch.setattr(colorsys, "ONE_THIRD", 0.0)
    cloudpickle.register_pickle_by_value(colorsys)
    try:
        assert client.submit(colorsys.hls_to_rgb, 0.1, 0.5, 1).result() == colorsys.hls_to_rgb(0.1, 0.5, 1)
    finally:
        cloudpickle.unregister_pickle_by_value(colorsys)
    monkeypatch.setitem(copyreg.dispatch_table, Fraction, lambda _: (str, ("replacement",)))
    assert client.submit(str, Fraction(1, 2)).result() == "replacement"


def test_annotations_may_name_what_only_a_type_checker_has(client):
    namespace = execute_script(
        "import annotationlib, dataclasses, functools\n"
        "def count(n: Absent) -> list[Absent]: return count(n - 1) + 1 if n else 0\n"
        "@functools.wraps(count)\n"
        "def wrapped(n): return count(n)\n"
        "@dataclasses.dataclass\n"
        "class Trade:\n"
        "    size: Absent\n"
        "    def double(self) -> Absent: return 2 * self.size\n"
        "def run(trade):\n"
        "    annotations = annotationlib.get_annotations(count, format=annotationlib.Format.STRING)\n"
        "    return wrapped(3), trade.double(), annotations\n"
    )
    result = client.submit(namespace["run"], namespace["Trade"](4)).result()
    assert result == (3, 8, {"n": "Absent", "return": "list[Absent]"})


def test_a_closure_that_uses_only_builtins_does_not_import_its_module(client):
    def is_module_imported(name: str) -> bool:
        return __import__("sys").modules.get(name) is not None

    assert client.submit(is_module_imported, __name__).result() is False


def test_a_global_that_later_shadows_a_builtin_is_seen(client):
    namespace = execute_script("function = (lambda: lambda: abs(-2))()")
    assert [client.submit(namespace["function"]).result() for _ in range(3)] == [2] * 3
    namespace["abs"] = str
    assert client.submit(namespace["function"]).result() == "-2"


def test_pickling_a_loaded_closure_does_not_change_it():
    payload, _ = dump_self_contained(lambda number: number)
    function = load(payload)
    snapshot = Snapshot()
    snapshot.watch_objects([function])
    snapshot.seal()
    dump_self_contained(function)
    assert snapshot.is_current()

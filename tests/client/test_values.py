"""A task sees its function and arguments as they were at submit, and nothing that another task did to them."""

import enum
import gc
import pickle
import zlib
from dataclasses import dataclass
from functools import partial

import cloudpickle
import numpy
import pytest

from scaler import Client, SerializationError, Serializer
from tests.client.helpers import LARGE_BYTES, run_script

SIZES = [4, LARGE_BYTES]


@pytest.fixture
def client(single_worker_client):
    return single_worker_client


@pytest.mark.parametrize("size", SIZES)
def test_an_array_modified_between_submits_is_sent_again(client, latch, size):
    client.submit(latch.wait)
    array = numpy.zeros(size)

    def read_captured():
        return array[0]

    futures = []
    for number in range(4):
        array[:] = number
        futures += [client.submit(max, array[:2]), client.submit(numpy.max, array), client.submit(read_captured)]
        futures.append(client.submit(numpy.max, client.send_object(array)))
    latch.open()
    assert [future.result() for future in futures] == sorted([*range(4)] * 4)


def test_all_that_a_function_captures_may_change_between_submits(client):
    items, table, number = [0], {"inner": [0]}, 0

    def helper(default=[0]):  # noqa: B006
        return default[0] + helper.extra

    def read():
        return items[-1] + table["inner"][0] + number + helper()

    def rebind():
        nonlocal number
        number = 1

    helper.extra = 0
    changes = [
        lambda: items.append(1),
        lambda: table["inner"].insert(0, 1),
        rebind,
        lambda: helper.__defaults__[0].insert(0, 1),
        lambda: setattr(helper, "extra", 1),
    ]
    futures = []
    for change in changes:
        change()
        futures += [client.submit(read) for _ in range(3)]
    assert [future.result() for future in futures] == sorted([1, 2, 3, 4, 5] * 3)


def test_globals_of_a_script_may_change_between_submits(single_worker_cluster):
    script = """
        from scaler import Client

        class Model:
            def price(self):
                return RATE

        def direct():
            return RATE

        def through_class():
            return Model().price()

        with Client() as client:
            for RATE in (1, 1, 1, 2, 2, 1):
                futures = [client.submit(direct), client.submit(through_class), client.submit(Model().price)]
                futures.append(client.submit(lambda model: model.price(), Model()))
                assert [future.result() for future in futures] == [RATE] * 4
            assert type(client.submit(Model).result()) is Model
            RATE = 7
            assert Model().price() == 7
    """
    run_script(script, single_worker_cluster)


def test_a_function_and_its_classes_share_their_globals(single_worker_cluster):
    script = """
        from scaler import Client

        LOG, SCALE = [], 1

        class Step:
            def run(self):
                LOG.append(SCALE)

        def work(step=None):
            global SCALE
            SCALE = 5
            LOG.clear()
            (step or Step()).run()
            return LOG

        with Client() as client:
            print(*[client.submit(work, step).result() for step in (None, Step(), None, Step())])
    """
    assert run_script(script, single_worker_cluster) == "[5] [5] [5] [5]\n"


def test_class_attributes_may_be_modified_added_and_deleted_between_submits(client, latch):
    class Settings:
        pass

    def read():
        return getattr(Settings, "rate", None)

    client.submit(latch.wait)
    futures = []
    for rate in (1, 2, None, 1, None):
        if rate:
            Settings.rate = rate
        else:
            del Settings.rate
        futures += [client.submit(read), client.submit(getattr, Settings(), "rate", None)]
    latch.open()
    assert [future.result() for future in futures] == [1, 1, 2, 2, None, None, 1, 1, None, None]


def test_an_older_input_does_not_restore_an_older_class(client):
    class Settings:
        rate = 1

    inputs = [client.submit(Settings), client.send_object(Settings()), client.send_object(Settings(), shared=True)]
    Settings.rate = 2
    assert client.map(lambda _: Settings.rate, inputs) == [2, 2, 2]
    assert inputs[0].result().rate == 2


def test_returned_instances_have_the_clients_classes(client):
    class Side(enum.Enum):
        CALL = 1

    @dataclass(frozen=True, slots=True)
    class Option:
        side: Side

    assert client.map(lambda option: option, [Option(Side.CALL)] * 3) == [Option(Side.CALL)] * 3
    assert client.submit(lambda option: isinstance(option, Option), Option(Side.CALL)).result()


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("argument_type", ["value", "reference", "future"])
def test_a_task_may_change_its_array_and_no_other_sees_it(client, size, argument_type):
    def add_one(array):
        array += 1
        return array.max()

    array = numpy.zeros(size)
    array.flags.writeable = False
    argument = {"value": array, "reference": client.send_object(array), "future": client.submit(numpy.zeros, size)}[
        argument_type
    ]
    assert client.map(add_one, [argument] * 4) == [1] * 4
    assert [client.submit(add_one, argument).result() for _ in range(2)] == [1] * 2


@pytest.mark.parametrize("size", SIZES)
def test_changing_a_fetched_result_changes_nothing_in_the_cluster(client, size):
    future = client.submit(numpy.zeros, size)
    future.result()[:] = 9
    assert client.submit(numpy.max, future).result() == 0


def test_an_array_that_a_task_keeps_is_not_changed_by_later_tasks(client):
    kept = []

    def retain_and_modify(array):
        kept.append(array)
        array += len(kept) - 1
        return kept[0].max()

    assert client.map(retain_and_modify, [client.send_object(numpy.zeros(LARGE_BYTES))] * 3) == [0, 0, 0]


class Zipping(Serializer):
    """Marks each text that passes, so that the test sees that it was used."""

    def __init__(self, mark):
        self.mark = mark

    def serialize(self, obj):
        return zlib.compress(cloudpickle.dumps(obj + self.mark if isinstance(obj, str) else obj))

    def deserialize(self, payload):
        assert type(payload) is bytes
        return pickle.loads(zlib.decompress(payload))


def test_a_custom_serializer_encodes_arguments_objects_and_results(single_worker_cluster, client):
    with Client(single_worker_cluster.get_address(), serializer=Zipping("!")) as zipping:
        future = zipping.submit(lambda first, second: first + second, "a", second=zipping.send_object("b"))
        assert future.result() == "a!b!!"
        assert zipping.map(str.upper, ["c", future]) == ["C!!", "A!B!!!"]
        assert zipping.submit(sum, [zipping.submit(int, 1), 2]).result() == 3
        assert zipping.get({"a": "d", "b": (str.upper, "a")}, ["b"]) == {"b": "D!!"}
        assert zipping.submit(len, numpy.random.bytes(LARGE_BYTES)).result() == LARGE_BYTES
        assert isinstance(zipping.submit(divmod, 1, 0).exception(), ZeroDivisionError)
        assert client.submit(str.upper, "e").result() == "E"


def test_a_custom_serializer_handles_unpicklable_values(single_worker_cluster):
    class Generators(Serializer):
        def serialize(self, obj):
            return cloudpickle.dumps(list(obj) if hasattr(obj, "gi_frame") else obj)

        def deserialize(self, payload):
            return pickle.loads(payload)

    with Client(single_worker_cluster.get_address(), serializer=Generators()) as client:
        assert client.submit(lambda items: (-n for n in items), (n for n in range(3))).result() == [0, -1, -2]
        with pytest.raises(SerializationError, match="an argument"):
            client.submit(len, [(n for n in ())])


@pytest.mark.parametrize("size", SIZES)
def test_each_submit_has_its_own_copy_of_a_methods_object(client, latch, size):
    class Model:
        def __init__(self):
            self.weights = numpy.zeros(size)

        def fit(self, step=1):
            self.weights += step
            return self.weights[0]

    client.submit(latch.wait)
    model = Model()
    futures = [client.submit(method) for method in [model.fit, Model().fit, partial(model.fit, 1)] * 3]
    latch.open()
    assert [future.result() for future in futures] == [1] * 9
    assert client.map(model.fit, [1, 1, 1]) == [1, 1, 1]


def test_a_worker_does_not_keep_the_objects_of_methods(client):
    class Fitted:
        def fit(self):
            pass

    for seed in range(5):
        model = Fitted()
        model.weights = numpy.full(3, seed)
        client.submit(model.fit).result()
    assert client.submit(lambda: sum(type(kept).__name__ == "Fitted" for kept in gc.get_objects())).result() == 0


def test_a_scripts_cached_functions_and_properties_are_serialized(single_worker_cluster):
    script = """
        from functools import cache, cached_property, lru_cache
        from scaler import Client

        @cache
        def fibonacci(n):
            return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

        class Curve:
            @cached_property
            def rate(self):
                return self.point(10)

            @lru_cache(maxsize=3, typed=True)
            def point(self, n):
                return fibonacci(n)

        def hits():
            return fibonacci(0), fibonacci.cache_info().hits

        with Client() as client:
            assert client.submit(fibonacci, 80).result() == fibonacci(80)
            assert client.submit(lambda: fibonacci).result().__name__ == "fibonacci"
            assert client.map(lambda curve: curve.rate, [Curve()] * 3) == [55] * 3
            assert client.submit(lambda: Curve.point.cache_parameters()).result() == {"maxsize": 3, "typed": True}
            (_, first_count), *others = [client.submit(hits).result() for _ in range(3)]
            assert others == [(0, first_count + 1), (0, first_count + 2)]
    """
    run_script(script, single_worker_cluster)


def test_too_many_small_results_for_one_task_fail_that_submit_alone(client, monkeypatch):
    monkeypatch.setattr("scaler.client.task_serializer.MAX_SMALL_INPUT_BYTES", 2**20)
    futures = [client.submit(bytes, 2000) for _ in range(1000)]
    results = [future.result() for future in futures]

    with pytest.raises(SerializationError, match="1,000 futures have 1 MiB of small results"):
        client.submit(len, futures)
    assert client.submit(len, futures[:500]).result() == 500
    assert client.submit(len, results).result() == 1000

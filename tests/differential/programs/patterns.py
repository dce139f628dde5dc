"""Idioms of application code: registries, configuration objects, caches and patches."""

import argparse
import copyreg
import dataclasses
import enum
import functools
import io
import json
import operator
import sys
import types
import typing
import unittest.mock

import numpy as np

VARIANTS = "script/callable", "script/future", "script/nested", "module/callable", "module/nested"
HANDLERS = {}
RATE = 1


def register_handler(function):
    HANDLERS[function.__name__] = function


@register_handler
def get_rate():
    return RATE


def case_registry_of_unnamed_functions(call):
    global RATE
    RATE = 2
    yield call(lambda name: HANDLERS[name](), "get_rate")
    HANDLERS["get_rate"] = lambda: -RATE
    yield call(lambda name: HANDLERS[name](), "get_rate")


class Config:
    debug = False

    class Training:
        epochs = 1


ARGUMENTS = argparse.Namespace(size=1)


def case_configuration_objects(call):
    def read_configuration():
        return getattr(Config, "extra", None), Config.Training.epochs, ARGUMENTS

    yield call(read_configuration)
    Config.Training.epochs, Config.extra = 2, "added"
    vars(ARGUMENTS).update(size=2, name="a")
    yield call(read_configuration)


def case_global_restored_by_client(call):
    def append_item():
        ITEMS.append(1)
        return len(ITEMS)

    global ITEMS
    for _ in range(3):
        ITEMS = []
        yield call(append_item)


ITEMS = []
ORDERED = {"a": 1, "b": 2}


def case_reordered_dictionary(call):
    yield call(lambda: list(ORDERED))
    ORDERED["a"] = ORDERED.pop("a")
    yield call(lambda: list(ORDERED))


NESTED = {"a": [1], "b": []}


def case_item_moved_between_containers(call):
    yield call(lambda: NESTED)
    NESTED["b"].append(NESTED["a"].pop())
    yield call(lambda: NESTED)


class Idle:
    def get_state(self):
        return "idle"


class Running:
    def get_state(self):
        return "running"


MACHINE = Idle()


def case_changed_instance_class(call):
    yield call(lambda: MACHINE.get_state())
    MACHINE.__class__ = Running
    yield call(lambda: MACHINE.get_state())


class Record:
    def __init__(self):
        self.low = 1


RECORD = Record()


def case_renamed_attribute(call):
    yield call(lambda: dict(vars(RECORD)))
    RECORD.high = vars(RECORD).pop("low")
    yield call(lambda: dict(vars(RECORD)))


class Curve:
    def __init__(self, rate):
        self.rate = rate

    @functools.cache  # noqa: B019
    def get_discount(self, years):
        return self.rate * years


def case_cached_method(call):
    return [call(Curve(rate).get_discount, 2) for rate in (1, 2, 3)]


def fetch_price():
    return 1


def case_mocked_function(call):
    with unittest.mock.patch(f"{__name__}.fetch_price", return_value=2):
        yield call(lambda: fetch_price())
    yield call(lambda: fetch_price())


class Money:
    def __init__(self, amount):
        self.amount, self.stream = amount, io.BufferedReader(io.BytesIO())


copyreg.pickle(Money, lambda money: (Money, (money.amount,)))


def case_registered_reducer(call):
    return call(lambda money: Money(money.amount + 1), Money(1)).amount


class Encoder(json.JSONEncoder):
    def default(self, value):
        return dataclasses.asdict(value)


@dataclasses.dataclass
class Position:
    size: Quantity
    limit: "Limit" = None  # noqa: UP037


Quantity, Limit = int, float


def case_library_calls_user_code():
    return json.dumps(Position(1), cls=Encoder), typing.get_type_hints(Position)


def print_to(stream=sys.stderr):
    return stream is sys.stderr or stream is sys.__stderr__


def case_standard_stream_as_default(call):
    return call(print_to)


class Unit(enum.Enum):
    METRE = 1


FACTORS = types.MappingProxyType({Unit.METRE: operator.itemgetter(0)})


def case_enum_keys(call):
    return call(lambda unit: FACTORS[unit]([5]), Unit.METRE)


class Tagged(np.ndarray):
    def __array_finalize__(self, source):
        self.unit = getattr(source, "unit", None)


def case_array_subclass_attribute(call):
    array = np.zeros(2).view(Tagged)
    array.unit = "m"
    return call(lambda each: each.unit, array)


@np.vectorize
def clip_value(x):
    return min(x, RATE)


def case_vectorized_function(call):
    clip_value([0])
    return call(clip_value, [0, 9]).tolist() == [0, RATE]


def case_array_layouts(call):
    arrays = np.asfortranarray(np.eye(2)), np.arange(6)[::2], np.ma.masked_equal([1, 2], 1), np.zeros(1, "i4,f8")
    return call(lambda *arrays: (arrays, arrays[0].flags.f_contiguous), *arrays)

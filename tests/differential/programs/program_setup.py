"""What a program does at startup: loading settings, creating resources and adjusting its own definitions."""

import collections
import dataclasses
import enum
import functools
import os
import queue
import struct
import threading
import time
import typing
import uuid
import warnings
import weakref
from pathlib import Path

VARIANTS = "script/callable", "script/nested", "module/callable"
RUN_ID = uuid.uuid4()
STARTED_AT = time.time()


class Build(enum.Enum):
    PROCESS_ID = os.getpid()


@dataclasses.dataclass
class Job:
    process_id: int = os.getpid()


def get_process_id(process_id=os.getpid()):  # noqa: B008
    return process_id


def case_values_computed_at_import(call):
    def read_values():
        return RUN_ID, STARTED_AT, Job().process_id, get_process_id(), Build.PROCESS_ID.value, Build(Job.process_id)

    return [remote == local for remote, local in zip(call(read_values), read_values(), strict=True)]


@functools.cache
def get_settings():
    return {"debug": False}


def case_changed_result_of_cached_function(call):
    get_settings()["debug"] = True
    return call(lambda: get_settings()["debug"])


OVERRIDE = 1


def case_global_deleted_before_first_task(call):
    global OVERRIDE
    del OVERRIDE
    return call(lambda: "OVERRIDE" in globals())


class Parent:
    def get_name(self):
        return "parent"


class Child(Parent):
    def get_name(self):
        return "child"


def case_method_deleted_before_first_task(call):
    del Child.get_name
    return call(lambda: Child().get_name())


class Mixin:
    def get_name(self):
        return "mixin"


class Service(Parent):
    pass


SERVICE = Service()


def case_changed_bases(call):
    yield call(lambda: (SERVICE.get_name(), Service().get_name()))
    Service.__bases__ = (Mixin,)
    yield call(lambda: (SERVICE.get_name(), Service().get_name()))


def create_scaler_class(factor):
    class Scaled:
        def apply(self, x):
            return factor * x

    return Scaled


Doubler, Tripler = create_scaler_class(2), create_scaler_class(3)


def case_classes_from_one_factory(call):
    return call(lambda each: (each.apply(1), Tripler().apply(1), isinstance(each, Tripler)), Doubler())


def get_first():
    return 1


def get_second():
    return 2


def case_swapped_functions(call):
    global get_first, get_second
    yield call(lambda: (get_first(), get_second()))
    get_first, get_second = get_second, get_first
    yield call(lambda: (get_first(), get_second()))


class Database:
    def __init__(self):
        self.condition, self.table = threading.Condition(), "default"


DATABASE = Database()


def case_global_that_holds_a_condition(call):
    DATABASE.table = "trades"
    return call(lambda: DATABASE.table)


STOP = threading.Event()
WORK = queue.Queue()


def case_synchronization_objects():
    WORK.put(1)
    return STOP.is_set(), WORK.get()


HEADER = struct.Struct("<I")


def case_compiled_struct_format():
    return HEADER.pack(1)


TOTALS = collections.defaultdict(lambda: collections.defaultdict(int))
INSTANCES = weakref.WeakSet([SERVICE_INSTANCE := Parent()])


def case_containers_with_callbacks():
    return TOTALS["a"]["b"], len(INSTANCES)


def case_module_attributes():
    return __name__, Path(__file__).name, __doc__


@warnings.deprecated("use Parent")
class Legacy:
    pass


@functools.total_ordering
class Version:
    def __init__(self, number):
        self.number = number

    def __eq__(self, other):
        return self.number == other.number

    def __lt__(self, other):
        return self.number < other.number


def case_standard_class_decorators():
    with warnings.catch_warnings(record=True, action="always") as caught:
        Legacy()
    return len(caught), Version(1) >= Version(2)


class Quote(typing.NamedTuple):
    sides: list["Side"]  # noqa: UP037


class Ticket(typing.TypedDict):
    side: "Side"  # noqa: UP037


class Side:
    pass


def case_quoted_annotations():
    return typing.get_type_hints(Quote), typing.get_type_hints(Ticket)

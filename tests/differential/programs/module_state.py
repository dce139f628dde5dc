"""Module-level data, changes to it, and the ways in which a task can reach it."""

import collections
import decimal
import re
import sys
import threading
import types

import numpy as np

CONFIG = {"limits": {"high": 1}}
LIMITS = CONFIG["limits"]
WEIGHTS = np.zeros(4)
LARGE = np.zeros(50_000)
OPTIONS = types.SimpleNamespace(rate=1)
QUEUE = collections.deque([1])
PATTERN = re.compile("a+")
LOCK = threading.Lock()
THRESHOLD = 1


def case_changes_in_place(call):
    def read_state():
        with LOCK:
            return CONFIG["limits"]["high"], WEIGHTS.sum(), LARGE.sum(), OPTIONS.rate, list(QUEUE), PATTERN.pattern

    yield call(read_state)
    LIMITS["high"] = WEIGHTS[1] = OPTIONS.rate = 2
    QUEUE.append(2)
    yield call(read_state)
    LARGE[31_234] = 5
    yield call(read_state)


def case_equal_values_of_other_types(call):
    global THRESHOLD
    for value in 1, 1.0, True, 0.0, -0.0, 1:
        THRESHOLD = value
        yield call(lambda: THRESHOLD)  # noqa: B023


def case_deleted_global(call):
    def read_optional():
        try:
            return OPTIONAL
        except NameError:
            return "unbound"

    global OPTIONAL
    yield call(read_optional)
    OPTIONAL = 1
    yield call(read_optional)
    del OPTIONAL
    yield call(read_optional)


def case_reflection(call):
    global THRESHOLD
    THRESHOLD = 11
    yield call(lambda name: globals()[name], "THRESHOLD")
    THRESHOLD = 12
    yield call(lambda name: getattr(sys.modules[__name__], name), "THRESHOLD")
    THRESHOLD = 13
    yield call(lambda text: eval(text), "THRESHOLD + 1")


def case_globals_of_frame(call):
    global THRESHOLD
    THRESHOLD = 14
    return call(lambda: sys._getframe().f_globals["THRESHOLD"])


def case_module_named_by_class(call):
    global THRESHOLD
    THRESHOLD = 15
    return call(lambda cls: sys.modules[cls.__module__].THRESHOLD, Scenario)


class Scenario:
    pass


def get_base():
    return 1


def case_replaced_function(call):
    global get_base

    def get_derived():
        return get_base() + 1

    yield call(get_derived)
    get_base.__code__ = (lambda: 10).__code__
    yield call(get_derived)
    get_base = lambda: 20  # noqa: E731
    yield call(get_derived)


def read_default(options={}):  # noqa: B006
    return dict(options)


def case_mutable_default(call):
    yield call(read_default)
    read_default.__defaults__[0]["a"] = 1
    yield call(read_default)


TABLE = None


def load_table():
    global TABLE
    TABLE = {"a": 1}


def case_global_set_by_earlier_task(call):
    call(load_table)
    return call(lambda: TABLE)


def case_decimal_precision(call):
    with decimal.localcontext(prec=5):
        yield call(lambda: decimal.Decimal(1) / 3)
    yield call(lambda: decimal.Decimal(1) / 3)


def case_decimal_traps(call):
    def divide_by_zero():
        try:
            return decimal.Decimal(1) / 0
        except decimal.DivisionByZero:
            return "raised"

    with decimal.localcontext(traps=[]):
        return call(divide_by_zero)


def case_recursion_limit(call):
    def count_down(n):
        return n and count_down(n - 1)

    sys.setrecursionlimit(5000)
    return call(count_down, 3000)


LOCAL = threading.local()
LOCAL.precision = 2


def case_thread_local_set_at_import():
    return LOCAL.precision

"""Identity between a task's callable, arguments and globals. A result or a sent object is a copy, so it has none."""

import functools

import numpy as np

VARIANTS = "script/callable", "script/argument", "script/nested", "module/callable", "module/nested"

CONFIG = {"limits": {"high": 1}}
LIMITS = CONFIG["limits"]
WEIGHTS = np.zeros(50_000)


def case_globals_and_arguments(call):
    return call(lambda limits, weights: (limits is LIMITS is CONFIG["limits"], weights is WEIGHTS), LIMITS, WEIGHTS)


def case_closure_and_argument(call):
    items = []
    return call(lambda argument: (items.append(1), argument), items)


def case_repeated_argument(call):
    array = np.zeros(50_000)
    return call(functools.partial(lambda a, b, c: a is b is c[0], array), array, [array])


class Portfolio:
    default = None

    def __init__(self):
        self.positions = []

    def is_owner(self, positions):
        return positions is self.positions


Portfolio.default = Portfolio()


def case_method_and_argument(call):
    portfolio = Portfolio()
    return call(portfolio.is_owner, portfolio.positions)


def case_class_attribute_and_argument(call):
    return call(lambda portfolio: portfolio is Portfolio.default, Portfolio.default)


class Marker:
    pass


NOT_SET = Marker()


def is_not_set(value=NOT_SET):
    return value is NOT_SET


def case_instance_as_marker(call):
    return call(is_not_set), call(is_not_set, NOT_SET), call(is_not_set, Marker())


STRATEGIES = [Portfolio(), Portfolio()]
NAMES = {STRATEGIES[0]: "first", STRATEGIES[1]: "second"}


def case_instance_as_key(call):
    return [call(lambda strategy: NAMES[strategy], strategy) for strategy in STRATEGIES]


SCRATCH = []


def case_argument_that_is_also_a_global(call):
    def append_and_count(items):
        items.append(1)
        return len(SCRATCH)

    yield call(append_and_count, SCRATCH)
    SCRATCH.clear()
    yield call(append_and_count, SCRATCH)

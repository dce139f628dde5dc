"""Functions that numba compiles."""

import numba
import numba.experimental
import numba.extending

VARIANTS = "script/callable", "module/callable"
FACTOR = 2


@numba.njit
def scale(x):
    return x * FACTOR


@numba.njit
def add_scaled(x):
    return x + scale(x)


def case_compiled_functions(call):
    global FACTOR
    FACTOR = 3
    return call(add_scaled, 2), call(lambda function: function(1), scale)


@numba.vectorize
def halve(x):
    return x / 2


def case_vectorized_function(call):
    return call(halve, 3.0)


@numba.experimental.jitclass([("total", numba.int64)])
class Accumulator:
    def __init__(self):
        self.total = 4


def case_compiled_class():
    return Accumulator().total

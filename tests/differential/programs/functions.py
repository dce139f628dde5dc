"""Functions of every kind, closures and decorators."""

import asyncio
import contextlib
import contextvars
import functools
import inspect
import string.templatelib
lazy import colorsys
lazy from fractions import Fraction

SCALE = 3
REQUEST_ID = contextvars.ContextVar("request_id", default="none")
MISSING = sentinel("MISSING")
MARKER = object()
square = lambda x: x * x * SCALE  # noqa: E731


def describe_arguments(a, /, b=2, *rest, c=MISSING, d=MARKER, **others):
    """Has every kind of parameter."""
    return a, b, rest, c is MISSING, d is MARKER, others


def case_parameters(call):
    yield call(describe_arguments, 1, 2, 3)
    yield call(functools.partial(describe_arguments, functools.Placeholder, 5, c=MISSING, d=MARKER, e=1), 0)
    yield call(lambda: (describe_arguments.__doc__, list(inspect.signature(describe_arguments).parameters)))


def case_marker_identity(call):
    first, second = call(lambda: (MISSING, MARKER))
    return first is MISSING, second is MARKER, call(lambda marker: marker is MARKER, MARKER)


NO_RESULT = sentinel("NO_RESULT")
END_MARKER = object()


def case_marker_returned_by_first_task(call):
    first, second = call(lambda: (NO_RESULT, END_MARKER))
    return first is NO_RESULT, second is END_MARKER


def case_lambdas(call):
    return call(square, 2), [call(function) for function in [lambda i=i: i * SCALE for i in range(3)]]


def count_up(limit):
    yield from (index * SCALE for index in range(limit))


async def stream_values():
    for value in count_up(3):
        yield value


async def collect_values():
    return [value async for value in stream_values()]


def case_generators_and_coroutines():
    kinds = inspect.iscoroutinefunction(collect_values), inspect.isasyncgenfunction(stream_values)
    return asyncio.run(collect_values()), kinds, [*count_up(limit) for limit in (1, 2)]


def create_counter():
    count = 0

    def increment():
        nonlocal count
        count += 1

    return increment, lambda: count


increment_total, get_total = create_counter()


def case_shared_cell(call):
    return call(lambda increment, get_count: (increment(), increment(), get_count()), *create_counter())


def case_shared_cell_of_globals():
    increment_total()
    return get_total()


def case_returned_closures(call):
    increment, get_count = call(create_counter)
    increment()
    return get_count()


def case_rebound_cell(call):
    def compute_factorial(n):
        return base if n == 0 else n * compute_factorial(n - 1)

    base = 1
    yield call(compute_factorial, 4)
    base = 2
    yield call(compute_factorial, 4)


def multiply_by(factor):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*arguments):
            return wrapper.offset + factor * function(*arguments)

        wrapper.offset = 0
        return wrapper

    return decorate


@multiply_by(2)
@multiply_by(5)
def add_scale(x):
    return x + SCALE


def case_stacked_decorators(call):
    yield call(add_scale, 1), call(add_scale.__wrapped__, 1), call(inspect.unwrap(add_scale), 1)
    add_scale.offset = 100
    yield call(add_scale, 1)


class Negated:
    def __init__(self, function):
        functools.update_wrapper(self, function)

    def __call__(self, x):
        return -self.__wrapped__(x)


@Negated
def double(x):
    return 2 * x


def case_class_decorator(call):
    return call(double, 4), call(lambda function: function.__name__, double)


@functools.cache
def compute_fibonacci(n):
    return n if n < 2 else compute_fibonacci(n - 1) + compute_fibonacci(n - 2)


def case_cached_function(call):
    return call(compute_fibonacci, 80)


RATE = 1


@functools.cache
def load_rate():
    return RATE


def case_cleared_cache(call):
    global RATE
    yield call(load_rate)
    RATE = 2
    load_rate.cache_clear()
    yield call(load_rate)


@contextlib.contextmanager
def set_request_id(value):
    with REQUEST_ID.set(value):
        yield


def case_context_variable(call):
    yield call(lambda: REQUEST_ID.get())
    with set_request_id("client"):
        yield call(lambda: REQUEST_ID.get())
    yield call(lambda: REQUEST_ID.get())


@set_request_id("task")
def get_request_id():
    return REQUEST_ID.get()


def case_context_manager_as_decorator(call):
    return call(get_request_id)


@functools.singledispatch
def format_value(value):
    return "object"


@format_value.register
def _(value: int | float):
    return "number"


@format_value.register
def _(value: Negated):
    return "negated"


def case_single_dispatch(call):
    yield [call(format_value, value) for value in (1, "a", double)]
    format_value.register(str, lambda value: "text")
    yield call(format_value, "a")


def render_template(template):
    return [part if isinstance(part, str) else (part.value, part.expression, part.format_spec) for part in template]


GREETING = t"scale {SCALE:>4}"
LIMITS = frozendict(low=1, high=(2, 3))


def case_template_strings(call):
    returned = call(lambda: t"{SCALE!r}")
    yield isinstance(returned, string.templatelib.Template), render_template(returned)
    yield call(render_template, GREETING), call(lambda: render_template(GREETING))


def case_frozendict(call):
    return call(lambda limits: (limits | {"x": 1}, hash(limits) == hash(LIMITS)), LIMITS)


def case_lazy_imports():
    return colorsys.rgb_to_hsv(1, 0, 0), Fraction(1, 3)


def case_source_of_function():
    return inspect.getsource(count_up)


def case_dynamic_function(call):
    namespace = {"offset": 4}
    exec("def add_offset(x): return x + offset", namespace)
    yield call(namespace["add_offset"], 1)
    namespace["offset"] = 5
    yield call(namespace["add_offset"], 1)

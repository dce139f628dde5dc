"""Reads and writes the slots of a definition."""

import abc
import collections.abc
import copyreg
import gc
import sys
from contextlib import suppress
from contextvars import ContextVar
from functools import lru_cache
from types import CellType, FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from scaler.serialization.classes import get_native_metaclass, set_class_attribute
from scaler.serialization.library_adapter import list_virtual_subclasses
from scaler.serialization.paths import CachedFunction
from scaler.serialization.snapshot import Mutability, Snapshot, get_mutability

ABSENT = sentinel("ABSENT")  # the value of a name that is not bound

CODE_SLOT = "code"  # of a function: its code and metadata
STATE_SLOT = "state"  # of a function: its defaults, attributes and closure
VALUE_SLOT = "value"  # of a context variable
RESULT_SLOT = "result"  # of a cached function: what it has cached for a call without arguments
REGISTRATIONS_SLOT = "_abc_impl"  # of a class: virtual subclasses and bases, and its `copyreg` reducer

# Creating a definition sets these, or they are caches.
_DERIVED_NAMES = frozenset(
    {
        "__module__",
        "__dict__",
        "__weakref__",
        "__slots__",
        "__slotnames__",
        REGISTRATIONS_SLOT,
        "cache_parameters",
        "_inverted_",
    }
)
_STRUCT_PREFIX = "__struct_"


def get_attribute_dictionary(owner: Any) -> dict[str, Any]:
    """Return the dictionary that holds the slots of `owner`: a namespace, a class or an instance."""
    if isinstance(owner, type):
        (dictionary,) = gc.get_referents(vars(owner))
        return dictionary  # type: ignore[no-any-return]
    return owner if isinstance(owner, dict) else vars(owner)


def list_slot_names(owner: Any) -> list[str]:
    if type(owner) is FunctionType:
        return [CODE_SLOT, STATE_SLOT]
    if type(owner) is ContextVar:
        return [VALUE_SLOT]
    items = [(name, value) for name, value in get_attribute_dictionary(owner).copy().items() if type(name) is str]
    if isinstance(owner, dict):
        return [name for name, _ in items]
    if not isinstance(owner, type):
        names = [name for name, _ in items if name == "__module__" or name not in _DERIVED_NAMES]
        return (
            [*names, RESULT_SLOT]
            if type(owner) is CachedFunction and _read_cached_result(owner) is not ABSENT
            else names
        )
    names = [name for name, value in items if not _is_derived(owner, name, value)]
    return [*names, REGISTRATIONS_SLOT] if any(_read_registrations(owner)) else names


def read_slot(owner: Any, name: str) -> Any:
    if type(owner) is FunctionType:
        return read_function_code(owner) if name == CODE_SLOT else _read_function_state(owner)
    if type(owner) is ContextVar:
        return owner.get(ABSENT)
    if type(owner) is CachedFunction and name == RESULT_SLOT:
        return _read_cached_result(owner)
    if isinstance(owner, type) and name == REGISTRATIONS_SLOT:
        return _read_registrations(owner)
    value = get_attribute_dictionary(owner).get(name, ABSENT)
    if name == "_value2member_map_":  # a Flag caches here the combinations that the program has computed
        return {key: member for key, member in value.items() if member._name_ in owner._member_map_}
    return value


def write_slot(owner: Any, name: str, value: Any) -> None:
    if type(owner) is FunctionType:
        (write_function_code if name == CODE_SLOT else _write_function_state)(owner, value)
    elif type(owner) is ContextVar:
        _write_context_variable(owner, value)
    elif type(owner) is CachedFunction and name == RESULT_SLOT:
        _write_cached_result(owner, value)
    elif not isinstance(owner, type):
        dictionary = get_attribute_dictionary(owner)
        if value is ABSENT:
            dictionary.pop(name, None)
        else:
            dictionary[name] = value
    elif name == REGISTRATIONS_SLOT:
        _write_registrations(owner, *(value if value is not ABSENT else ((), (), None)))
    elif name == "_fields_":  # a ctypes metaclass computes the layout from it, once, and may swap the byte order
        if name not in vars(owner):
            setattr(owner, name, value)
    elif value is not ABSENT:
        set_class_attribute(owner, name, value)
    elif name in vars(owner):
        get_native_metaclass(type(owner)).__delattr__(owner, name)


def watch_slot(snapshot: Snapshot, owner: Any, name: str) -> None:
    """Make `snapshot` detect when the slot `name` of `owner` is rebound."""
    if type(owner) is FunctionType:
        snapshot.watch_objects([owner] if name == CODE_SLOT else [owner, *(owner.__closure__ or ())])
    elif type(owner) is ContextVar:
        snapshot.watch_call(lambda: (owner.get(ABSENT),))
    elif type(owner) is CachedFunction and name == RESULT_SLOT:
        snapshot.watch_call(lambda: (_read_cached_result(owner),))
    else:
        snapshot.watch_name(get_attribute_dictionary(owner), name)


def read_function_code(function: Any) -> tuple[Any, ...]:
    """Return the code, names and annotations of `function`.

    Annotations stay unevaluated, since they may name what only a type checker has.
    """
    annotations = function.__annotate__ or function.__annotations__ or None
    names = function.__name__, function.__qualname__, function.__module__, function.__doc__
    return function.__code__, *names, function.__type_params__, annotations


def write_function_code(function: Any, value: tuple[Any, ...]) -> None:
    function.__code__, function.__name__, function.__qualname__, function.__module__, function.__doc__ = value[:5]
    function.__type_params__, annotations = value[5:]
    # Reading absent annotations would create the dictionary, and a snapshot would take that for a change.
    setattr(function, "__annotate__" if callable(annotations) else "__annotations__", annotations or {})


def read_function_attributes(function: FunctionType) -> tuple[Any, ...]:
    return function.__defaults__, function.__kwdefaults__, vars(function) or None


def write_function_attributes(function: FunctionType, value: tuple[Any, ...]) -> None:
    function.__defaults__, function.__kwdefaults__ = value[:2]
    function.__dict__ = {} if value[2] is None else value[2]


def read_cell(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return ABSENT


def write_cell(cell: CellType, value: object) -> None:
    if value is ABSENT:
        del cell.cell_contents
    else:
        cell.cell_contents = value


def _read_function_state(function: FunctionType) -> tuple[Any, ...]:
    return *read_function_attributes(function), *map(read_cell, function.__closure__ or ())


def _write_function_state(function: FunctionType, value: tuple[Any, ...]) -> None:
    write_function_attributes(function, value)
    for cell, content in zip(function.__closure__ or (), value[3:], strict=True):
        write_cell(cell, content)


def _read_cached_result(function: Any) -> Any:
    """Return the cached result of `function` if it is mutable, as in `get_settings().debug = True`, else ABSENT."""
    statistics = function.cache_info()
    if statistics.currsize != 1 or type(function.__wrapped__) is not FunctionType:
        return ABSENT
    # A bounded cache refers to each key and result itself, and an unbounded one to a dictionary of them.
    _, first, second, *_ = gc.get_referents(function)
    key, result = next(iter(first.items())) if statistics.maxsize is None else (first, second)
    return (
        result if type(key) is tuple and not key and get_mutability(type(result)) is Mutability.TRANSPARENT else ABSENT
    )


def _write_cached_result(function: Any, result: object) -> None:
    """The cache cannot be written, so the wrapped function is made to return `result` for one call."""
    function.cache_clear()
    if result is not ABSENT:
        wrapped, template = function.__wrapped__, (lambda: "result").__code__
        constants = tuple(result if constant == "result" else constant for constant in template.co_consts)
        code = wrapped.__code__
        wrapped.__code__ = template.replace(co_consts=constants, co_freevars=code.co_freevars)
        try:
            function()
        finally:
            wrapped.__code__ = code


_reset_tokens: dict[ContextVar[Any], Any] = {}  # the only way to unset a context variable


def _write_context_variable(variable: ContextVar[Any], value: object) -> None:
    if value is not ABSENT:
        if (token := variable.set(value)).old_value is token.MISSING:
            _reset_tokens[variable] = token
    elif variable in _reset_tokens:
        with suppress(ValueError):  # it was set in another context
            variable.reset(_reset_tokens.pop(variable))


def _is_derived(cls: type, name: str, value: object) -> bool:
    is_layout = type(value) in (MemberDescriptorType, GetSetDescriptorType) and value.__objclass__ is cls  # type: ignore[attr-defined]
    return is_layout or name in _DERIVED_NAMES or name.startswith(_STRUCT_PREFIX) or type(value).__name__ == "CField"


def _read_registrations(cls: type) -> tuple[Any, ...]:
    virtual_bases = _index_virtual_bases(abc.get_cache_token()).get(id(cls), ())
    virtual_subclasses = list_virtual_subclasses(cls) if REGISTRATIONS_SLOT in vars(cls) else []
    virtual_bases = [base for base in virtual_bases if issubclass(cls, base)]
    return tuple(virtual_subclasses), tuple(virtual_bases), copyreg.dispatch_table.get(cls)


def _write_registrations(cls: Any, virtual_subclasses: Any, virtual_bases: Any, reducer: Any) -> None:
    for subclass in virtual_subclasses:
        abc.ABCMeta.register(cls, subclass)
    for base in virtual_bases:
        base.register(cls)
    if reducer:
        copyreg.pickle(cls, reducer)


@lru_cache(1)
def _index_virtual_bases(_cache_token: object) -> dict[int, list[type]]:
    """Map the id of each class that is registered with an abstract class of the standard library to those."""
    candidates = [*vars(collections.abc).values(), *vars(sys.modules.get("numbers", abc)).values()]
    index: dict[int, list[type]] = {}
    for base in [candidate for candidate in candidates if isinstance(candidate, abc.ABCMeta)]:
        for subclass in list_virtual_subclasses(base):
            index.setdefault(id(subclass), []).append(base)
    return index

"""Describes how a worker creates a definition, or a constant whose identity matters."""

import gc
import typing
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from enum import Enum
from types import FunctionType
from typing import Any

from scaler.serialization import reconstructors
from scaler.serialization.classes import describe_class
from scaler.serialization.context import Path, Token
from scaler.serialization.paths import CachedFunction, find_global_path, find_path, resolve_path
from scaler.serialization.slots import ABSENT

type Constructor = tuple[Callable[..., Any], tuple[Any, ...]]

CONSTANT_TYPES = frozenset(
    {object, sentinel, typing.TypeVar, typing.ParamSpec, typing.TypeVarTuple, typing.NewType, typing.TypeAliasType}
)

_FUNCTION_KIND_FLAGS = 0x20 | 0x80 | 0x200  # CO_GENERATOR, CO_COROUTINE and CO_ASYNC_GENERATOR
_TYPE_VARIABLE_OPTIONS = "bound", "default", "covariant", "contravariant", "infer_variance"


def describe_definition(definition: Any, get_namespace_token: Callable[[dict[str, Any]], Token]) -> Constructor:
    """Return the factory and the arguments that create `definition` without its slots.

    `get_namespace_token` identifies a function's globals.
    """
    if isinstance(definition, type):
        return reconstructors.create_class, describe_class(definition)
    if type(definition) is FunctionType:
        code = definition.__code__
        signature = definition.__qualname__, code.co_freevars, code.co_flags & _FUNCTION_KIND_FLAGS
        return reconstructors.create_empty_function, (get_namespace_token(definition.__globals__), *signature)
    if type(definition) is CachedFunction:
        return reconstructors.create_cached_function, (definition.__wrapped__, definition.cache_parameters())
    if type(definition) is ContextVar:
        _, *default = gc.get_referents(definition)
        return reconstructors.create_context_variable, (definition.name, default[0] if default else ABSENT)
    if isinstance(definition, Enum):
        return reconstructors.create_enum_member, _describe_enum_member(definition)
    return reconstructors.create_namespace, (definition.get("__name__"),)


def find_definition_path(definition: Any) -> Path | None:
    """Return where a module has `definition`, which may also be a constant."""
    cls = type(definition)
    if cls is dict:
        return None
    if cls is object or cls is ContextVar:
        return find_global_path(definition)
    if issubclass(cls, Enum):
        path = cls.__module__, f"{cls.__qualname__}.{definition.name}", 0
    elif cls in CONSTANT_TYPES:
        path = str(definition.__module__), definition.__name__, 0
    else:
        return find_path(definition)
    return path if resolve_path(path) is definition else None


def format_name(definition: Any, path: Path | None) -> str:
    """Return the start of the token of `definition`. With a `path`, it is the same in every process."""
    if path:
        return f"{path[0]}:{path[1]}" + "@" * path[2]
    return f":{getattr(definition, '__qualname__', type(definition).__qualname__)}"


def describe_constant(constant: Any) -> Constructor:
    """Return the factory and the arguments that create a copy of `constant`, whose type is in `CONSTANT_TYPES`."""
    cls = type(constant)
    if cls is object:
        return object, ()
    name, module_name = constant.__name__, constant.__module__
    if cls is sentinel:
        return reconstructors.create_sentinel, (name, module_name, repr(constant))
    if cls is typing.NewType:
        return reconstructors.create_new_type, (name, module_name, constant.__supertype__)
    if cls is typing.TypeAliasType:
        if type(constant.evaluate_value) is FunctionType:
            return reconstructors.create_type_alias, (
                name,
                module_name,
                constant.__type_params__,
                constant.evaluate_value,
            )
        return reconstructors.create_eager_type_alias, (name, constant.__value__, constant.__type_params__)
    constraints, options = (), {}
    with suppress(NameError):  # a bound may name what only a type checker has
        constraints = getattr(constant, "__constraints__", ())
        options = {name: getattr(constant, f"__{name}__", None) for name in _TYPE_VARIABLE_OPTIONS}
    options = {name: value for name, value in options.items() if value is not typing.NoDefault and value is not False}
    options = {name: value for name, value in options.items() if value is not None or name == "default"}
    return reconstructors.create_type_variable, (cls, name, constraints, options)


def _describe_enum_member(member: Enum) -> tuple[Any, ...]:
    native_base: Any = next(base for base in type(member).__mro__ if _has_native_new(base))
    if native_base is object:
        arguments = ()
    elif hasattr(native_base, "__getnewargs__"):
        arguments = native_base.__getnewargs__(member)
    else:
        arguments = native_base.__reduce_ex__(member, 5)[1]
    return type(member), member.name, native_base, arguments


def _has_native_new(cls: type) -> bool:
    return type(vars(cls).get("__new__")) is type(len)

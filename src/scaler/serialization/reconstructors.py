"""The functions that payloads name. Unpickling calls them to rebuild what `pickle` alone cannot."""

import builtins
import importlib
import os
import sys
import threading
import typing
from collections.abc import Callable
from contextvars import ContextVar
from functools import lru_cache
from operator import attrgetter
from types import CellType, FunctionType, ModuleType
from typing import Any
lazy import annotationlib

lazy import numpy
lazy import torch

from scaler.serialization import bytecode, classes, scope, slots
from scaler.serialization.context import ALL_GLOBALS, Key, Path, Token
from scaler.serialization.paths import resolve_path

MAX_COPIED_TENSOR_BYTES = 2**20  # a tensor that borrows its memory cannot be resized, so a small one is copied

load_code = bytecode.load_code
create_class = classes.create_class


# References.


def resolve_token(token: Token) -> Any:
    return scope.active.resolve(token)


def install_embedded(encoded_context: bytes, keys: list[Key]) -> object:
    return scope.active.install_embedded(encoded_context, keys)


def get_user_module(module_name: str, requires_all_globals: bool) -> ModuleType:
    scope.active.resolve(module_name)
    if requires_all_globals:
        scope.active.require([(module_name, ALL_GLOBALS)])
    return sys.modules[module_name]


def get_library_attribute(module_name: str, attribute: str) -> Any:
    return attrgetter(attribute)(importlib.import_module(module_name))


def import_or_defer(module_name: str) -> object:
    """Import `module_name` for a global. If the worker lacks it, only a task that uses the global fails."""
    try:
        return importlib.import_module(module_name)
    except ImportError:
        return create_lazy_import(module_name, "." in module_name)


def create_lazy_import(full_name: str, is_member: bool) -> object:
    """Return the unresolved value of `lazy import full_name`, or with `is_member` of `lazy from ... import ...`."""
    package_name, _, member = full_name.rpartition(".")
    namespace: dict[str, Any] = {}
    exec(f"lazy from {package_name} import {member}" if is_member else f"lazy import {full_name}", namespace)
    return namespace.get(member if is_member else full_name.partition(".")[0])


def get_cell(function: FunctionType, index: int) -> CellType:
    assert function.__closure__
    return function.__closure__[index]


def get_imported_value(owner_token: Token, name: str) -> Any:
    """Return the imported value of the unpicklable slot `name` of `owner_token`, so that its items can be written."""
    value = slots.read_slot(scope.active.resolve(owner_token), name)
    return value if isinstance(value, dict) or hasattr(value, "__dict__") else {}


# Definitions, without their slots.


def create_namespace(module_name: str | None) -> dict[str, Any]:
    return {"__name__": module_name, "__builtins__": builtins}


def create_empty_function(
    namespace_token: Token, qualified_name: str, free_names: tuple[str, ...], kind_flags: int
) -> FunctionType:
    """Return the function `qualified_name` in `namespace_token`, to which code with these `free_names` and
    `kind_flags` can be assigned.
    """
    code = (lambda: None).__code__
    code = code.replace(co_qualname=qualified_name, co_freevars=free_names, co_flags=code.co_flags | kind_flags)
    return FunctionType(code, scope.active.resolve(namespace_token), closure=tuple(CellType() for _ in free_names))


def create_cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def create_enum_member(cls: type, name: str, native_base: Any, arguments: tuple[Any, ...]) -> Any:
    member = native_base.__new__(cls, *arguments)
    vars(member)["_name_"] = name  # its hash needs this before its slots are written
    return member


def create_context_variable(name: str, default: object) -> ContextVar[Any]:
    return ContextVar(name) if default is slots.ABSENT else ContextVar(name, default=default)


# Constants whose identity matters.


def resolve_constant(token: Token, path: Path | None, factory: Callable[..., Any], *arguments: Any) -> Any:
    """Return the constant of `token`: a known one, the one that importing created at `path`, else
    `factory(*arguments)`.
    """
    registry = scope.active.registry
    if (constant := registry.get_definition(token)) is None:
        constant = factory(*arguments)
        if path:
            scope.active.resolve(path[0])
            constant = imported if type(imported := resolve_path(path)) is type(constant) else constant
        registry.bind(token, constant)
    return constant


def create_sentinel(name: str, module_name: str, representation: str) -> object:
    return eval("sentinel(name, repr=representation)", {"__name__": module_name}, locals())


def create_type_variable(cls: Any, name: str, constraints: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return cls(name, *constraints, **keywords)


def create_new_type(name: str, module_name: str, supertype: Any) -> Any:
    new_type = typing.NewType(name, supertype)  # type: ignore[misc]
    new_type.__module__ = module_name
    return new_type


def create_eager_type_alias(name: str, value: Any, parameters: tuple[Any, ...]) -> Any:
    return typing.TypeAliasType(name, value, type_params=parameters)


def create_type_alias(name: str, module_name: str, parameters: tuple[Any, ...], evaluate: FunctionType) -> Any:
    """Create the alias `name` in `module_name`, with the type `parameters` and the value of `evaluate`.

    A `type` statement is the only way to make an alias that is lazy and can be recursive.
    """

    def evaluate_with(*new_parameters: Any) -> Any:
        replacements = {parameter.__name__: CellType(parameter) for parameter in new_parameters}
        cells = zip(evaluate.__code__.co_freevars, evaluate.__closure__ or (), strict=True)
        closure = tuple(replacements.get(free_name, cell) for free_name, cell in cells)
        return FunctionType(evaluate.__code__, evaluate.__globals__, closure=closure)(1)

    declarations = []
    for index, parameter in enumerate(parameters):
        prefix = {typing.ParamSpec: "**", typing.TypeVarTuple: "*"}.get(type(parameter), "")
        bound = f": _parameters[{index}].__bound__" if getattr(parameter, "__bound__", None) and not prefix else ""
        default = f" = _parameters[{index}].__default__" if parameter.has_default() else ""
        declarations.append(f"{prefix}{parameter.__name__}{bound}{default}")
    names = ", ".join(parameter.__name__ for parameter in parameters)
    namespace = {"__name__": module_name, "_parameters": parameters, "_evaluate": evaluate_with}
    exec(f"type {name}{f'[{", ".join(declarations)}]' if parameters else ''} = _evaluate({names})", namespace)
    return namespace[name]


# Values.


def create_function(
    marshalled: bytes,
    namespace_token: Token | None,
    module_name: str | None,
    closure: tuple[CellType, ...] | None,
    required_keys: tuple[Key, ...],
) -> FunctionType:
    """Without a `namespace_token`, the function gets empty globals that are named `module_name`."""
    if required_keys:
        scope.active.require(required_keys)
    namespace = scope.active.resolve(namespace_token) if namespace_token else create_namespace(module_name)
    return FunctionType(bytecode.load_code(marshalled), namespace, closure=closure)


def write_function(function: FunctionType, state: tuple[tuple[Any, ...], tuple[Any, ...]]) -> None:
    slots.write_function_code(function, (function.__code__, *state[0]))
    slots.write_function_attributes(function, state[1])


def write_cell(cell: CellType, state: tuple[object]) -> None:
    slots.write_cell(cell, state[0])


def write_property(descriptor: property, state: tuple[tuple[Any, ...], dict[str, Any]]) -> None:
    property.__init__(descriptor, *state[0])
    vars(descriptor).update(state[1])


def create_forward_reference(expression: str, keywords: dict[str, Any]) -> Any:
    return annotationlib.ForwardRef(expression, **keywords)


def create_lock(is_reentrant: bool) -> object:
    return threading.RLock() if is_reentrant else threading.Lock()


def open_mapped_array(path: str, file_size: int, modified_at: int, keywords: dict[str, Any]) -> Any:
    """Map `path` read-only with `keywords`. Raise ValueError unless it matches `file_size` and `modified_at`."""
    status = os.stat(path)
    if (status.st_size, int(status.st_mtime)) != (file_size, modified_at):
        raise ValueError(f"{path} on the worker differs in size or modification time from the client's file")
    return numpy.memmap(path, mode="r", **keywords)


def create_tensor(array: Any, dtype: Any, is_parameter: bool, requires_grad: bool) -> Any:
    tensor = torch.from_numpy(array).view(dtype)
    if array.nbytes <= MAX_COPIED_TENSOR_BYTES:
        tensor = tensor.clone()
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor.requires_grad_(requires_grad)


def write_array(array: Any, state: tuple[Any, dict[str, Any]]) -> None:
    array.__setstate__(state[0])
    if state[1]:
        vars(array).update(state[1])


def write_tensor(tensor: Any, state: tuple[dict[str, Any], Any, list[Any]]) -> None:
    attributes, tensor.grad, hooks = state
    vars(tensor).update(attributes)
    for hook in hooks:
        tensor.register_hook(hook)

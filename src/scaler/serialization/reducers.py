"""Reducers for the library types that `pickle` refuses, or would copy although they belong to their process."""

import copyreg
import functools
import gc
import operator
import os
import sys
import threading
import types
import weakref
from collections.abc import Callable
from contextlib import suppress
from enum import Enum
from typing import Any

import cloudpickle

from scaler.serialization import arrays, reconstructors, slots, tables
from scaler.serialization.bytecode import get_usage
from scaler.serialization.classes import is_immutable_type
from scaler.serialization.modules import ModuleKind, get_module_kind, get_namespace
from scaler.serialization.random_streams import find_global_generator, get_generator_family
from scaler.serialization.reachability import describe_lazy_import

type Reducer = Callable[[Any], Any]

_UNNAMED_TYPES = {id(cls): name for name, cls in vars(types).items() if type(cls) is type}


def reduce_unnamed_type(cls: type) -> Any:
    """Reduce `cls`, a library type that its module has no name for, such as the type of functions or a ctypes array."""
    if name := _UNNAMED_TYPES.get(id(cls)):
        return reconstructors.get_library_attribute, ("types", name)
    if (metadata := vars(cls).get("__pydantic_generic_metadata__")) and metadata["origin"]:
        return operator.getitem, (metadata["origin"], metadata["args"])
    if type(cls).__name__ == "JitClassType" and get_module_kind(cls.__base__.__module__) is ModuleKind.SCRIPT:
        fields = list(vars(cls)["class_type"].struct.items())
        return sys.modules["numba.experimental"].jitclass, (cls.__base__, fields)
    if (ctypes := sys.modules.get("ctypes")) and "__firstlineno__" not in vars(cls):
        if issubclass(cls, ctypes.Array):
            return operator.mul, (vars(cls)["_type_"], vars(cls)["_length_"])
        if type(cls).__name__ == "PyCPointerType":
            return ctypes.POINTER, (vars(cls)["_type_"],)
    if vars(cls).get("__ctype_be__") is cls and vars(cls)["__ctype_le__"] is not cls:
        return getattr, (vars(cls)["__ctype_le__"], "__ctype_be__")
    return NotImplemented


def find_reducer(cls: type) -> Reducer | None:
    """Return the reducer for instances of `cls`, or None if they pickle themselves."""
    if reducer := _REDUCERS.get(cls) or _REDUCERS_BY_NAME.get((cls.__module__, cls.__name__)):
        return reducer
    if get_generator_family(cls):
        return _reduce_generator
    if tables.is_column_type(cls):
        return tables.reduce_column
    if arrays.is_array_subclass(cls):
        return arrays.reduce_array_subclass
    if issubclass(cls, property):
        return _reduce_property
    return _CLOUDPICKLE_REDUCERS.get(cls) or _find_singleton_reducer(cls)


def find_slot_reducer(cls: type) -> Reducer | None:
    """Return the reducer that applies to `cls` within the value of a slot, if that differs."""
    if issubclass(cls, threading.local):
        return _reduce_thread_local
    if type(cls.__new__) is types.FunctionType and not any(map(is_immutable_type, cls.__mro__[:-1])):
        return _reduce_without_new
    return _SLOT_REDUCERS_BY_NAME.get((cls.__module__, cls.__name__))


def reduce_cell(content: object) -> Any:
    """The content is set after the cell is created, since it may refer back to the cell."""
    return types.CellType, (), (content,), None, None, reconstructors.write_cell


def _reduce_method(method: types.MethodType) -> Any:
    """Reduce `method` by name if possible: a compiled or anonymous function is reachable only through its class."""
    owner, name = method.__self__, getattr(method.__func__, "__name__", "")
    for cls in (owner if isinstance(owner, type) else type(owner)).__mro__:
        if name in vars(cls):
            attribute = vars(cls)[name]
            if isinstance(owner, type) and type(attribute) is classmethod and attribute.__func__ is method.__func__:
                return getattr, (owner, name)
            if attribute is method.__func__ and name not in getattr(owner, "__dict__", ()):
                return getattr, (owner, name)
            break
    return types.MethodType, (method.__func__, owner)


def _reduce_generator(generator: object) -> Any:
    path = find_global_generator(generator)
    return (reconstructors.get_library_attribute, path) if path else NotImplemented


def _reduce_property(descriptor: property) -> Any:
    accessors = descriptor.fget, descriptor.fset, descriptor.fdel, descriptor.__doc__
    if type(descriptor) is property:
        return property, accessors
    return (
        property.__new__,
        (type(descriptor),),
        (accessors, vars(descriptor)),
        None,
        None,
        reconstructors.write_property,
    )


def _reduce_forward_reference(reference: Any) -> Any:
    """Reduce `reference` without its globals, which are the whole namespace of a module."""
    owner = reference.__owner__
    keywords = {
        "module": reference.__forward_module__,
        "is_class": reference.__forward_is_class__,
        "owner": owner if isinstance(owner, type) else None,
    }
    return reconstructors.create_forward_reference, (reference.__forward_arg__, keywords)


def _reduce_thread_local(local: threading.local) -> Any:
    """Reduce `local` to the picklable attributes that the submitting thread sees."""
    attributes = {}
    for name, value in vars(local).items():
        with suppress(Exception):
            cloudpickle.dumps(value)
            attributes[name] = value
    return type(local), (), attributes


def _reduce_without_new(obj: object) -> Any:
    """Reduce `obj` without its class's `__new__`, which may read the slot being loaded, as a singleton's does."""
    if issubclass(type(obj), Enum) or type(obj) in copyreg.dispatch_table:
        return NotImplemented
    reduced: Any = obj.__reduce_ex__(5)
    is_default = reduced[0] is copyreg.__newobj__ and len(reduced[1]) == 1  # type: ignore[attr-defined]
    return (object.__new__, *reduced[1:]) if is_default else reduced


def _reduce_context_manager(manager: Any) -> Any:
    """Reduce `manager` to its function and arguments. As a decorator, it creates a new generator for each call."""
    return (type(manager), (manager.func, manager.args, manager.kwds)) if hasattr(manager, "func") else NotImplemented


def _reduce_constraints(meta: Any) -> Any:
    cls: type = type(meta)
    return functools.partial(cls, **dict(meta.__rich_repr__())), ()


def _reduce_environment(environment: object) -> Any:
    return reconstructors.get_library_attribute, ("os", "environ" if environment is os.environ else "environb")


def _find_singleton_reducer(cls: type) -> Reducer | None:
    """Return a reducer by reference if `cls` is a library's stateless sentinel type, to preserve identity."""
    if not isinstance(cls.__module__, str) or get_module_kind(cls.__module__) is not ModuleKind.LIBRARY:
        return None
    if "__reduce_ex__" in vars(cls) or "__reduce__" in vars(cls):
        return None
    if cls.__bases__ != (object,) or cls.__basicsize__ > object.__basicsize__:
        return None
    namespace = get_namespace(sys.modules.get(cls.__module__))
    names = {id(value): name for name, value in namespace.copy().items() if type(value) is cls}

    def reduce_singleton(obj: object) -> Any:
        is_marker = id(obj) in names and namespace.get(names[id(obj)]) is obj and not getattr(obj, "__dict__", None)
        return (reconstructors.get_library_attribute, (cls.__module__, names[id(obj)])) if is_marker else NotImplemented

    return reduce_singleton if names else None


# For open files, dictionary views, loggers, descriptors and modules that were never imported.
_CLOUDPICKLE_REDUCERS: dict[type, Reducer] = cloudpickle.Pickler.dispatch_table.maps[0]

_REDUCERS: dict[type, Reducer] = {
    types.CellType: lambda cell: reduce_cell(slots.read_cell(cell)),
    types.CodeType: lambda code: (reconstructors.load_code, (get_usage(code).marshalled,)),
    types.LazyImportType: lambda lazy_import: (reconstructors.create_lazy_import, describe_lazy_import(lazy_import)),
    types.MappingProxyType: lambda proxy: (types.MappingProxyType, tuple(gc.get_referents(proxy))),
    types.MethodType: _reduce_method,
    functools.partialmethod: _reduce_without_new,
    weakref.ReferenceType: lambda reference: (weakref.ref, (set() if reference() is None else reference(),)),
    weakref.WeakKeyDictionary: lambda mapping: (weakref.WeakKeyDictionary, (), None, None, iter(list(mapping.items()))),
    weakref.WeakValueDictionary: lambda mapping: (type(mapping), (), None, None, iter(list(mapping.items()))),
    type(os.environ): _reduce_environment,
}
_REDUCERS_BY_NAME: dict[tuple[str, str], Reducer] = {
    ("annotationlib", "ForwardRef"): _reduce_forward_reference,
    ("contextlib", "_GeneratorContextManager"): _reduce_context_manager,
    ("contextlib", "_AsyncGeneratorContextManager"): _reduce_context_manager,
    ("msgspec", "Meta"): _reduce_constraints,
    ("pydantic._internal._namespace_utils", "NsResolver"): lambda resolver: (type(resolver), ()),  # holds all globals
    ("_struct", "Struct"): lambda compiled: (type(compiled), (compiled.format,)),
    ("pydantic._internal._config", "ConfigWrapper"): lambda wrapper: (type(wrapper), (wrapper.config_dict,)),
    ("numpy", "ndarray"): arrays.reduce_array,
    ("torch", "Tensor"): arrays.reduce_tensor,
    ("torch.nn.parameter", "Parameter"): arrays.reduce_tensor,
}
# A lock among the globals guards the state of one process, so each process gets its own.
_SLOT_REDUCERS_BY_NAME: dict[tuple[str, str], Reducer] = {
    ("_thread", "lock"): lambda _: (reconstructors.create_lock, (False,)),
    ("_thread", "RLock"): lambda _: (reconstructors.create_lock, (True,)),
    ("numpy", "memmap"): arrays.reduce_mapped_global,
}

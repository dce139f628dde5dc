"""The pickler. It refers to the user's definitions by their tokens, and records which of them a payload needs."""

import copyreg
import importlib
import pickle
import sys
import weakref
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from enum import Enum
from functools import partial
from operator import itemgetter
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from scaler.protocol.values import INLINE_LIMIT_BYTES
from scaler.serialization import reconstructors, reducers, scope, slots
from scaler.serialization.bytecode import get_usage
from scaler.serialization.classes import is_immutable_type
from scaler.serialization.context import ALL_GLOBALS, DEFINITION, EMBEDDED_SUFFIX, Token
from scaler.serialization.definitions import CONSTANT_TYPES, describe_constant, find_definition_path, format_name
from scaler.serialization.exceptions import reduce_exception
from scaler.serialization.modules import ModuleKind, get_module_kind, get_namespace, is_user_module
from scaler.serialization.paths import CachedFunction, find_path, is_importable
from scaler.serialization.payloads import Payload, build_table_payload, copy_to_writable, join_chunks, load
from scaler.serialization.reachability import Dependencies, add_function_dependencies, uses_only_builtins
from scaler.serialization.references import Referable, reference_context, resolve_reference
from scaler.serialization.registry import is_client_token
from scaler.serialization.scope import Alias
from scaler.serialization.snapshot import Mutability, Snapshot, get_mutability
from scaler.storage.interface import Bytes

_MAX_REUSED_MEMO_BYTES = 2**14  # a memo never shrinks, and clearing a large one is slow
_IMPLICIT_CELL_NAMES = frozenset({"__class__", "__classdict__", "__conditional_annotations__"})

RECONSTRUCTORS = frozenset(
    {resolve_reference, *(value for value in vars(reconstructors).values() if type(value) is FunctionType)}
)

_dump = pickle.Pickler.dump
# The types whose instances need nothing from this module, by id, since a WeakSet is slow to query.
_ordinary_types: dict[int, weakref.ref[type]] = {}


class Pickler(pickle.Pickler):
    """Is reused for many objects, since creating a pickler costs more than pickling a few numbers.

    A payload that `is_self_contained` embeds the definitions that its reader may lack, as a task's result must.
    """

    def __init__(self, *, is_self_contained: bool = False) -> None:
        self.is_self_contained = is_self_contained
        # These describe the last payload.
        self.dependencies: Dependencies = {}
        self.snapshot = Snapshot()  # of what `dependencies` was derived from
        self._copied_function_ids: set[int] = set()
        self._referenced_ids: set[int] = set()
        self._has_records = False
        self._has_large_memo = False
        self._chunks: list[Bytes] = []
        self._buffers: list[memoryview] = []
        super().__init__(
            SimpleNamespace(write=self._chunks.append), 5, buffer_callback=partial(_keep_in_band, self._buffers)
        )

    def dump_payload(self, obj: object, dump_preamble: Callable[[Dependencies], bytes] | None = None) -> Payload:
        """Pickle `obj`, after what `dump_preamble` makes of its dependencies. Call `reset` before the next object."""
        _dump(self, obj)
        chunks = self._chunks
        if dump_preamble and self.dependencies:
            chunks[0] = dump_preamble(self.dependencies) + chunks[0]
        if len(chunks) == 1 and not self._buffers:
            payload: Any = chunks.pop()
            if len(payload) > _MAX_REUSED_MEMO_BYTES:
                self._has_large_memo = self._has_records = True
            return payload  # type: ignore[no-any-return]
        self._has_large_memo = self._has_records = True
        return build_table_payload(chunks, self._buffers) if self._buffers else list(chunks)

    def dump_with_aliases(self, obj: object, aliases: Mapping[int, Alias]) -> Payload:
        """Pickle `obj` again, with an alias in place of each object whose id is in `aliases`."""
        self.reset()
        self._has_records = True
        self.persistent_id = lambda part: aliases.get(id(part))  # type: ignore[method-assign]
        try:
            _dump(self, obj)
        finally:
            del self.persistent_id
        return build_table_payload(self._chunks, self._buffers)

    def reset(self) -> None:
        if not self._has_records:
            return self.clear_memo()
        if self._has_large_memo:
            self.memo = {}
        self.clear_memo()
        self._chunks.clear()
        self._buffers.clear()
        self.dependencies, self._copied_function_ids, self._referenced_ids = {}, set(), set()
        self.snapshot = Snapshot()
        self._has_records = self._has_large_memo = False
        return None

    def find_mutable_objects(self) -> dict[int, tuple[int, Any]]:
        """Map the id of each mutable object that the last payload copied to its index in the memo, and itself."""
        memo: dict[int, tuple[int, Any]] = self.memo.copy()
        types = {type(obj) for _, obj in memo.values()}
        mutable_types = {
            cls for cls in types if cls is not FunctionType and get_mutability(cls) is not Mutability.CONSTANT
        }
        found = {key: entry for key, entry in memo.items() if type(entry[1]) in mutable_types} if mutable_types else {}
        found.update((key, memo[key]) for key in self._copied_function_ids & memo.keys())
        for key in self._referenced_ids:
            found.pop(key, None)
        return found

    def list_mutable_objects(self) -> list[Any]:
        """Return the mutable objects that the last payload copied, in the order of its memo."""
        return [obj for _, obj in sorted(self.find_mutable_objects().values(), key=itemgetter(0))]

    def get_namespace_token(self, namespace: dict[str, Any]) -> Token:
        """Return the token of `namespace`, a function's globals."""
        module_name = _get_module_name(namespace)
        if module_name and get_module_kind(module_name) is ModuleKind.LIBRARY:
            return module_name
        if module_name:
            token = module_name + EMBEDDED_SUFFIX if self.is_self_contained else module_name
        else:
            token = self._get_token(namespace, ":namespace")
        self._add_dependency(token, DEFINITION, namespace)
        return token

    def reducer_override(self, obj: Any) -> Any:
        """Reduce `obj`. pickle calls this for every object that is not of a basic type, so common cases come first."""
        cls = type(obj)
        if id(cls) in _ordinary_types and cls not in copyreg.dispatch_table:
            reduced = obj.__reduce_ex__(5)
        elif cls is FunctionType and obj in RECONSTRUCTORS:
            return obj.__name__
        elif issubclass(cls, Referable):
            return obj.__reduce__()
        elif cls is FunctionType or cls is CachedFunction:
            return self._reduce_function(obj)
        elif issubclass(cls, type):
            return self._reduce_class(obj)
        elif (reduced := self._reduce_instance(obj)) is NotImplemented:
            reduced = reducer(obj) if (reducer := copyreg.dispatch_table.get(cls)) else obj.__reduce_ex__(5)
        if type(reduced) is str or reduced[0] is reconstructors.get_library_attribute:
            self._has_records = True
            self._referenced_ids.add(id(obj))
        return reduced

    def _reduce_instance(self, obj: Any) -> Any:
        cls = type(obj)
        if issubclass(cls, BaseException):
            return reduce_exception(obj, _is_transferable)
        if _is_imported_module(obj):
            return self._reduce_module(obj)
        if cls in CONSTANT_TYPES or cls is ContextVar:
            return self._reduce_constant(obj)
        if issubclass(cls, Enum) and cls.__members__.get(obj.name) is obj and not self._is_named(cls):
            return self._reduce_definition(obj)
        if reducer := reducers.find_reducer(cls):
            return reducer(obj)
        if not (issubclass(cls, Enum | ModuleType) or reducers.find_slot_reducer(cls)):
            _ordinary_types[id(cls)] = weakref.ref(cls, partial(_ordinary_types.pop, id(cls)))
        return NotImplemented

    def _is_named(self, obj: Any) -> bool:
        """Return whether the reader imports the function or class `obj` by its name."""
        if type(module_name := getattr(obj, "__module__", None)) is not str:
            return False
        kind = get_module_kind(module_name)
        if kind is ModuleKind.SOURCE and self.is_self_contained:
            return not self._is_known_to_reader(obj) and is_importable(obj)
        return kind is ModuleKind.LIBRARY and is_importable(obj)

    def _is_known_to_reader(self, definition: Any) -> bool:
        """Return whether the reader of the payload already has `definition`.

        The client passes the classes of a task's context on to every task that reads its result.
        """
        cls = type(definition) if isinstance(definition, Enum) else definition
        token = scope.active.registry.get_token(cls) if isinstance(cls, type) else None
        return token is not None and is_client_token(token) and scope.active.is_in_context(token)

    def _reduce_class(self, cls: type) -> Any:
        if self._is_named(cls):
            return cls.__qualname__
        if (reduced := reducers.reduce_unnamed_type(cls)) is not NotImplemented or is_immutable_type(cls):
            return reduced
        return self._reduce_definition(cls)

    def _reduce_function(self, function: Any) -> Any:
        if self._is_named(function):
            return function.__qualname__
        registry = scope.active.registry
        if type(function) is CachedFunction:
            # Even an anonymous one is a definition, so that its cache outlives a task.
            if type(wrapped := function.__wrapped__) is FunctionType and not self._is_named(wrapped):
                self._get_token(wrapped)
        elif not registry.get_token(function) and not (
            find_path(function) and get_module_kind(function.__module__) is not ModuleKind.LIBRARY
        ):
            return self._reduce_anonymous_function(function)
        return self._reduce_definition(function)

    def _reduce_definition(self, definition: Any) -> Any:
        token = self._get_token(definition)
        if not (self.is_self_contained and self._is_known_to_reader(definition)):
            self._add_dependency(token, DEFINITION, definition)
        return reconstructors.resolve_token, (token,)

    def _reduce_constant(self, constant: Any) -> Any:
        path = find_definition_path(constant)
        kind = path and get_module_kind(path[0])
        if path and (kind is ModuleKind.LIBRARY or (kind is ModuleKind.SOURCE and self.is_self_contained)):
            return reconstructors.get_library_attribute, path[:2]
        if type(constant) is ContextVar:
            return self._reduce_definition(constant)
        token = self._get_token(constant, format_name(constant, path))
        factory, arguments = describe_constant(constant)
        if kind is not ModuleKind.SOURCE:
            path = None
        elif path:
            self._add_dependency(path[0], DEFINITION, get_namespace(sys.modules[path[0]]))
        return reconstructors.resolve_constant, (token, path, factory, *arguments)

    def _reduce_module(self, module: ModuleType) -> Any:
        module_name, namespace = get_namespace(module)["__name__"], get_namespace(module)
        if self.is_self_contained or not is_user_module(module):
            return importlib.import_module, (module_name,)
        self._add_dependency(module_name, DEFINITION, namespace)
        self._add_dependency(module_name, ALL_GLOBALS, namespace)
        return reconstructors.get_user_module, (module_name, True)

    def _reduce_anonymous_function(self, function: FunctionType) -> Any:
        self._has_records = True
        self._copied_function_ids.add(id(function))
        namespace_token = None if self._can_omit_globals(function) else self.get_namespace_token(function.__globals__)
        dependencies = self._find_dependencies(function, namespace_token)
        closure: Any = function.__closure__ and tuple(
            _ImplicitCell(content) if name in _IMPLICIT_CELL_NAMES else cell
            for name, cell, content in zip(
                function.__code__.co_freevars, function.__closure__, read_closure(function), strict=True
            )
        )
        marshalled = get_usage(function.__code__).marshalled
        module_name = function.__globals__.get("__name__")
        arguments = marshalled, namespace_token, module_name, closure, self._list_required_keys(dependencies)
        state = slots.read_function_code(function)[1:], slots.read_function_attributes(function)
        return reconstructors.create_function, arguments, state, None, None, reconstructors.write_function

    def _can_omit_globals(self, function: FunctionType) -> bool:
        """Return whether `function` can be sent without its globals, so that its reader need not import its module."""
        return uses_only_builtins(function, self.snapshot)

    def _find_dependencies(self, function: FunctionType, namespace_token: Token | None) -> Dependencies:
        dependencies: Dependencies = {}
        if namespace_token is None or (namespace_token, DEFINITION) in self.dependencies:  # or else a library has them
            add_function_dependencies(function, namespace_token, dependencies, self.snapshot)
        if self.is_self_contained:  # the reader imports the other modules
            dependencies = {key: owner for key, owner in dependencies.items() if key[0] == namespace_token}
        self.dependencies |= dependencies
        return dependencies

    def _list_required_keys(self, dependencies: Dependencies) -> tuple[Any, ...]:
        return tuple(dependencies)

    def _get_token(self, definition: object, name: str = "") -> Token:
        registry = scope.active.registry
        return registry.get_token(definition) or registry.register(
            definition, name or format_name(definition, find_definition_path(definition))
        )

    def _add_dependency(self, token: Token, name: str, owner: object) -> None:
        self._has_records = True
        self.dependencies[token, name] = owner


class SlotPickler(Pickler):
    """Pickles the values of slots. With `is_read_only` it registers no definition, and serves only for digests."""

    def __init__(self, *, is_self_contained: bool = False, is_read_only: bool = False) -> None:
        super().__init__(is_self_contained=is_self_contained)
        self._is_read_only = is_read_only
        self._own_cells: dict[int, tuple[FunctionType, int]] = {}

    def dump_slots(self, owners_and_names: list[tuple[Any, str]]) -> Payload:
        """Pickle a tuple of the current values of the slots in `owners_and_names`."""
        return self.dump_payload(tuple([self._read_slot(owner, name) for owner, name in owners_and_names]))

    def _read_slot(self, owner: Any, name: str) -> Any:
        value = slots.read_slot(owner, name)
        if type(owner) is FunctionType and name == slots.CODE_SLOT:
            self._find_dependencies(owner, self.get_namespace_token(owner.__globals__))
        elif type(owner) is FunctionType:
            self._own_cells |= {id(cell): (owner, index) for index, cell in enumerate(owner.__closure__ or ())}
            return *slots.read_function_attributes(owner), *read_closure(owner)
        elif type(owner) is dict and _is_imported_module(value):
            # The functions that use this global have named the attributes that they need.
            if not is_user_module(value) or self.is_self_contained:
                return DeferredCall(reconstructors.import_or_defer, value.__name__)
            self._add_dependency(value.__name__, DEFINITION, get_namespace(value))
            return DeferredCall(reconstructors.get_user_module, value.__name__, False)
        return value

    def _reduce_instance(self, obj: Any) -> Any:
        if type(obj) is CellType and id(obj) in self._own_cells:
            self._referenced_ids.add(id(obj))
            return reconstructors.get_cell, self._own_cells[id(obj)]
        if type(obj) is MethodType and type(obj.__func__) is FunctionType:  # its class may not have its slots yet
            return MethodType, (obj.__func__, obj.__self__)
        if (reduced := super()._reduce_instance(obj)) is NotImplemented and (
            reducer := reducers.find_slot_reducer(type(obj))
        ):
            return reducer(obj)
        return reduced

    def _can_omit_globals(self, function: FunctionType) -> bool:
        return False

    def _list_required_keys(self, dependencies: Dependencies) -> tuple[Any, ...]:
        return ()  # the slot's entry lists them

    def _get_token(self, definition: object, name: str = "") -> Token:
        if not self._is_read_only:
            return super()._get_token(definition, name)
        return scope.active.registry.get_token(definition) or format_name(definition, find_definition_path(definition))


def read_closure(function: FunctionType) -> list[Any]:
    """Return the contents of the cells of `function`. Of a class's namespace, only what the function names."""
    contents = list(map(slots.read_cell, function.__closure__ or ()))
    for index, name in enumerate(function.__code__.co_freevars):
        if name == "__classdict__" and contents[index] is not slots.ABSENT:
            used_names = get_usage(function.__code__).names.union(function.__code__.co_freevars)
            contents[index] = {key: value for key, value in contents[index].items() if key in used_names}
    return contents


class DeferredCall(Referable):
    """Is unpickled as the result of `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._reduced


class _ImplicitCell(Referable):
    """A cell that the compiler shares among the methods of a class. Nothing rebinds it, so each gets a copy."""

    def __init__(self, content: object) -> None:
        self._content = content

    def __reduce__(self) -> Any:
        return reducers.reduce_cell(self._content)


def _is_imported_module(obj: object) -> bool:
    return issubclass(type(obj), ModuleType) and sys.modules.get(get_namespace(obj).get("__name__", "")) is obj


def _get_module_name(namespace: dict[str, Any]) -> str | None:
    module_name = namespace.get("__name__")
    is_module = type(module_name) is str and get_namespace(sys.modules.get(module_name)) is namespace
    return module_name if is_module else None


def _keep_in_band(buffers: list[memoryview], buffer: pickle.PickleBuffer) -> bool:
    """Return True for a small `buffer`, and add a large one to `buffers`."""
    raw = buffer.raw()
    if len(raw) <= INLINE_LIMIT_BYTES:
        return True
    buffers.append(raw)
    return False


def _is_transferable(obj: object) -> bool:
    """Return whether `obj` survives a round trip."""
    outer_collector, reference_context.collector = reference_context.collector, None
    try:
        load(copy_to_writable(join_chunks(Pickler().dump_payload(obj))))
    except Exception:
        return False
    finally:
        reference_context.collector = outer_collector
    return True

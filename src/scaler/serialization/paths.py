"""Finds where a module has an object, and the object that a module has there."""

import sys
from collections.abc import Iterator
from enum import EnumType
from functools import cached_property, lru_cache
from types import FunctionType
from typing import Any

from scaler.serialization.context import Path
from scaler.serialization.modules import ModuleKind, get_module_kind, get_namespace

MAX_DECORATOR_DEPTH = 8

CachedFunction = type(lru_cache(id))


def is_importable(obj: Any) -> bool:
    """Return whether `pickle` finds the function or class `obj` by its name."""
    try:
        found = sys.modules[obj.__module__]
        for name in obj.__qualname__.split("."):
            found = getattr(found, name)
    except KeyError, AttributeError, TypeError:
        return False
    return found is obj


def find_path(obj: Any) -> Path | None:
    """Return the path of `obj`, a function or class that may be wrapped by decorators."""
    module_name, qualified_name = getattr(obj, "__module__", None), getattr(obj, "__qualname__", None)
    if type(module_name) is str and type(qualified_name) is str:
        for depth, candidate in enumerate(_unwrap_all(_resolve_qualified_name(module_name, qualified_name))):
            if candidate is obj:
                return module_name, qualified_name, depth
    return None


def resolve_path(path: Path) -> Any:
    """Return the object at `path` in a module that has been imported, or None."""
    module_name, qualified_name, depth = path
    layers = list(_unwrap_all(_resolve_qualified_name(module_name, qualified_name)))
    return layers[depth] if depth < len(layers) else None


def list_definitions(namespace: dict[str, Any], module_name: str) -> Iterator[Any]:
    """Yield the classes and functions that the module `module_name` defines in `namespace`, and their members."""
    for name, value in list(namespace.items()):
        for layer in _unwrap_all(value):
            is_definition = type(layer) is FunctionType or issubclass(type(layer), type)
            if is_definition and layer.__module__ == module_name and layer.__name__ == name and find_path(layer):
                yield layer
                if type(layer) is not FunctionType:
                    yield from list_definitions({**vars(layer), name: None}, module_name)


def unwrap(decorated: object) -> Any:
    """Return what a decorator has wrapped in `decorated`, or None. No code of the user's is run."""
    cls = type(decorated)
    if issubclass(cls, classmethod | staticmethod):
        return decorated.__func__  # type: ignore[attr-defined]
    if issubclass(cls, property):
        return decorated.fget  # type: ignore[attr-defined]
    if issubclass(cls, type) or not cls.__dictoffset__:
        return None
    try:
        attributes = object.__getattribute__(decorated, "__dict__")
    except AttributeError, TypeError:
        return None
    return attributes.get("func" if issubclass(cls, cached_property) else "__wrapped__")


class _GlobalIndex:
    """The globals of all modules that have one of a few types, which do not record where they are defined."""

    def __init__(self) -> None:
        self._module_count = 0
        self._user_module_names: list[str] = []
        self._library_paths: dict[tuple[type, int], Path] = {}
        self._indexed_types: set[type] = set()

    def find_path(self, obj: object) -> Path | None:
        """Return the path of a global that is `obj`. A library's takes precedence over one of the user's."""
        cls = type(obj)
        if self._module_count != len(sys.modules):
            self._module_count, self._indexed_types, self._library_paths = len(sys.modules), set(), {}
            self._user_module_names = [name for name in list(sys.modules) if get_module_kind(name) is ModuleKind.SOURCE]
        if cls not in self._indexed_types:
            names = [name for name in list(sys.modules) if get_module_kind(name) is ModuleKind.LIBRARY]
            self._library_paths |= {(cls, id(value)): path for path, value in reversed(_list_globals(names, cls))}
            self._indexed_types.add(cls)
        if (path := self._library_paths.get((cls, id(obj)))) and resolve_path(path) is obj:
            return path
        return next((path for path, value in _list_globals(self._user_module_names, cls) if value is obj), None)


find_global_path = _GlobalIndex().find_path


def _list_globals(module_names: list[str], cls: type) -> list[tuple[Path, object]]:
    return [
        ((module_name, name, 0), value)
        for module_name in module_names
        if module_name != "builtins"  # an interactive interpreter keeps its last result there
        for name, value in get_namespace(sys.modules.get(module_name)).copy().items()
        if type(value) is cls
    ]


def _resolve_qualified_name(module_name: str, qualified_name: str) -> Any:
    first_name, *other_names = qualified_name.split(".")
    found = get_namespace(sys.modules.get(module_name)).get(first_name)
    for name in other_names:
        if not issubclass(type(found), type):
            return None
        members = vars(found).get("_member_map_", {}) if isinstance(found, EnumType) else {}
        found = members[name] if name in members else vars(found).get(name)
    return found


def _unwrap_all(decorated: object) -> Iterator[Any]:
    for _ in range(MAX_DECORATOR_DEPTH):
        if decorated is None:
            return
        yield decorated
        decorated = unwrap(decorated)

"""The change detector: proves that objects would pickle as they did before, because every part is the same object."""

import copyreg
import sys
from abc import get_cache_token
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable
from enum import Enum, auto
from functools import cached_property, partial, partialmethod
from gc import get_referents
from itertools import chain, repeat
from operator import is_
from types import CellType, FunctionType, MappingProxyType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from scaler.serialization.classes import is_immutable_type
from scaler.serialization.library_extensions import class_dictionaries
from scaler.serialization.references import Referable
from scaler.serialization.type_cache import cache_by_type

# Types whose instances never change, or are pickled by reference. "*" stands for every type of the module.
_CONSTANT_TYPE_NAMES = {
    "builtins": "NoneType bool int float complex str bytes range slice code ellipsis NotImplementedType tuple object "
    "frozenset frozendict sentinel lazy_import builtin_function_or_method getset_descriptor member_descriptor "
    "method_descriptor wrapper_descriptor classmethod_descriptor method-wrapper",
    "_contextvars": "ContextVar",
    "_struct": "Struct",
    "annotationlib": "ForwardRef",
    "collections": "_tuplegetter",
    "datetime": "*",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "functools": "_lru_cache_wrapper",
    "logging": "Logger RootLogger",
    "numpy": "ufunc _ArrayFunctionDispatcher",
    "numpy.dtypes": "*",
    "pathlib": "*",
    "re": "Pattern",
    "torch": "dtype device Size",
    "types": "GenericAlias",
    "typing": "*",
    "uuid": "UUID",
    "zoneinfo": "ZoneInfo",
}
_CONSTANT_TYPES = {(module, name) for module, names in _CONSTANT_TYPE_NAMES.items() for name in names.split()}
# Their reducers pickle only objects that `gc.get_referents` returns.
_TRANSPARENT_TYPES = frozenset(
    {list, set, dict, deque, defaultdict, OrderedDict, SimpleNamespace, MappingProxyType, CellType, FunctionType}
    | {MethodType, partial, partialmethod, property, cached_property, classmethod, staticmethod}
)
_PICKLE_HOOKS = "__reduce_ex__", "__reduce__", "__getstate__", "__getnewargs__", "__getnewargs_ex__"
_ALWAYS_UNSET = repeat(object())
_SEPARATOR = (object(),)


class Mutability(Enum):
    CONSTANT = auto()
    TRANSPARENT = auto()  # every change replaces, adds or removes a reference
    OPAQUE = auto()  # can change invisibly, as an array does


@cache_by_type
def get_mutability(cls: type) -> Mutability:
    if cls in _TRANSPARENT_TYPES:
        return Mutability.TRANSPARENT
    is_numpy_scalar = any(base.__name__ in ("number", "bool") and base.__module__ == "numpy" for base in cls.__mro__)
    if (
        not _CONSTANT_TYPES.isdisjoint([(cls.__module__, cls.__name__), (cls.__module__, "*")])
        or issubclass(cls, type | ModuleType | Enum | Referable)
        or (issubclass(cls, tuple) and not cls.__dictoffset__)
        or is_numpy_scalar
    ):
        return Mutability.CONSTANT
    has_hook = any(getattr(cls, name, None) is not getattr(object, name, None) for name in _PICKLE_HOOKS)
    # A type of the standard library or of an extension keeps state outside its attributes.
    is_native = any(base not in (object, dict, list) and is_immutable_type(base) for base in cls.__mro__)
    return Mutability.OPAQUE if has_hook or is_native or cls in copyreg.dispatch_table else Mutability.TRANSPARENT


def is_transparent_builtin(cls: type) -> bool:
    return cls in _TRANSPARENT_TYPES


def _read_epoch() -> tuple[object, ...]:
    """An import, a virtual subclass, the recursion limit and an accessor are each part of some context."""
    return (
        len(sys.modules),
        get_cache_token(),
        sys.getrecursionlimit(),
        sum(map(len, class_dictionaries)) if class_dictionaries else 0,
    )


class Snapshot:
    """Watches references. Call the `watch_` methods, then `seal`, and from then on `is_current`."""

    __slots__ = ("_epoch", "_ids", "_key_sets", "_names", "_namespaces", "_objects", "_parts", "_probes", "_referrers")

    def __init__(self) -> None:
        self._namespaces: list[dict[str, Any]] = []
        self._names: list[str] = []
        self._objects: list[Any] = []
        self._key_sets: list[Any] = []  # `gc.get_referents` omits a dictionary's string keys
        self._probes: list[Callable[[], Iterable[object]]] = []
        self._parts: list[object] = []  # kept alive, so that their ids are not reused
        self._ids: list[int] | None = None  # set if some parts are not kept

    def __len__(self) -> int:
        return len(self._parts)

    def watch_name(self, namespace: dict[str, Any], name: str) -> None:
        self._namespaces.append(namespace)
        self._names.append(name)

    def watch_keys(self, namespace: dict[str, Any]) -> None:
        self._key_sets += namespace, _SEPARATOR

    def watch_call(self, probe: Callable[[], Iterable[object]]) -> None:
        self._probes.append(probe)

    def watch_objects(self, objects: Iterable[Any]) -> bool:
        """Watch the direct parts of each of the mutable `objects`. Return False if one of them is opaque."""
        for obj in objects:
            cls = type(obj)
            if get_mutability(cls) is Mutability.OPAQUE:
                return False
            self._objects.append(obj)
            if issubclass(cls, dict) and obj:
                self._key_sets.append(obj)
            if cls.__dictoffset__:
                self._objects.append(attributes := vars(obj))
                if attributes:
                    self._key_sets.append(attributes)
        return True

    def extend(self, other: Snapshot) -> None:
        """Watch all that `other` watches."""
        self._namespaces += other._namespaces
        self._names += other._names
        self._objects += other._objects
        self._key_sets += other._key_sets
        self._probes += other._probes

    def seal(self, subject: object = None, released_ids: Container[int] = ()) -> Snapshot:
        """Record the present references, and return this snapshot.

        It does not keep `subject` alive, nor the parts with `released_ids`, which the caller checks in another way.
        """
        self._objects = list({id(obj): obj for obj in self._objects if obj is not subject}.values())
        # A separator shows an item that has moved from the end of one container to the start of the next.
        self._referrers = tuple(chain.from_iterable(zip(self._objects, repeat(_SEPARATOR))))
        self._epoch = _read_epoch()
        self._parts = parts = self._read_parts(subject)
        if subject is not None or released_ids:
            self._ids = list(map(id, parts))
            self._parts = [part for part in parts if part is not subject and id(part) not in released_ids]
        return self

    def is_current(self, subject: object = None) -> bool:
        """Return whether nothing has changed since `seal(subject)`."""
        if self._epoch != _read_epoch():
            return False
        try:
            parts = self._read_parts(subject)
        except RuntimeError:  # another thread is changing a dictionary
            return False
        if self._ids is None:
            return len(parts) == len(self._parts) and all(map(is_, parts, self._parts))  # noqa: B912
        return list(map(id, parts)) == self._ids

    def _read_parts(self, subject: object) -> list[object]:
        parts = get_referents(*self._referrers) if subject is None else get_referents(subject, *self._referrers)
        if self._names:
            parts += map(dict.get, self._namespaces, self._names, _ALWAYS_UNSET)  # noqa: B912
        if self._key_sets:
            parts += chain.from_iterable(self._key_sets)
        for probe in self._probes:
            parts += probe()
        return parts

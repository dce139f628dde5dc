"""Creates an empty copy of a class. Its slots are written later, so the user's class creation hooks must not run."""

import abc
import gc
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import FunctionType
from typing import Any
lazy import annotationlib
lazy import inspect

lazy import msgspec

from scaler.serialization.library_adapter import initialize_abstract_class
from scaler.serialization.modules import ModuleKind, get_module_kind

_STRUCT_OPTIONS = (
    *("frozen", "eq", "order", "repr_omit_defaults", "gc", "weakref", "dict", "cache_hash", "array_like"),
    *("omit_defaults", "forbid_unknown_fields", "tag_field", "tag"),
)

_IMMUTABLE_TYPE_FLAG = 1 << 8
# These must be set when the class is created. All but the first two belong to ctypes.
_CREATION_NAMES = "__module__", "__slots__", "_pack_", "_layout_", "_align_", "_anonymous_", "_type_", "_length_"

_masking_lock = threading.RLock()


def describe_class(cls: type) -> tuple[Any, ...]:
    """Return the arguments of `create_class` that copy `cls`."""
    namespace = {name: vars(cls)[name] for name in _CREATION_NAMES if name in vars(cls)}
    namespace["__qualname__"] = cls.__qualname__
    keywords = _describe_struct(cls, namespace) if hasattr(type(cls), "__struct_fields__") else {}
    # An inherited metaclass is named through its base, since some cannot be imported.
    metaclass = next((index for index, base in enumerate(cls.__bases__) if type(base) is type(cls)), type(cls))
    return metaclass, cls.__name__, cls.__bases__, namespace, keywords


def create_class(
    metaclass: type | int, name: str, bases: tuple[type, ...], namespace: dict[str, Any], keywords: dict[str, Any]
) -> type:
    """Create the class `name` from `metaclass`, `bases`, `namespace` and `keywords`.

    Third-party hooks run if they accept it, since they may register it with their library.
    """
    metaclass = type(bases[metaclass]) if isinstance(metaclass, int) else metaclass
    library_metaclass = next(base for base in metaclass.__mro__ if not _is_user_class(base))
    ancestors = [ancestor for ancestor in _list_ancestors(bases) if "__init_subclass__" in vars(ancestor)]
    if any(map(_is_third_party_class, (library_metaclass, *ancestors))):
        masked = [ancestor for ancestor in ancestors if not _is_third_party_class(ancestor)]
        # A hook may need the keywords or the attributes of the original class statement.
        with suppress(Exception), _mask_subclass_hooks(masked):
            prepared = library_metaclass.__prepare__(name, bases)
            prepared.update(namespace)
            cls = _call_metaclass(library_metaclass, metaclass, name, bases, prepared, keywords)
            # These describe the empty class, and would hide the annotations in its slots.
            for cache_name in vars(cls).keys() & {"__annotations__", "__annotations_cache__"}:
                del gc.get_referents(vars(cls))[0][cache_name]
            return cls
    with _mask_subclass_hooks(ancestors):
        cls = _call_metaclass(get_native_metaclass(metaclass), metaclass, name, bases, dict(namespace), keywords)
    if isinstance(cls, abc.ABCMeta):
        initialize_abstract_class(cls)
    return cls


def is_immutable_type(cls: type) -> bool:
    """Return whether `cls` is built in or comes from an extension, so that its attributes cannot be set."""
    return bool(cls.__flags__ & _IMMUTABLE_TYPE_FLAG)


def get_native_metaclass(metaclass: type) -> Any:
    """Return the nearest base of `metaclass` that is implemented in C."""
    return next(base for base in metaclass.__mro__ if issubclass(base, type) and not _is_python_class(base))


def _call_metaclass(implementation: Any, metaclass: type, name: str, *arguments: Any) -> type:
    bases, namespace, keywords = arguments
    cls: type = implementation.__new__(metaclass, name, bases, namespace, **keywords)
    implementation.__init__(cls, name, bases, namespace)
    return cls


def _is_python_class(cls: type) -> bool:
    return "__firstlineno__" in vars(cls) or _is_user_class(cls) or FunctionType in map(type, vars(cls).values())


def _is_user_class(cls: type) -> bool:
    return get_module_kind(cls.__module__) is not ModuleKind.LIBRARY


def _is_third_party_class(cls: type) -> bool:
    return not _is_user_class(cls) and cls.__module__.partition(".")[0] not in sys.stdlib_module_names


def _list_ancestors(bases: tuple[type, ...]) -> list[type]:
    return list({id(ancestor): ancestor for base in bases for ancestor in base.__mro__}.values())


@contextmanager
def _mask_subclass_hooks(ancestors: list[type]) -> Iterator[None]:
    """Make this thread skip the `__init_subclass__` of each of `ancestors` that is not built in."""
    thread_id = threading.get_ident()

    def create_mask(ancestor: type, hook: Any) -> Any:
        def skip_hook(cls: type, /, **keywords: Any) -> None:
            is_masked = threading.get_ident() == thread_id
            (super(ancestor, cls).__init_subclass__ if is_masked else hook.__get__(None, cls))(**keywords)  # type: ignore[arg-type]

        return classmethod(skip_hook)

    with _masking_lock:
        hooks = [
            (ancestor, vars(ancestor)["__init_subclass__"]) for ancestor in ancestors if not is_immutable_type(ancestor)
        ]
        try:
            for ancestor, hook in hooks:
                set_class_attribute(ancestor, "__init_subclass__", create_mask(ancestor, hook))
            yield
        finally:
            for ancestor, hook in hooks:
                set_class_attribute(ancestor, "__init_subclass__", hook)


def set_class_attribute(cls: type, name: str, value: object) -> None:
    """Set the attribute `name` of `cls` to `value`, bypassing any `__setattr__` that its metaclass defines in
    Python.
    """
    get_native_metaclass(type(cls)).__setattr__(cls, name, value)


def _describe_struct(cls: Any, namespace: dict[str, Any]) -> dict[str, Any]:
    """Add the fields of the struct `cls` to `namespace`, and return its class keywords. Neither can be set later."""
    own_names = annotationlib.get_annotations(cls, format=annotationlib.Format.STRING)
    fields = [field for field in msgspec.structs.fields(cls) if field.name in own_names]
    namespace.pop("__slots__", None)
    namespace["__annotations__"] = {field.name: Any for field in fields}
    namespace |= {field.name: _StructField(field) for field in fields}
    parameters = inspect.signature(cls).parameters.values()
    is_keyword_only = any(
        parameter.kind is parameter.KEYWORD_ONLY for parameter in parameters if parameter.name in own_names
    )
    return {name: getattr(cls.__struct_config__, name) for name in _STRUCT_OPTIONS} | {"kw_only": is_keyword_only}


class _StructField:
    """Is unpickled as a `msgspec.field`, which cannot be pickled itself."""

    def __init__(self, field: Any) -> None:
        self._keywords = {"name": field.encode_name, "default": field.default, "default_factory": field.default_factory}

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(msgspec.field, **self._keywords), ()

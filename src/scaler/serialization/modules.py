"""Distinguishes the user's modules from installed libraries."""

import os
import sys
from enum import Enum, auto
from functools import cache
from importlib.machinery import EXTENSION_SUFFIXES, ModuleSpec
from types import ModuleType
from typing import Any
lazy import importlib.metadata

import cloudpickle

_STANDARD_LIBRARY_DIRECTORY = os.path.join(os.path.dirname(os.__file__), "")
_PACKAGE_DIRECTORY_NAMES = frozenset({"site-packages", "dist-packages"})


class ModuleKind(Enum):
    LIBRARY = auto()  # installed on the workers, and pickled by name
    SOURCE = auto()  # the user's; workers import its source
    SCRIPT = auto()  # the user's; it has no source that can be imported without side effects


class ClientModuleSpec(ModuleSpec):
    """The spec of a module that a worker creates for a client."""

    has_source = True


_kinds: dict[str, tuple[object, ModuleKind]] = {}  # by module name, with the module's spec


def get_namespace(module: object) -> dict[str, Any]:
    """Return the globals of `module` without triggering a lazy loader. Anything but a module has none."""
    return object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}


def get_loaded_spec(module_name: str) -> ModuleSpec | None:
    """Return the spec of an imported module, or None if `module_name` is not imported or is an alias."""
    spec = get_namespace(sys.modules.get(module_name)).get("__spec__")
    return spec if isinstance(spec, ModuleSpec) and spec.name == module_name != "__main__" else None


def get_module_kind(module_name: str) -> ModuleKind:
    """Classify the module that `sys.modules` has under `module_name`."""
    if module_name == "__main__" or _is_registered_by_value(module_name):
        return ModuleKind.SCRIPT
    spec = get_namespace(sys.modules.get(module_name)).get("__spec__")
    if isinstance(spec, ClientModuleSpec):
        return ModuleKind.SOURCE if spec.has_source else ModuleKind.SCRIPT
    cached = _kinds.get(module_name)
    if cached is None or cached[0] is not spec or spec is None:
        cached = _kinds[module_name] = spec, _classify_module(module_name)
    # Importing a module that is still being imported would repeat whatever it is doing, such as submitting tasks.
    if cached[1] is ModuleKind.SOURCE and getattr(spec, "_initializing", False):
        return ModuleKind.SCRIPT
    return cached[1]


def is_user_module(value: object) -> bool:
    """Return whether `value` is an imported module of the user's."""
    module_name = get_namespace(value).get("__name__")
    return (
        type(module_name) is str
        and sys.modules.get(module_name) is value
        and get_module_kind(module_name) is not ModuleKind.LIBRARY
    )


def is_user_spec(spec: ModuleSpec) -> bool:
    """Return whether `spec` locates a file or directory that is not part of an installed package."""
    package_name = spec.name.partition(".")[0]
    if package_name == "scaler" or not (path := get_spec_path(spec)):
        return False
    path = os.path.abspath(path)
    if path.startswith(_STANDARD_LIBRARY_DIRECTORY) or not _PACKAGE_DIRECTORY_NAMES.isdisjoint(path.split(os.sep)):
        return False
    root_directory = os.path.dirname(path)
    for _ in range(spec.name.count(".") + (spec.has_location and spec.submodule_search_locations is not None)):
        root_directory = os.path.dirname(root_directory)
    return os.path.exists(path) and package_name not in _list_installed_packages(root_directory)


def is_compiled(path: str) -> bool:
    return path.endswith((*EXTENSION_SUFFIXES, ".pyc"))


def get_spec_path(spec: ModuleSpec) -> str:
    """Return the file of `spec`, the first directory of a namespace package, or else an empty string."""
    if spec.has_location:
        return spec.origin or ""
    try:
        return next(iter(spec.submodule_search_locations or ()), "")
    except KeyError, AttributeError:  # a namespace package whose parent is not imported
        return ""


def _classify_module(module_name: str) -> ModuleKind:
    module = sys.modules.get(module_name)
    if spec := get_loaded_spec(module_name):
        is_source = is_user_spec(spec) and not is_compiled(get_spec_path(spec))
        return ModuleKind.SOURCE if is_source else ModuleKind.LIBRARY
    # Libraries also create modules at run time, but within their own packages.
    is_dynamic = type(module) is ModuleType and get_namespace(module).get("__spec__") is None
    is_top_level = "." not in module_name and module_name not in sys.stdlib_module_names
    return ModuleKind.SCRIPT if is_dynamic and is_top_level else ModuleKind.LIBRARY


def _is_registered_by_value(module_name: str) -> bool:
    registered_names = cloudpickle.list_registry_pickle_by_value()
    return bool(registered_names) and any(f"{module_name}.".startswith(f"{name}.") for name in registered_names)


@cache
def _list_installed_packages(directory: str) -> frozenset[str]:
    """Return the top-level names that an installer put into `directory`, as `pip install --target` does."""
    try:
        if not any(name.endswith(".dist-info") for name in os.listdir(directory)):
            return frozenset()
    except OSError:
        return frozenset()
    distributions = importlib.metadata.distributions(path=[directory])
    records = [distribution.read_text("RECORD") or "" for distribution in distributions]
    return frozenset(line.partition("/")[0].partition(".")[0] for record in records for line in record.splitlines())

"""Finds the slots that a function can reach through its globals and its imports."""

import builtins
import gc
import sys
from types import FunctionType, LazyImportType
from typing import Any

from scaler.serialization import scope
from scaler.serialization.bytecode import CodeUsage, get_usage, list_imported_names
from scaler.serialization.context import (
    ALL_CLASSES,
    ALL_CONSTANTS,
    ALL_GLOBALS,
    DEFINITION,
    IMPORTED_GLOBALS,
    SUBMODULE,
    Key,
    Token,
)
from scaler.serialization.library_extensions import get_extensions
from scaler.serialization.modules import ModuleKind, get_module_kind, get_namespace, is_user_module
from scaler.serialization.snapshot import Snapshot

type Dependencies = dict[Key, Any]
"""Maps the key of each slot to the definition that has it."""

SUBCLASSES_KEY: Key = ("", "*subclasses")  # the code calls `__subclasses__`
SOURCE_TEXT_KEY: Key = ("", "*text")  # the code may read the text of a function
SEEDING_KEY: Key = ("", "*seeding")  # the code may seed a global random generator

_REFLECTION_NAMES = frozenset({"getattr", "hasattr", "vars", "dir", "__dict__"})


def describe_lazy_import(lazy_import: object) -> tuple[str, bool]:
    """Return the full name that the unresolved `lazy_import` refers to, and whether it is `from ... import ...`."""
    is_member = LazyImportType in map(type, gc.get_referents(lazy_import))
    return repr(lazy_import).split("'")[1], is_member


def add_function_dependencies(
    function: FunctionType, namespace_token: Token | None, dependencies: Dependencies, snapshot: Snapshot
) -> None:
    """Add to `dependencies` what `function` reaches directly, and make `snapshot` watch what that depends on.

    `namespace_token` is None for a function that `uses_only_builtins`.
    """
    usage, namespace = get_usage(function.__code__), function.__globals__
    walker = _DependencyWalker(usage, dependencies, snapshot)
    for chain in usage.global_chains:
        walker.follow_chain(namespace_token, namespace, chain)
    for name in sorted(usage.string_names & namespace.keys()):
        walker.follow_chain(namespace_token, namespace, (name, "__name__"))
    for module_name, members in usage.imports:
        if namespace_token and module_name.startswith("."):
            dependencies[namespace_token, "__package__"] = namespace
        for name in list_imported_names(module_name, members, namespace.get("__package__") or ""):
            walker.follow_import(name)
    if namespace_token and usage.reads_any_global:
        dependencies[namespace_token, ALL_GLOBALS] = namespace
    elif namespace_token and "query" in usage.names and "pandas" in sys.modules:  # the expression may be an argument
        dependencies[namespace_token, ALL_CONSTANTS] = namespace
    if usage.imports_any_module:
        walker.follow_any_import()
    extensions = get_extensions()
    for name in sorted(usage.names & extensions.keys()):
        dependencies.update(((token, name), cls) for token, cls in extensions[name])
    if usage.unpickles:
        dependencies["__main__", ALL_CLASSES] = get_namespace(sys.modules.get("__main__"))
    if "__subclasses__" in usage.names:
        dependencies[SUBCLASSES_KEY] = None
    if usage.reads_source:
        dependencies[SOURCE_TEXT_KEY] = None
    if usage.seeds_generators:
        dependencies[SEEDING_KEY] = None


def uses_only_builtins(function: Any, snapshot: Snapshot) -> bool:
    """Return whether neither `function` nor its annotations need its globals, and make `snapshot` watch that."""
    usage, namespace, annotate = get_usage(function.__code__), function.__globals__, function.__annotate__
    names = {chain[0] for chain in usage.global_chains}
    if (
        function.__builtins__ is not vars(builtins)
        or not names <= vars(builtins).keys()
        or not namespace.keys().isdisjoint(names | usage.string_names)
        or usage.stores_globals
        or usage.reads_any_global
        or "query" in usage.names
        or any(module_name.startswith(".") for module_name, _ in usage.imports)
    ):
        return False
    for name in names | usage.string_names:
        snapshot.watch_name(namespace, name)
    if annotate is None:
        return not function.__annotations__
    return (
        type(annotate) is FunctionType and annotate.__globals__ is namespace and uses_only_builtins(annotate, snapshot)
    )


def add_attribute_dependencies(
    module_name: str, names: set[str], dependencies: Dependencies, snapshot: Snapshot
) -> None:
    """Add to `dependencies` the globals of `module_name` that are among `names`, recursing into modules.

    `snapshot` watches them.
    """
    namespace = get_namespace(sys.modules[module_name])
    dependencies[module_name, DEFINITION] = namespace
    snapshot.watch_keys(namespace)
    if not _REFLECTION_NAMES.isdisjoint(names):
        dependencies[module_name, ALL_GLOBALS] = namespace
    for name in sorted(names & namespace.keys()):
        if (module_name, name) not in dependencies:
            dependencies[module_name, name] = namespace
            snapshot.watch_name(namespace, name)
            if is_user_module(value := namespace.get(name)):
                add_attribute_dependencies(value.__name__, names, dependencies, snapshot)  # type: ignore[union-attr]


class _DependencyWalker:
    def __init__(self, usage: CodeUsage, dependencies: Dependencies, snapshot: Snapshot) -> None:
        self._usage = usage
        self._dependencies = dependencies
        self._snapshot = snapshot

    def follow_chain(self, token: Token | None, namespace: dict[str, Any], chain: tuple[str, ...]) -> None:
        """Follow `chain` from `namespace` for as long as it names modules. `token` is None within a library."""
        for index, name in enumerate(chain):
            value = namespace.get(name)
            if token:
                self._dependencies[token, name] = namespace
                if type(value) is LazyImportType:
                    value = self._follow_lazy_import(namespace, name, chain[index + 1 :])
                if len(chain) > 1:
                    self._snapshot.watch_name(namespace, name)
            if not (module_name := get_namespace(value).get("__name__")):
                return
            if not token and module_name == f"{namespace.get('__name__')}.{name}":
                self._dependencies[module_name, SUBMODULE] = None
            token, namespace = module_name if is_user_module(value) else None, get_namespace(value)
        if token:  # the module itself is passed on, so any of its globals may be read
            self._snapshot.watch_keys(namespace)
            self._dependencies[token, ALL_GLOBALS] = namespace

    def follow_import(self, full_name: str) -> None:
        """Add what the code can reach through `import full_name`."""
        parts = full_name.split(".")
        for length in range(1, len(parts) + 1):
            module_name = ".".join(parts[:length])
            if module_name not in sys.modules:
                self._dependencies[module_name, IMPORTED_GLOBALS] = None
            elif get_module_kind(module_name) is ModuleKind.LIBRARY:
                return
            else:
                add_attribute_dependencies(module_name, self._usage.names, self._dependencies, self._snapshot)

    def follow_any_import(self) -> None:
        """Add what the code can reach in any of the user's modules, since it computes the name of one."""
        provider, names = scope.active.source_provider, self._usage.names
        self._dependencies["", IMPORTED_GLOBALS] = None
        for module_name in sorted(provider.get_sources().keys() & sys.modules.keys()):
            namespace = get_namespace(sys.modules[module_name])
            has_named_global = any(not get_namespace(namespace.get(name)) for name in names & namespace.keys())
            if has_named_global or (names & _REFLECTION_NAMES and module_name in provider.get_script_imports()[0]):
                self.follow_import(module_name)

    def _follow_lazy_import(self, namespace: dict[str, Any], name: str, attributes: tuple[str, ...]) -> object:
        full_name, _ = describe_lazy_import(namespace.get(name))
        self.follow_import(full_name)
        parts = full_name.split(".")
        for length in range(len(attributes)):  # further `lazy import` statements for the same package
            if (submodule_name := ".".join([parts[0], *attributes[: length + 1]])) in sys.lazy_modules:
                self.follow_import(submodule_name)
                self._dependencies[submodule_name, SUBMODULE] = None
        if is_user_module(parent := sys.modules.get(".".join(parts[:-1]))):
            self._dependencies[parent.__name__, parts[-1]] = get_namespace(parent)  # type: ignore[union-attr]
        return None

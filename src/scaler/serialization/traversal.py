"""Walks from what a payload depends on to every definition and slot that it can reach."""

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from types import ModuleType
from typing import Any

from scaler.errors import SerializationError
from scaler.serialization import reconstructors, scope, slots
from scaler.serialization.context import (
    ALL_CLASSES,
    ALL_CONSTANTS,
    ALL_GLOBALS,
    DEFINITION,
    EMBEDDED_SUFFIX,
    IMPORTED_GLOBALS,
    ITEMS_SUFFIX,
    SUBMODULE,
    Definition,
    Key,
    Token,
)
from scaler.serialization.definitions import describe_definition, find_definition_path
from scaler.serialization.library_extensions import is_extensible_class_token
from scaler.serialization.modules import ModuleKind, get_module_kind, get_namespace, is_user_module
from scaler.serialization.paths import CachedFunction
from scaler.serialization.payloads import join_chunks
from scaler.serialization.pickler import Pickler
from scaler.serialization.reachability import SUBCLASSES_KEY, Dependencies, add_attribute_dependencies
from scaler.serialization.references import Referable
from scaler.serialization.slot_records import Slot, SlotRecord, has_items
from scaler.serialization.snapshot import Mutability, Snapshot, get_mutability
from scaler.serialization.sources import SOURCE_COLLECTOR

MAX_CONSTANT_LIST_LENGTH = 1000
MAX_ITEM_DEPTH = 3  # of containers within a global that cannot be pickled

_WILDCARDS = frozenset({ALL_GLOBALS, ALL_CLASSES, ALL_CONSTANTS, IMPORTED_GLOBALS})
_INTERACTIVE_NAMES = frozenset({"In", "Out", "get_ipython", "exit", "quit", "open"})  # IPython's own globals


class Traversal:
    """`get_record` pickles a slot. With `is_optional`, no failure to do so is an error."""

    def __init__(
        self, get_record: Callable[[Slot], SlotRecord], *, is_self_contained: bool, is_optional: bool = False
    ) -> None:
        self.reached: Dependencies = {}
        self.definitions: dict[Token, Definition] = {}
        self.records: dict[Key, SlotRecord] = {}
        self.extra_dependencies: dict[Key, list[Key]] = {}  # of slots, in addition to those of their records
        self.wildcards: dict[Key, list[Key]] = {}
        self.optional_keys: set[Key] = set()
        self.needs_sources = False
        self.snapshot = Snapshot()  # of all but the records
        self._get_record = get_record
        self._is_self_contained = is_self_contained
        self._is_optional = is_optional
        self._importable_tokens: set[Token] = set()  # of the definitions that importing a module creates
        self._pending: list[Slot] = []
        self._pending_optional: list[Slot] = []

    def visit(self, roots: Dependencies) -> None:
        """Visit all that `roots` can reach. What only a wildcard reaches is optional, so it is visited last."""
        self._pending += roots.items()
        self._visit_pending()
        self._is_optional = True
        while self._pending_optional or (SUBCLASSES_KEY in self.reached and self._add_subclasses()):
            self._pending, self._pending_optional = self._pending_optional, []
            self._visit_pending()

    def _visit_pending(self) -> None:
        while self._pending:
            key, owner = self._pending.pop()
            if key in self.reached:
                continue
            self.reached[key] = owner
            self.needs_sources = self.needs_sources or _needs_source(key)
            if key[1] == DEFINITION:
                self._visit_definition(key[0], owner)
            elif key[1] in _WILDCARDS:
                expanded = self._expand_wildcard(key, owner)
                self.wildcards[key] = list(expanded)
                self._pending_optional += expanded.items()
            elif key[0] and key[1] != SUBMODULE:
                self._visit_slot(key, owner)

    def _visit_definition(self, token: Token, definition: Any) -> None:
        if ":" not in token or token.endswith(EMBEDDED_SUFFIX):
            self.snapshot.watch_name(definition, "__spec__")
            if ":" in token or get_module_kind(token) is ModuleKind.SCRIPT:
                self.definitions[token] = Definition(token, b"", None, [])
            return
        if is_extensible_class_token(token):
            constructor = pickle.dumps((reconstructors.get_library_attribute, tuple(token.split(":"))))
            self.definitions[token] = Definition(token, constructor, None, [])
            return
        path = find_definition_path(definition)
        kind = path and not self._is_self_contained and get_module_kind(path[0])
        names: Dependencies = {}
        if kind is ModuleKind.SOURCE:
            self._importable_tokens.add(token)
        elif path and kind is ModuleKind.SCRIPT and not path[2] and type(definition) is not ContextVar:
            # `pickle` finds a definition by its name, even if no code of the task uses that name.
            names[path[0], path[1].partition(".")[0]] = get_namespace(sys.modules[path[0]])
        pickler = Pickler(is_self_contained=self._is_self_contained)
        try:
            constructor = join_chunks(
                pickler.dump_payload(describe_definition(definition, pickler.get_namespace_token))
            )
        except Exception as error:
            raise SerializationError(f"{definition!r} cannot be serialized: {type(error).__name__}: {error}") from error
        dependencies = pickler.dependencies | names
        if type(definition) is not dict:
            dependencies |= self._list_slots(token, definition)
        self.definitions[token] = Definition(
            token, constructor, path if kind is ModuleKind.SOURCE else None, list(dependencies)
        )
        self._pending += reversed(dependencies.items())

    def _list_slots(self, token: Token, definition: Any) -> Dependencies:
        with suppress(TypeError):  # a context variable has no dictionary
            self.snapshot.watch_keys(slots.get_attribute_dictionary(definition))
        if isinstance(definition, type):
            self.snapshot.watch_call(lambda: definition.__bases__)
        names = slots.list_slot_names(definition)
        if type(definition) is CachedFunction:
            slots.watch_slot(self.snapshot, definition, slots.RESULT_SLOT)
            if slots.RESULT_SLOT in names and not self._is_result_sent(token, definition):
                names.remove(slots.RESULT_SLOT)
        return {(token, name): definition for name in names}

    def _is_result_sent(self, token: Token, function: Any) -> bool:
        """Return whether the cached result of `function`, whose token is `token`, is sent to workers.

        A worker computes for itself a result that holds a model or a connection, or that another worker computed.
        """
        registry = scope.active.registry
        if registry.is_in_worker and slots.RESULT_SLOT not in registry.slot_states.get(token, ()):
            return False
        record = self._get_record(((token, slots.RESULT_SLOT), function))
        return record.snapshot is not None and not record.error

    def _visit_slot(self, key: Key, owner: Any) -> None:
        token, name = key
        record = self.records[key] = self._get_record((key, owner))
        dependencies: Dependencies = {(token, DEFINITION): owner}
        for handle in record.handles:
            dependencies |= handle.code_dependencies or {}
        is_importable = token in self._importable_tokens or (
            ":" not in token and get_module_kind(token) is ModuleKind.SOURCE
        )
        if (
            self._is_optional
            or token.endswith(ITEMS_SUFFIX)
            or is_extensible_class_token(token)
            or (record.error and record.is_generated)
        ):
            self.optional_keys.add(key)
        elif record.error and not is_importable:
            raise SerializationError(f"{_describe_slot(key, owner)} cannot be serialized: {record.error}")
        if record.error and is_importable:
            dependencies |= self._visit_items(key, slots.read_slot(owner, name))
        self.extra_dependencies[key] = list(dependencies)
        self._pending += reversed((dependencies | record.dependencies).items())

    def _visit_items(self, key: Key, value: Any) -> Dependencies:
        """Visit the items of the slot `key`.

        Importing creates an unpicklable value on the worker, but its items may have changed on the client.
        """
        token = f"{key[0]}:{key[1]}{ITEMS_SUFFIX}"
        if not has_items(value) or token.count(ITEMS_SUFFIX) > MAX_ITEM_DEPTH:
            return {}
        pickler = Pickler()
        constructor = join_chunks(pickler.dump_payload((reconstructors.get_imported_value, key)))
        pickler.dump_payload(type(value))  # for its methods
        dependencies = pickler.dependencies | self._list_slots(token, value)
        self.definitions[token] = Definition(token, constructor, None, list(dependencies))
        self.reached[token, DEFINITION] = value
        self._importable_tokens.add(token)
        self._pending += dependencies.items()
        return {(token, DEFINITION): value}

    def _expand_wildcard(self, key: Key, namespace: Any) -> Dependencies:
        token, wildcard = key
        expanded: Dependencies = {}
        if wildcard == IMPORTED_GLOBALS:
            if token and not scope.active.registry.is_in_worker:
                module_names, identifiers = SOURCE_COLLECTOR.trace_unloaded_module(token)
                for module_name in module_names:
                    add_attribute_dependencies(module_name, identifiers, expanded, self.snapshot)
            return expanded
        self.snapshot.watch_keys(namespace)
        is_interactive = "get_ipython" in namespace
        for name in slots.list_slot_names(namespace):
            value = namespace.get(name)
            if name.startswith("__") or (is_interactive and (name[:1] == "_" or name in _INTERACTIVE_NAMES)):
                continue
            if _matches_wildcard(wildcard, value):
                expanded[token, name] = namespace
            if wildcard == ALL_GLOBALS and is_user_module(value) and not self._is_self_contained:
                expanded[value.__name__, ALL_GLOBALS] = get_namespace(value)
        return expanded

    def _add_subclasses(self) -> bool:
        """Make each class depend on its subclasses. Return whether any of them has yet to be visited."""
        for token, definition in self.definitions.items():
            if isinstance(cls := self.reached[token, DEFINITION], type) and not is_extensible_class_token(token):
                pickler = Pickler(is_self_contained=self._is_self_contained)
                pickler.dump_payload(type.__subclasses__(cls))
                self.snapshot.watch_call(partial(type.__subclasses__, cls))
                definition.dependencies = list(dict.fromkeys([*definition.dependencies, *pickler.dependencies]))
                self._pending_optional += [item for item in pickler.dependencies.items() if item[0] not in self.reached]
        return bool(self._pending_optional)


def _matches_wildcard(wildcard: str, value: Any) -> bool:
    cls = type(value)
    if wildcard == ALL_CLASSES:
        return issubclass(cls, type) and value.__module__ == "__main__"
    if wildcard == ALL_CONSTANTS:
        is_short_list = cls in (list, set) and len(value) <= MAX_CONSTANT_LIST_LENGTH
        is_data = not (callable(value) or issubclass(cls, ModuleType | Referable))
        return is_short_list or (
            is_data and (get_mutability(cls) is Mutability.CONSTANT or cls.__name__ == "Timestamp")
        )
    return True


def _needs_source(key: Key) -> bool:
    module_name = key[0].partition(":")[0]
    return key[1] == IMPORTED_GLOBALS or (key[1] == DEFINITION and get_module_kind(module_name) is ModuleKind.SOURCE)


def _describe_slot(key: Key, owner: Any) -> str:
    if type(owner) is dict:
        return f"the global {key[1]!r}"
    if isinstance(owner, type):
        return f"the class attribute {owner.__qualname__}.{key[1]}"
    return f"a value that {getattr(owner, '__qualname__', owner)} holds"

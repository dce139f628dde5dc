"""Brings one client's definitions and slots in a worker process to the state that a task's context describes.

Nothing is installed before a payload refers to it. A slot is written only if the client's version of it differs from
the installed one, so it otherwise keeps what earlier tasks left in it.
"""

import sys
import threading
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any

from scaler.errors import ScalerError, SerializationError
from scaler.protocol.values import Id
from scaler.serialization import reconstructors, slots
from scaler.serialization.baselines import PreloadedBaselines, compute_baseline
from scaler.serialization.context import (
    DEFINITION,
    EMBEDDED_SUFFIX,
    ITEMS_SUFFIX,
    SUBMODULE,
    Context,
    Definition,
    Entry,
    Key,
    SlotVersion,
    Token,
)
from scaler.serialization.definitions import describe_definition
from scaler.serialization.exceptions import describe_exception
from scaler.serialization.importer import Importer
from scaler.serialization.installer import Installer, import_submodule
from scaler.serialization.library_extensions import is_extensible_class_token
from scaler.serialization.loaded_context import EntryCopy, LoadedContext, create_streams
from scaler.serialization.modules import get_namespace
from scaler.serialization.paths import CachedFunction, resolve_path
from scaler.serialization.payloads import copy_to_writable, load
from scaler.serialization.pickler import SlotPickler
from scaler.serialization.random_streams import Stream
from scaler.serialization.registry import Registry
from scaler.serialization.shared_definitions import SharedDefinitions

_CACHE_SIGNATURE = "*signature"  # among the slot states of a cached function


@dataclass(eq=False, slots=True)
class _SlotOrigin:
    """The import or payload that produced slot values. Slots that share objects must have the same origin."""

    is_imported: bool
    streams: list[Stream] = field(default_factory=list)
    payload_id: Id = 0
    weak_referents: list[object] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class _InstalledSlot:
    digest: bytes
    generation: int | None
    origin: _SlotOrigin

    def matches(self, version: SlotVersion) -> bool:
        is_same_generation = None in (self.generation, version.generation) or self.generation == version.generation
        return is_same_generation and self.digest == version.digest


@dataclass(frozen=True, slots=True)
class _InstalledDefinition:
    constructor: bytes
    module_name: str | None  # of the module whose import created it


class ContextInstaller(Installer):
    def __init__(
        self, registry: Registry, importer: Importer, baselines: PreloadedBaselines, shared: SharedDefinitions
    ) -> None:
        super().__init__(registry)
        self.context = LoadedContext(Context())
        self.required_keys: set[Key] | None = None  # if set, collects the keys that payloads require
        self._importer = importer
        self._baselines = baselines
        self._shared = shared
        self._reloaded_names: set[str] = set()
        self._stored_slots: dict[Id, list[Key]] = {}  # by the id of the payload that they were loaded from
        self._write_count = 0
        self._lock = threading.RLock()

    def enter_context(self, context: LoadedContext) -> None:
        self.context.write_count = self._write_count
        if context.write_count != self._write_count:
            context.installed_keys, context.streams = set(), {}
        self.context = context

    def resolve(self, token: Token) -> Any:
        context = self.context
        if token not in context.definitions:
            return super().resolve(token)
        self.require([(token, DEFINITION)])
        return context.objects[token] if token in context.objects else self._create_definition(token)

    def require(self, keys: Iterable[Key]) -> None:
        context = self.context
        if self.required_keys is not None:
            self.required_keys.update(keys)
        with self._lock:
            if context.installed_keys.issuperset(keys):
                return
            new_keys = context.list_reachable(keys, context.installed_keys.__contains__)
            context.installed_keys.update(new_keys)  # loading an entry refers to some of them again
            required_keys, self.required_keys = self.required_keys, None
            try:
                self._install(new_keys)
            except BaseException:
                context.installed_keys.difference_update(new_keys)
                raise
            finally:
                self.required_keys = required_keys

    def is_in_context(self, token: Token) -> bool:
        return token in self.context.definitions

    def list_installed_slots(self) -> dict[Key, Any]:
        """Map the key of each slot and definition that the running task has reached to its definition."""
        context = self.context
        keys = [key for key in context.installed_keys if key in context.entries or key[1] in (DEFINITION, SUBMODULE)]
        return {
            (token, name): None if name == SUBMODULE else self.resolve(token)
            for token, name in sorted(keys)
            if not token.endswith(ITEMS_SUFFIX)
        }

    def on_module_executed(self, module_name: str) -> None:
        """Discard the slot states of `module_name`, which has been executed again."""
        states = self.registry.slot_states
        if states.get(module_name) or module_name in self._shared.module_names:
            self._reloaded_names.add(module_name)
            for token in [token for token in states if token == module_name or _is_item_token(token, module_name)]:
                del states[token]
            self._invalidate_contexts()

    def uninstall_payload(self, payload_id: Id) -> None:
        """Delete the values that were loaded from `payload_id`. A task that needs them loads them again."""
        for token, name in self._stored_slots.pop(payload_id, ()):
            states = self.registry.slot_states.get(token, {})
            owner = self.registry.get_definition(token) if ":" in token else get_namespace(sys.modules.get(token))
            if name in states and states[name].origin.payload_id == payload_id and isinstance(owner, dict | type):
                del states[name]
                slots.write_slot(owner, name, slots.ABSENT)
                self._invalidate_contexts()

    def _forget_slots(self) -> None:
        for states in self.registry.slot_states.values():
            for name, state in states.items():
                if isinstance(state, _InstalledSlot):
                    states[name] = _InstalledSlot(b"", None, state.origin)
        self._write_count += 1

    def _invalidate_contexts(self) -> None:
        self._write_count += 1
        self.context.installed_keys, self.context.streams = set(), {}

    def _has_slot(self, key: Key) -> bool:
        token, name = key
        if token.endswith(EMBEDDED_SUFFIX) and name != DEFINITION:
            module_name = token.removesuffix(EMBEDDED_SUFFIX)
            self.require([(module_name, name)])
            return name in self._get_embedded_namespace(module_name)
        self.require([key])
        return super()._has_slot(key)

    def _get_embedded_namespace(self, module_name: str) -> dict[str, Any]:
        if module_name in sys.modules or module_name in self._importer.sources:
            return self.resolve(module_name)  # type: ignore[no-any-return]
        return super()._get_embedded_namespace(module_name)

    def _install(self, keys: list[Key]) -> None:
        context = self.context
        tokens = [
            token for token, name in keys if name == DEFINITION and (token in context.definitions or ":" not in token)
        ]
        for token in tokens:
            if isinstance(definition := self.resolve(token), type) and not is_extensible_class_token(token):
                self._delete_removed_attributes(context.definitions[token], definition)
        for token, name in keys:
            if name == SUBMODULE:
                import_submodule(token)
        for entry in context.list_entries(keys):
            self._install_entry(entry)
        for token in tokens:
            if type(definition := context.objects.get(token)) is CachedFunction:
                self._clear_outdated_cache(token, definition)

    # Definitions.

    def _create_definition(self, token: Token) -> Any:
        """Return the known definition of `token`, or the one that importing created, or else a new one."""
        definition = self.context.definitions[token]
        if ":" not in token:
            obj = vars(self._importer.get_script_module(token))
        else:
            obj = self.registry.get_definition(token)
            state = None if obj is None else self._get_states(token, obj).get(DEFINITION)
            if not (state and state.constructor == definition.constructor):
                obj = self._find_or_construct(definition, obj)
        self.context.objects[token] = obj
        return obj

    def _find_or_construct(self, definition: Definition, known: Any) -> Any:
        factory, arguments = load(copy_to_writable(definition.constructor))
        if factory is reconstructors.get_imported_value:
            return factory(*arguments)
        if factory is reconstructors.get_library_attribute:  # a library's class that the client has extended
            self._shared.track(cls := factory(*arguments))
            return cls
        module_name = None
        if known is None or not _is_equivalent(known, factory, arguments):
            if definition.path:
                self.resolve(definition.path[0])
                known, module_name = resolve_path(definition.path), definition.path[0]
            if module_name is None or not _is_equivalent(known, factory, arguments):
                known, module_name = factory(*arguments), None
        if module_name in self._shared.module_names:
            self._shared.track(known)
        elif module_name and isinstance(known, type):
            for name in set(slots.list_slot_names(known)) - _list_slot_names(definition):
                if not name.startswith("_") or isinstance(vars(known).get(name), FunctionType):  # or else it is a cache
                    slots.write_slot(known, name, slots.ABSENT)
        if (previous := self.registry.get_definition(definition.token)) is not None and previous is not known:
            self._forget_slots()  # any of them may refer to the previous definition
        states = self.registry.slot_states.get(self.registry.get_token(known) or "", {})
        self.registry.bind(definition.token, known)
        states = self.registry.slot_states[self.registry.get_token(known) or ""] = states
        states[DEFINITION] = _InstalledDefinition(definition.constructor, module_name)
        return known

    def _delete_removed_attributes(self, definition: Definition, cls: type) -> None:
        states = self._get_states(definition.token, cls)
        for name in states.keys() - _list_slot_names(definition) - {DEFINITION}:
            del states[name]
            slots.write_slot(cls, name, slots.ABSENT)
            self._write_count += 1

    def _clear_outdated_cache(self, token: Token, function: Any) -> None:
        """Clear the cache of `function`, whose token is `token`, if the client has changed anything that it can
        reach.
        """
        signature = set()
        for key in self.context.list_reachable([(token, DEFINITION)], lambda _: False):
            state = self._get_states(key[0], self.resolve(key[0])).get(key[1]) if key in self.context.entries else None
            if state and not state.origin.is_imported:
                signature.add((key, state.digest))
        states = self._get_states(token, function)
        if states.get(_CACHE_SIGNATURE, set()) != signature:
            states[_CACHE_SIGNATURE] = signature
            is_sent = (token, slots.RESULT_SLOT) in self.context.entries
            slots.write_slot(
                function, slots.RESULT_SLOT, slots.read_slot(function, slots.RESULT_SLOT) if is_sent else slots.ABSENT
            )
            if not is_sent:
                states.pop(slots.RESULT_SLOT, None)

    # Slots.

    def _install_entry(self, entry: Entry) -> None:
        owners = [self.resolve(slot.key[0]) for slot in entry.slots]
        if entry.error:
            return self._check_unpicklable(entry, owners[0])
        states = [self._get_slot_state(entry, slot, owner) for slot, owner in zip(entry.slots, owners, strict=True)]
        # For each distinct value, a slot that already has it.
        holders = {
            slot.value_index: (owner, slot.key[1], state)
            for slot, owner, state in reversed(list(zip(entry.slots, owners, states, strict=True)))
            if state and state.matches(slot)
        }
        origins = {None if state.origin.is_imported else state.origin for _, _, state in holders.values()}
        if len(holders) < len({slot.value_index for slot in entry.slots}) or len(origins) > 1:
            return self._load_entry(entry, owners)
        for slot, owner, state in zip(entry.slots, owners, states, strict=True):
            holder, name, holder_state = holders[slot.value_index]
            if not (state and state.matches(slot) and state.origin is holder_state.origin):
                self._write_slot(slot, owner, slots.read_slot(holder, name), holder_state.origin)
            self.context.streams.update((id(stream), stream) for stream in holder_state.origin.streams)
        return None

    def _get_slot_state(self, entry: Entry, slot: SlotVersion, owner: Any) -> _InstalledSlot | None:
        """Return the state of the slot in `entry` on `owner`.

        One that the client has never written may hold an equal, imported value.
        """
        token, name = slot.key
        states = self._get_states(token, owner)
        if name in states or (module_name := self._get_importing_module(token, owner)) is None:
            return states.get(name)
        source = self._importer.sources.get(module_name)
        generators: list[Any] = []
        if entry.is_generated:
            is_verified = source and source.is_verified and module_name not in self._importer.errors
            is_equal = is_verified and slots.read_slot(owner, name) is not slots.ABSENT
        else:
            baseline = None if module_name in self._reloaded_names else self._baselines.get_baseline(owner, name)
            digest, generators = baseline or compute_baseline(owner, name)
            # The order of the generators is known only within a whole entry.
            is_equal = digest == slot.digest and (not generators or len(generators) == len(entry.stream_origins))
        if is_equal:
            states[name] = _InstalledSlot(
                slot.digest, slot.generation, _SlotOrigin(True, create_streams(generators, entry))
            )
        return states.get(name)

    def _load_entry(self, entry: Entry, owners: list[Any]) -> None:
        try:
            copy = EntryCopy(entry, self.context.load_stored)
        except Exception as error:
            # A value that cannot be unpickled counts as unpicklable, so the imported one is used instead.
            is_imported = not isinstance(error, ImportError | MemoryError | ScalerError) and all(
                self._get_importing_module(slot.key[0], owner) and _has_value(owner, slot.key[1])
                for slot, owner in zip(entry.slots, owners, strict=True)
            )
            if entry.is_optional or is_imported:
                return
            raise
        origin = _SlotOrigin(
            False, copy.streams, 0 if isinstance(entry.payload, bytes) else entry.payload, copy.weak_referents
        )
        for slot, owner, value in zip(entry.slots, owners, copy.values, strict=True):
            self._write_slot(slot, owner, value, origin)
        self.context.streams.update((id(stream), stream) for stream in copy.streams)

    def _write_slot(self, slot: SlotVersion, owner: Any, value: object, origin: _SlotOrigin) -> None:
        token, name = slot.key
        states = self._get_states(token, owner)
        self._write_count += 1
        # A submodule that only this worker has imported stays, since importing it again would not bind it.
        if value is not slots.ABSENT or name in states or not isinstance(slots.read_slot(owner, name), ModuleType):
            slots.write_slot(owner, name, value)
        states[name] = _InstalledSlot(slot.digest, slot.generation, origin)
        if origin.payload_id:
            self._stored_slots.setdefault(origin.payload_id, []).append(slot.key)

    def _check_unpicklable(self, entry: Entry, owner: Any) -> None:
        """Raise an error unless `entry` is optional, or an import has created its value in `owner`."""
        token, name = entry.slots[0].key
        module_name = self._get_importing_module(token, owner)
        if entry.is_optional or (module_name and slots.read_slot(owner, name) is not slots.ABSENT):
            return
        cause = self._importer.errors.get(token.partition(":")[0])
        outcome = f"raised {describe_exception(cause)}" if cause else "does not create it"
        raise SerializationError(
            f"{name!r} of {token} cannot be serialized ({entry.error}), and the worker's import {outcome}"
        ) from cause

    def _get_states(self, token: Token, owner: object) -> dict[str, Any]:
        return self.registry.slot_states.setdefault(self.registry.get_token(owner) or token, {})

    def _get_importing_module(self, token: Token, owner: object) -> str | None:
        """Return the name of the module whose import created `owner` (with `token`), or None if the client's slots
        did.
        """
        module_name = token.partition(":")[0]
        if ":" not in token or _is_item_token(token, module_name):
            return module_name if module_name in self._importer.executed else None
        return state.module_name if (state := self._get_states(token, owner).get(DEFINITION)) else None


def _list_slot_names(definition: Definition) -> set[str]:
    return {name for token, name in definition.dependencies if token == definition.token}


def _has_value(owner: object, name: str) -> bool:
    value = slots.read_slot(owner, name)
    return value is not None and value is not slots.ABSENT


def _is_item_token(token: Token, module_name: str) -> bool:
    return token.startswith(f"{module_name}:") and token.endswith(ITEMS_SUFFIX)


def _is_equivalent(candidate: Any, factory: object, arguments: tuple[Any, ...]) -> bool:
    """Return whether `candidate` is a definition that `factory(*arguments)` could have created."""
    try:
        return describe_definition(candidate, SlotPickler(is_read_only=True).get_namespace_token) == (
            factory,
            arguments,
        )
    except Exception:  # it is no definition at all
        return False

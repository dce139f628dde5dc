"""One client's code in a worker process: its modules, its installed slots, and what each task needs done to them."""

import importlib
import linecache
import os
from contextlib import suppress
from types import ModuleType
from typing import Any

from scaler.serialization import scope, slots
from scaler.serialization.baselines import PreloadedBaselines
from scaler.serialization.context import Key, Source, Sources
from scaler.serialization.context_installer import ContextInstaller
from scaler.serialization.importer import Importer
from scaler.serialization.library_settings import Settings, decode_settings, replace_settings
from scaler.serialization.loaded_context import EntryCopy, LoadedContext
from scaler.serialization.paths import list_definitions
from scaler.serialization.payloads import compute_digest
from scaler.serialization.pickler import SlotPickler
from scaler.serialization.random_streams import Stream, find_generators, reseed_global_generators
from scaler.serialization.registry import Registry
from scaler.serialization.scope import Alias
from scaler.serialization.shared_definitions import SharedDefinitions


class ClientCode(ContextInstaller):
    """The scope of one client. It starts from `preloaded`, the scope of the worker's own preload hook and functions."""

    def __init__(self, preloaded: ClientCode | None = None) -> None:
        registry = Registry(os.urandom(6).hex())
        self.baselines: PreloadedBaselines = preloaded.baselines if preloaded else PreloadedBaselines()
        self.importer: Importer = Importer(self._on_executed, preloaded.importer if preloaded else None)
        self.callable_memo: dict[int, Any] = {}  # of the running task's callable
        self.has_aliases = False  # the running task has, so `end_task` must be called
        self.module_streams: list[Stream] = []  # of the modules that the client has not imported
        if preloaded:
            registry.inherit(preloaded.registry)
        shared = SharedDefinitions(preloaded.importer.executed, preloaded.list_definitions()) if preloaded else None
        super().__init__(registry, self.importer, self.baselines, shared or SharedDefinitions())
        self.source_provider = self
        self._sources: Sources | None = None
        self._attempted_imports: set[str] = set()
        self._encoded_settings = b""
        self._settings: Settings = {}
        self.submission_index = 0
        self._bound_copies: dict[Key, tuple[EntryCopy, list[tuple[Any, str, Any]]]] = {}
        self._aliased_objects: list[Any] = []
        self._aliased_digest = b""

    def list_definitions(self) -> list[object]:
        """Return the namespaces and classes of this inactive scope, and whatever else has a token."""
        definitions = [self.registry.get_definition(token) for token in self.registry.slot_states if ":" in token]
        for name, module in self.importer.modules.items():
            classes = [
                definition for definition in list_definitions(vars(module), name) if isinstance(definition, type)
            ]
            definitions += [vars(module), *classes]
        return [definition for definition in definitions if definition is not None]

    def get_sources(self, *, checks_reloads: bool = False) -> Sources:
        """Return the parent task's sources, for a nested task. `checks_reloads` is ignored."""
        return self.importer.sources

    def get_script_imports(self) -> tuple[list[str], list[str]]:
        return list(self.importer.executed), self.context.context.eager_imports

    def activate(self) -> None:
        self._outer_scope, scope.active = scope.active, self
        self.importer.activate()
        self._shared.swap()

    def deactivate(self) -> None:
        self._shared.swap()
        self.importer.deactivate()
        scope.active = self._outer_scope

    def enter(self, context: LoadedContext, sources: Sources | None) -> None:
        """Make `context`, whose modules have these `sources`, the one that payloads are resolved in."""
        if self.context.context.seeds_generators:
            reseed_global_generators()  # or else the workers that ran the same seeding task would continue alike
        if context is not self.context:
            self.enter_context(context)
        if sources is not None and sources is not self._sources:
            self.importer.update_sources(sources)
            self._sources = sources
        for file_name, text in context.context.script_texts.items():
            linecache.cache[file_name] = len(text), None, text.splitlines(keepends=True), file_name
        for module_name in context.context.eager_imports:
            if module_name not in self._attempted_imports:
                self._attempted_imports.add(module_name)
                with suppress(Exception):  # a task that needs the module meets the error again
                    importlib.import_module(module_name)
        if (encoded := context.context.settings) != self._encoded_settings:
            replace_settings(self._settings, settings := decode_settings(encoded))
            self._encoded_settings, self._settings = encoded, settings

    def resolve_alias(self, alias: Alias) -> Any:
        """Return the object that `alias` refers to.

        An object that is both an argument and part of a global is taken from a private copy of that global.

        The copy replaces the global while the task runs. So the argument is the client's value, whatever earlier tasks
        did to the global, and no later task sees what this one does to it.
        """
        key, index = alias
        if key is None:
            return self.callable_memo[index]
        self.has_aliases = True
        if key not in self._bound_copies:
            self._bind_private_copy(key)
        self._aliased_objects.append(obj := self._bound_copies[key][0].memo[index])
        return obj

    def start_task(self) -> None:
        """Derive the task's random streams. Call this after loading its callable and its arguments."""
        private_streams = [stream for copy, _ in self._bound_copies.values() for stream in copy.streams]
        for stream in (*self.context.streams.values(), *self.module_streams, *private_streams):
            stream.derive(self.submission_index)
        if self.has_aliases:
            self._aliased_digest = self._digest_aliased_objects()

    def end_task(self) -> None:
        """Restore the globals that private copies replaced. A copy is reused unless the task modified its arguments."""
        is_modified = not self._aliased_digest or self._aliased_digest != self._digest_aliased_objects()
        for key, (_, replaced) in self._bound_copies.items():
            for owner, name, value in replaced:
                slots.write_slot(owner, name, value)
            if is_modified:
                del self.context.private_copies[key]
        self._bound_copies, self._aliased_objects, self._aliased_digest, self.has_aliases = {}, [], b"", False

    def _bind_private_copy(self, key: Key) -> None:
        context, entry = self.context, self.context.entries[key]
        self.require([key])
        if (copy := context.private_copies.get(key)) is None:
            copy = context.private_copies[key] = EntryCopy(entry, context.load_stored)
        targets = [(self.resolve(slot.key[0]), slot.key[1]) for slot in entry.slots]
        self._bound_copies[key] = copy, [(owner, name, slots.read_slot(owner, name)) for owner, name in targets]
        for (owner, name), value in zip(targets, copy.values, strict=True):
            slots.write_slot(owner, name, value)

    def _digest_aliased_objects(self) -> bytes:
        try:
            return compute_digest(SlotPickler(is_read_only=True).dump_payload(self._aliased_objects))
        except Exception:
            return b""

    def _on_executed(self, module: ModuleType, source: Source) -> None:
        self.on_module_executed(module.__name__)
        if self.importer.is_preloading:
            self.baselines.record_module(module)
        elif not source.is_loaded:
            values = [
                getattr(value, "bit_generator", value) if _is_numpy(value) else value for value in vars(module).values()
            ]
            for generator in find_generators(values):
                self.module_streams.append(stream := Stream(generator, 0))
                stream.derive(self.submission_index)


def _is_numpy(value: object) -> bool:
    return str(type(value).__module__).startswith("numpy.random")

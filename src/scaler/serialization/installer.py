"""Resolves tokens in a process that defines its own code, and creates the definitions that results embed."""

import importlib
import sys
import threading
import weakref
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from scaler.errors import SerializationError
from scaler.serialization import reconstructors, scope, slots
from scaler.serialization.context import DEFINITION, EMBEDDED_SUFFIX, SUBMODULE, Key, Token, decode_context
from scaler.serialization.loaded_context import EntryCopy, LoadedContext
from scaler.serialization.modules import get_namespace
from scaler.serialization.payloads import copy_to_writable, load
from scaler.serialization.registry import Registry
from scaler.serialization.scope import Alias, SourceProvider
from scaler.serialization.sources import SOURCE_COLLECTOR


class _EmbeddedContexts(threading.local):
    def __init__(self) -> None:
        self.references: list[weakref.ref[LoadedContext]] = []  # each lives while its payload is being loaded


_embedded = _EmbeddedContexts()


class Installer:
    """The scope of a client process. Loading a payload never changes a definition that the process already has."""

    def __init__(self, registry: Registry) -> None:
        self.registry = registry
        self.source_provider: SourceProvider = SOURCE_COLLECTOR

    def resolve(self, token: Token) -> Any:
        if ":" not in token:
            return get_namespace(sys.modules.get(token)) or get_namespace(importlib.import_module(token))
        if (definition := self.registry.get_definition(token)) is not None:
            return definition
        for reference in reversed(_embedded.references):
            if (context := reference()) and token in context.definitions:
                return self._get_embedded_definition(context, token)
        raise SerializationError(f"the definition {token!r} was not sent to this process, or no longer exists")

    def require(self, keys: Iterable[Key]) -> None:
        """Ignore `keys`: this process already has the current value of every slot."""

    def resolve_alias(self, alias: Alias) -> Any:
        raise SerializationError("only a worker can load the arguments of a task")

    def is_in_context(self, token: Token) -> bool:
        return False

    def install_embedded(self, encoded_context: bytes, keys: Iterable[Key]) -> object:
        context = LoadedContext(decode_context(encoded_context))
        _embedded.references = [*filter(lambda each: each(), _embedded.references), weakref.ref(context)]
        missing_keys = context.list_reachable(keys, self._has_slot)
        for token, name in missing_keys:
            if name == DEFINITION:
                self.resolve(token)
            elif name == SUBMODULE:
                import_submodule(token)
        missing_key_set = set(missing_keys)
        for entry in context.list_entries(missing_keys):
            if not entry.error:
                for slot, value in zip(entry.slots, EntryCopy(entry, None).values, strict=True):
                    if slot.key in missing_key_set and value is not slots.ABSENT:
                        slots.write_slot(self.resolve(slot.key[0]), slot.key[1], value)
        return context

    def _has_slot(self, key: Key) -> bool:
        """Return whether this process has its own value of `key`, an embedded slot or definition."""
        token, name = key
        definition = self.registry.get_definition(token)
        return definition is not None and (name == DEFINITION or type(definition) is not dict or name in definition)

    def _get_embedded_namespace(self, module_name: str) -> dict[str, Any]:
        """Return a copy of the namespace of `module_name`, as the globals of a function that a task created."""
        return reconstructors.create_namespace(module_name) | get_namespace(sys.modules.get(module_name))

    def _get_embedded_definition(self, context: LoadedContext, token: Token) -> Any:
        if token not in context.objects:
            if token.endswith(EMBEDDED_SUFFIX):
                context.objects[token] = self._get_embedded_namespace(token.removesuffix(EMBEDDED_SUFFIX))
            else:
                factory, arguments = load(copy_to_writable(context.definitions[token].constructor))
                context.objects[token] = factory(*arguments)
                self.registry.bind(token, context.objects[token])
        return context.objects[token]


def import_submodule(module_name: str) -> None:
    with suppress(ImportError):  # only a task that uses it should fail
        importlib.import_module(module_name)


scope.active = Installer(Registry())  # in a worker process, each client's scope replaces it in turn

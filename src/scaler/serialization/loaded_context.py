"""A context as a worker holds it: indexed, and with a record of what has been installed."""

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from scaler.protocol.values import Id
from scaler.serialization.context import DEFINITION, Context, Entry, Key, Token
from scaler.serialization.payloads import copy_to_writable, load_with_memo
from scaler.serialization.random_streams import Stream, find_generators

type StoredLoader = Callable[[Id], tuple[Any, dict[int, Any]]]
"""Returns the object in a stored payload, and the memo of its pickle."""


_WEAK_TYPES = frozenset({weakref.ref, weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary})


class EntryCopy:
    """One unpickled copy of the values of an entry."""

    def __init__(self, entry: Entry, load_stored: StoredLoader | None) -> None:
        if isinstance(entry.payload, bytes):
            self.values, self.memo = load_with_memo(copy_to_writable(entry.payload))
        else:
            assert load_stored
            self.values, self.memo = load_stored(entry.payload)
        has_weak_references = not _WEAK_TYPES.isdisjoint(map(type, self.memo.values()))
        # On the client, something that the task cannot reach may be what keeps their referents alive.
        self.weak_referents = list(self.memo.values()) if has_weak_references else []
        self.streams = create_streams(find_generators(self.memo.values()) if entry.stream_origins else [], entry)


def create_streams(generators: list[Any], entry: Entry) -> list[Stream]:
    return list(map(Stream, generators, entry.stream_origins, strict=False))


class LoadedContext:
    def __init__(self, context: Context, load_stored: StoredLoader | None = None) -> None:
        self.context = context
        self.load_stored = load_stored
        self.definitions = {definition.token: definition for definition in context.definitions}
        self.entries = {slot.key: entry for entry in context.entries for slot in entry.slots}
        self.objects: dict[Token, Any] = {}  # the definitions that have been created or found; this keeps them alive
        self.private_copies: dict[Key, EntryCopy] = {}  # by the first slot of the entry
        # These hold until another context changes a slot.
        self.installed_keys: set[Key] = set()
        self.streams: dict[int, Stream] = {}  # by id
        self.write_count = -1  # the installer's, when this context was last active
        self._wildcards = dict(context.wildcards)

    def list_reachable(self, keys: Iterable[Key], is_excluded: Callable[[Key], bool]) -> list[Key]:
        """Return `keys` and all that they depend on, each after its dependencies where there is no cycle.

        `is_excluded` filters the keys.
        """
        ordered: list[Key] = []
        visited: set[Key] = set()
        path: list[tuple[Key | None, Iterator[Key]]] = [(None, iter(keys))]
        while path:
            for key in path[-1][1]:
                if key not in visited and not is_excluded(key):
                    visited.add(key)
                    path.append((key, iter(self._get_dependencies(key))))
                    break
            else:
                if finished_key := path.pop()[0]:
                    ordered.append(finished_key)
        return ordered

    def list_entries(self, keys: list[Key]) -> list[Entry]:
        """Return the entries of `keys`. Those whose loading may call the user's functions come last."""
        entries = {id(entry): entry for key in keys if (entry := self.entries.get(key))}
        return sorted(entries.values(), key=lambda entry: entry.runs_user_code)

    def _get_dependencies(self, key: Key) -> list[Key]:
        if key[1] == DEFINITION:
            return definition.dependencies if (definition := self.definitions.get(key[0])) else []
        return entry.dependencies if (entry := self.entries.get(key)) else self._wildcards.get(key, [])

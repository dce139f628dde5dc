"""Builds the context of a task on the client, and reuses it for as long as nothing in it has changed."""

import linecache
import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import takewhile
from types import FunctionType
from typing import Any, Protocol
from weakref import WeakValueDictionary

from scaler.lru import LruCache
from scaler.protocol.values import INLINE_LIMIT_BYTES, Id
from scaler.serialization import installer, scope  # noqa: F401  (it creates the initial scope)
from scaler.serialization.context import DEFINITION, Context, Entry, Key, SlotVersion, Sources, encode
from scaler.serialization.library_extensions import is_extensible_class_token
from scaler.serialization.library_settings import encode_settings, read_settings, watch_settings
from scaler.serialization.modules import ModuleKind, get_module_kind
from scaler.serialization.payloads import Payload, compute_digest, get_size, join_chunks
from scaler.serialization.random_streams import get_stream_origin
from scaler.serialization.reachability import SEEDING_KEY, SOURCE_TEXT_KEY, Dependencies
from scaler.serialization.references import refuse_reference
from scaler.serialization.scope import Alias
from scaler.serialization.slot_records import Slot, SlotRecord, record_slots
from scaler.serialization.slots import watch_slot
from scaler.serialization.snapshot import Snapshot
from scaler.serialization.traversal import Traversal

MAX_CACHED_CONTEXTS = 128
# A larger slot is checked once for each call of `map`, and a smaller one also for each item of a lazy input.
MAX_SMALL_SLOT_BYTES = 2**16
GENERATED_DIGEST = (
    b"generated"  # the pickle of such a value varies with its library's caches, so only its identity counts
)


class PayloadStorage(Protocol):
    """Keeps payloads in the cluster for as long as their handles live."""

    def adopt(self, handle: Any) -> Any: ...

    def store(self, payload: Payload, inner_handles: tuple[Any, ...], identity: bytes) -> Any: ...


@dataclass(eq=False, slots=True)
class _OpaqueEntry:
    """An entry whose values are pickled again to see whether they have changed."""

    slots: list[Slot]
    version: tuple[bytes, list[int]]
    is_small: bool


@dataclass(eq=False, slots=True, weakref_slot=True)
class Capture:
    """A context, with all that is needed to check that it still describes the program."""

    roots: Dependencies
    context: Context
    reached: Dependencies
    classes: Dependencies  # those that a task's result can refer to by their tokens
    handle: Any  # None if tasks need no context
    aliases: dict[int, Alias]  # of the mutable objects in the slots, by id
    records: list[SlotRecord]  # which keep those objects alive; a cached capture has none that is opaque
    small_snapshot: Snapshot
    large_snapshot: Snapshot | None
    opaque_entries: list[_OpaqueEntry]
    sources: Sources | None
    setting_checks: list[Callable[[], bool]]


class Capturer:
    """Captures the contexts of one client. Without a `storage`, each context contains all of its payloads."""

    def __init__(
        self,
        storage: PayloadStorage | None = None,
        *,
        streams_output: bool = False,
        is_self_contained: bool = False,
        is_optional: bool = False,
    ) -> None:
        self._storage = storage
        self._streams_output = streams_output
        self._is_self_contained = is_self_contained
        self._is_optional = is_optional or is_self_contained
        self._contexts: LruCache[frozenset[Key], Capture] = LruCache(MAX_CACHED_CONTEXTS)
        self._records: WeakValueDictionary[Key, SlotRecord] = WeakValueDictionary()
        self._handles: WeakValueDictionary[bytes, Any] = WeakValueDictionary()  # by digest
        self._encoded_sources: tuple[Sources, bytes, bytes] | None = None
        self._lock = threading.RLock()

    def capture(self, roots: Dependencies, submission_index: int = 0) -> Capture:
        """Return the current context of the task `submission_index`, whose payloads depend on `roots`."""
        cache_key = frozenset(roots)
        with self._lock:
            if (cached := self._contexts.get(cache_key)) and (capture := self.validate(cached)):
                return capture
            cached, opaque_records = self._build(roots, submission_index)
            self._contexts.put(cache_key, cached)
            self._contexts.evict()
            return _add_opaque_records(cached, opaque_records)

    def validate(self, cached: Capture) -> Capture | None:
        """Return `cached`, completed with its opaque values, or None if anything in it has changed."""
        if not cached.small_snapshot.is_current():
            return None
        for is_unchanged in cached.setting_checks:
            if not is_unchanged():
                return None
        if cached.sources is not None and cached.sources is not scope.active.source_provider.get_sources():
            return None
        if cached.large_snapshot is not None and not cached.large_snapshot.is_current():
            return None
        if not cached.opaque_entries:
            return cached
        records = list(takewhile(bool, map(self._pickle_if_unchanged, cached.opaque_entries)))
        return _add_opaque_records(cached, records) if len(records) == len(cached.opaque_entries) else None  # type: ignore[arg-type]

    def are_small_slots_current(self, capture: Capture) -> bool:
        small_entries = [entry for entry in capture.opaque_entries if entry.is_small]
        return capture.small_snapshot.is_current() and all(map(self._pickle_if_unchanged, small_entries))

    def clear(self) -> None:
        """Release the cached contexts, and with them the stored sources and globals that no task needs."""
        with self._lock:
            self._contexts = LruCache(MAX_CACHED_CONTEXTS)

    def _pickle_if_unchanged(self, entry: _OpaqueEntry) -> SlotRecord | None:
        record = self._pickle(entry.slots)
        return record if (record.digest, record.value_ids) == entry.version else None

    def _pickle(self, slots: list[Slot]) -> SlotRecord:
        adopt = self._storage.adopt if self._storage else refuse_reference
        return record_slots(slots, adopt, is_self_contained=self._is_self_contained)

    def _get_record(self, slot: Slot) -> SlotRecord:
        record = self._records.get(slot[0])
        if not (
            record and record.slots[0][1] is slot[1] and record.snapshot is not None and record.snapshot.is_current()
        ):
            record = self._records[slot[0]] = self._pickle([slot])
        return record

    def _build(self, roots: Dependencies, submission_index: int) -> tuple[Capture, list[SlotRecord]]:
        traversal = Traversal(
            self._get_record, is_self_contained=self._is_self_contained, is_optional=self._is_optional
        )
        traversal.visit(roots)
        groups = _group_by_shared_objects(list(traversal.records.values()))
        records = [group[0] if len(group) == 1 else self._pickle([each.slots[0] for each in group]) for group in groups]
        handles: list[Any] = []
        context = Context(
            list(traversal.definitions.values()),
            [
                self._build_entry(group, record, traversal, handles, submission_index)
                for group, record in zip(groups, records, strict=True)
            ],
            list(traversal.wildcards.items()),
            script_texts=_read_script_texts(traversal.reached) if SOURCE_TEXT_KEY in traversal.reached else {},
            seeds_generators=SEEDING_KEY in traversal.reached,
            streams_output=self._streams_output,
        )
        sources, settings = None, watch_settings()
        if not self._is_self_contained:
            sources = self._add_sources(context, handles, traversal.needs_sources)
            context.settings = encode_settings(read_settings())
        handle = None
        if self._storage and context != Context():
            encoded = encode(context)
            handle = self._store(encoded, compute_digest(encoded), tuple(handles))
        opaque_records = [record for record in records if record.snapshot is None]
        other_records = [record for record in records if record.snapshot is not None]
        capture = Capture(
            roots,
            context,
            traversal.reached,
            {
                key: owner
                for key, owner in traversal.reached.items()
                if key[1] == DEFINITION and isinstance(owner, type) and not is_extensible_class_token(key[0])
            },
            handle,
            _index_aliases(other_records),
            [record for record in traversal.records.values() if record.snapshot is not None],
            *_combine_snapshots(traversal.snapshot, records),
            [
                _OpaqueEntry(record.slots, (record.digest, record.value_ids), _is_small(record))
                for record in opaque_records
            ],
            sources,
            settings,
        )
        return capture, opaque_records

    def _build_entry(
        self,
        group: list[SlotRecord],
        record: SlotRecord,
        traversal: Traversal,
        handles: list[Any],
        submission_index: int,
    ) -> Entry:
        """Return the entry of `record`, which pickles the slots of `group` together."""
        keys = [key for key, _ in record.slots]
        versions = [
            SlotVersion(key, *self._get_version(key, slot_record), _get_value_index(record.value_ids, index))
            for index, (key, slot_record) in enumerate(zip(keys, group, strict=True))
        ]
        is_in_worker = scope.active.registry.is_in_worker
        return Entry(
            versions,
            self._embed_or_store(record.payload, record.digest, record.handles, handles),
            [*record.dependencies, *(dependency for key in keys for dependency in traversal.extra_dependencies[key])],
            [0 if is_in_worker else get_stream_origin(generator, submission_index) for generator in record.generators],
            record.runs_user_code,
            record.is_generated,
            traversal.optional_keys.issuperset(keys),
            record.error,
        )

    def _get_version(self, key: Key, record: SlotRecord) -> tuple[bytes, int | None]:
        """Return the digest and generation of `record`, the slot `key`. Rebinding to an equal value is a change too."""
        registry = scope.active.registry
        digest = GENERATED_DIGEST if record.is_generated else record.digest
        if registry.is_in_worker or self._is_self_contained:
            installed = registry.slot_states.get(key[0], {}).get(key[1])
            return digest, installed.generation if getattr(installed, "digest", None) == digest else None  # type: ignore[union-attr]
        states = registry.slot_states.setdefault(key[0], {})
        version = digest, record.value_ids
        previous_version, generation = states.get(key[1], (version, 0))
        generation += previous_version != version
        states[key[1]] = version, generation
        return digest, generation

    def _add_sources(self, context: Context, handles: list[Any], is_needed: bool) -> Sources:
        provider = scope.active.source_provider
        sources = provider.get_sources(checks_reloads=True)
        script_imports, context.eager_imports = provider.get_script_imports()
        if sources and (
            is_needed or context.eager_imports or (script_imports and not scope.active.registry.is_in_worker)
        ):
            if not (self._encoded_sources and self._encoded_sources[0] is sources):
                encoded = encode(sources)
                self._encoded_sources = sources, encoded, compute_digest(encoded)
            _, encoded, digest = self._encoded_sources
            context.sources = self._embed_or_store(encoded, digest, (), handles)
        return sources

    def _embed_or_store(
        self, payload: Payload, digest: bytes, inner: tuple[Any, ...], handles: list[Any]
    ) -> bytes | Id:
        """Return a small `payload` itself. Store any other, add its handle to `handles`, and return its id."""
        if self._storage is None or (not inner and get_size(payload) <= INLINE_LIMIT_BYTES):
            return join_chunks(payload)
        handles.append(self._store(payload, digest, inner))
        return handles[-1].id  # type: ignore[no-any-return]

    def _store(self, payload: Payload, digest: bytes, inner_handles: tuple[Any, ...]) -> Any:
        assert self._storage
        if (handle := self._handles.get(digest)) is None:
            if get_size(payload) > MAX_SMALL_SLOT_BYTES:
                self._drop_outdated_contexts()
            handle = self._handles[digest] = self._storage.store(payload, inner_handles, digest)
        return handle

    def _drop_outdated_contexts(self) -> None:
        """Release the stored values of globals that the program has since replaced or deleted."""
        for cache_key in self._contexts:
            if not self._contexts.peek(cache_key).small_snapshot.is_current():
                self._contexts.pop(cache_key)


def _add_opaque_records(cached: Capture, records: list[SlotRecord]) -> Capture:
    """Return `cached` extended with `records`.

    The cache does not hold opaque values, so that it keeps no array alive that the program has deleted.
    """
    if not records:
        return cached
    return replace(cached, aliases=cached.aliases | _index_aliases(records), records=cached.records + records)


def _group_by_shared_objects(records: list[SlotRecord]) -> list[list[SlotRecord]]:
    groups: dict[SlotRecord, list[SlotRecord]] = {}  # for each record, a list that is shared by its whole group
    first_records: dict[int, SlotRecord] = {}  # by object id
    for record in records:
        group = groups[record] = [record]
        for other in {first_records[key] for key in first_records.keys() & record.mutable_objects.keys()}:
            if (other_group := groups[other]) is not group:
                group += other_group
                groups.update(dict.fromkeys(other_group, group))
        first_records.update(dict.fromkeys(record.mutable_objects, record))
    distinct_groups = {id(group): group for group in groups.values()}.values()
    return [sorted(group, key=lambda record: record.slots[0][0]) for group in distinct_groups]


def _read_script_texts(reached: Dependencies) -> dict[str, str]:
    """Return the files or notebook cells of the functions in `reached` that do not come from a module's source."""
    functions = [owner for owner in reached.values() if type(owner) is FunctionType]
    file_names = {
        function.__code__.co_filename
        for function in functions
        if get_module_kind(str(function.__globals__.get("__name__"))) is ModuleKind.SCRIPT
    }
    return {name: text for name in sorted(file_names) if (text := "".join(linecache.getlines(name)))}


def _get_value_index(value_ids: list[int], index: int) -> int:
    return value_ids.index(value_ids[index]) if value_ids[index] else index


def _is_small(record: SlotRecord) -> bool:
    return get_size(record.payload) <= MAX_SMALL_SLOT_BYTES


def _combine_snapshots(small_snapshot: Snapshot, records: list[SlotRecord]) -> tuple[Snapshot, Snapshot | None]:
    large_snapshot = Snapshot()
    for record in records:
        if record.snapshot is not None:
            (small_snapshot if _is_small(record) else large_snapshot).extend(record.snapshot)
        if record.snapshot is None or not _is_small(record):
            for (_, name), owner in record.slots:
                watch_slot(small_snapshot, owner, name)
    opaque_ids = {key for record in records if record.snapshot is None for key in record.value_ids}
    large_snapshot.seal()
    return small_snapshot.seal(released_ids=opaque_ids), large_snapshot if len(large_snapshot) else None


def _index_aliases(records: list[SlotRecord]) -> dict[int, Alias]:
    return {
        object_id: (record.slots[0][0], index)
        for record in records
        for object_id, (index, _) in record.mutable_objects.items()
    }

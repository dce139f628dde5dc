"""Loads a task's context, callable and arguments. Each task gets its own copy, except of a shared object."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

from scaler.lru import LruCache
from scaler.protocol.process import MIN_CACHED_MAPPING_BYTES
from scaler.protocol.values import Id, Stored, Value
from scaler.serialization.client_code import ClientCode
from scaler.serialization.context import Context, Key, Sources, decode_context, decode_sources
from scaler.serialization.loaded_context import LoadedContext
from scaler.serialization.paths import is_importable
from scaler.serialization.payloads import load, load_with_memo
from scaler.serialization.pickler import RECONSTRUCTORS
from scaler.serialization.random_streams import Stream
from scaler.serialization.references import load_with_resolver
from scaler.serialization.snapshot import Mutability, Snapshot, get_mutability
from scaler.storage.local.files import get_view
from scaler.storage.object_manager import ObjectManager
from scaler.system.memory import PrivateMapping

# Small and large payloads have separate limits, so that a stream of closures does not evict a model.
MAX_SMALL_CACHE_BYTES = 32 * 2**20
MIN_LARGE_PAYLOAD_BYTES = 2**20
ENTRY_OVERHEAD_BYTES = 8 * 2**10  # about what a small function takes once it is loaded
MAX_MAPPINGS = 8

_CONSTANT_TYPES = frozenset({str, bytes, tuple})  # most of a memo

type _CacheKey = tuple[int, bytes | str]
"""The owner, and the key of a stored payload or the identity of an inline one."""


@dataclass(eq=False, slots=True)
class _CacheEntry:
    obj: Any
    required_keys: set[Key]  # what loading it installed, which a later context may have to update
    on_evicted: Callable[[], object] | None = None


class LoadedCallable:
    """A task's callable. It serves further tasks for as long as it is provably as it was loaded."""

    def __init__(self, content: Any, memo: dict[int, Any], code: ClientCode, *, is_self_contained: bool) -> None:
        self.function, streams = content
        self.memo = memo
        self.streams = [Stream(generator, origin) for generator, origin in streams]
        objects = [obj for obj in memo.values() if type(obj) not in _CONSTANT_TYPES and _is_mutable_copy(obj, code)]
        is_stateless = all(type(obj) is FunctionType and not _has_state(obj) for obj in objects)
        self.is_constant = is_self_contained and is_stateless
        self._snapshot = Snapshot()
        self.is_reusable = self.is_constant or (is_self_contained and self._snapshot.watch_objects(objects))
        if self.is_reusable:
            self._snapshot.seal()

    def is_unchanged(self) -> bool:
        return self.is_constant or self._snapshot.is_current()


class TaskLoader:
    """`large_cache_bytes` limits the shared objects and large globals that the process keeps, by serialized size."""

    def __init__(self, get_objects: Callable[[], ObjectManager], large_cache_bytes: int) -> None:
        self.values: dict[Id, Value] = {}  # the inputs of the running batch
        self.owner = 0
        self.code = self._no_code = ClientCode()  # the active scope
        self._get_objects = get_objects
        self._small_cache: LruCache[_CacheKey, _CacheEntry] = LruCache(MAX_SMALL_CACHE_BYTES)
        self._large_cache: LruCache[_CacheKey, _CacheEntry] = LruCache(large_cache_bytes)
        self._keys_by_owner: dict[int, set[_CacheKey]] = {}
        self._mappings: LruCache[str, PrivateMapping] = LruCache(MAX_MAPPINGS)

    def enter_context(self, context_id: Id) -> Context:
        """Make the context with `context_id`, or for 0 an empty one, the present one of `code`."""
        value = self.values[context_id] if context_id else _EMPTY_CONTEXT
        entry = self._get_entry(value) or self._put_entry(value, _CacheEntry(self._load_context(value), set()))
        for held_id in value.references:
            self._get_entry(self.values[held_id])  # marks it as used
        self.code.enter(*entry.obj)
        return entry.obj[0].context  # type: ignore[no-any-return]

    def get_callable(self, function_id: Id) -> LoadedCallable:
        """Return the callable with `function_id`, as the client pickled it."""
        value = self.values[function_id]
        if (entry := self._get_entry(value)) and entry.obj.is_unchanged():
            self.code.require(entry.required_keys)
        else:
            self._remove_entry(self._get_cache_key(value))
            self.code.callable_memo = {}  # so that the last copy's mapping can be used again
            entry = self._load_entry(partial(self._load_callable, value))
            if entry.obj.is_reusable:
                self._put_entry(value, entry)
        self.code.callable_memo = entry.obj.memo
        return entry.obj  # type: ignore[no-any-return]

    def load_arguments(self, arguments: bytes | Id) -> Any:
        if isinstance(arguments, bytes):
            return load_with_resolver(self._resolve, load, arguments)
        return self._resolve(arguments)

    def end_batch(self, *, keeps_callable: bool) -> None:
        """Evict excess cache entries, except the batch's inputs. Clear the callable's memo unless `keeps_callable`."""
        for cache in (self._small_cache, self._large_cache):
            if cache.total_size > cache.size_limit:
                pinned_keys = set(map(self._get_cache_key, self.values.values()))
                for key in cache.list_excess(pinned_keys.__contains__):
                    self._remove_entry(key)
        self.values = {}
        if not keeps_callable:
            self.code.callable_memo = {}

    def evict_objects(self, store_keys: list[str]) -> None:
        for store_key in store_keys:
            self._mappings.pop(store_key)
            for owner in self._keys_by_owner:
                self._remove_entry((owner, store_key))

    def evict_owner(self, owner: int) -> None:
        for key in self._keys_by_owner.pop(owner, ()):
            self._small_cache.pop(key)
            self._large_cache.pop(key)
        if owner == self.owner:
            self.owner, self.code = 0, self._no_code

    def _load_context(self, value: Value) -> tuple[LoadedContext, Sources | None]:
        context = decode_context(self._read(value)) if value.data else Context()
        sources = None
        if context.sources:
            is_inline = isinstance(context.sources, bytes)
            holder = Value(context.sources, identity=context.sources) if is_inline else self.values[context.sources]  # type: ignore[arg-type,index]
            entry = self._get_entry(holder) or self._put_entry(
                holder, _CacheEntry(decode_sources(self._read(holder)), set())
            )
            sources = entry.obj
        return LoadedContext(context, self._load_globals), sources

    def _load_globals(self, value_id: Id) -> tuple[Any, dict[int, Any]]:
        value = self.values[value_id]
        self._put_entry(value, _CacheEntry(None, set(), partial(self.code.uninstall_payload, value_id)))
        return self._load(value, load_with_memo)

    def _load_callable(self, value: Value) -> LoadedCallable:
        content, memo = self._load(value, load_with_memo)
        # The memo does not show what is within a future's result, nor within a global.
        return LoadedCallable(
            content, memo, self.code, is_self_contained=not (value.references or self.code.has_aliases)
        )

    def _load_entry(self, load_object: Callable[[], Any]) -> _CacheEntry:
        code = self.code
        outer_keys, code.required_keys = code.required_keys, set()
        try:
            entry = _CacheEntry(load_object(), code.required_keys)
        finally:
            code.required_keys = outer_keys
        code.require(entry.required_keys)
        return entry

    def _resolve(self, value_id: Id, _kind: int = 0) -> Any:
        value = self.values[value_id]
        if not value.identity:
            return load(value.data) if type(value.data) is bytes and not value.references else self._load(value, load)
        if entry := self._get_entry(value):
            self.code.require(entry.required_keys)
            return entry.obj
        return self._put_entry(value, self._load_entry(partial(self._load, value, load))).obj

    def _load[T](self, value: Value, load_payload: Callable[[bytes | memoryview], T]) -> T:
        payload = self._read(value)
        return load_with_resolver(self._resolve, load_payload, payload) if value.references else load_payload(payload)

    def _read(self, value: Value) -> bytes | memoryview:
        """Return the payload of `value`. An unmodified mapping is reused, since mapping costs as much as reading."""
        if isinstance(stored := value.data, bytes):
            return stored
        mapping = self._mappings.pop(stored.key)
        content = mapping if mapping and mapping.is_reusable() else self._get_objects().read(stored)
        if isinstance(content, PrivateMapping) and stored.size >= MIN_CACHED_MAPPING_BYTES:
            self._mappings.put(stored.key, content)
            self._mappings.evict()
        return get_view(content)

    def _get_cache_key(self, value: Value) -> _CacheKey:
        return self.owner, value.data.key if isinstance(value.data, Stored) else value.identity

    def _get_entry(self, value: Value) -> _CacheEntry | None:
        key = self._get_cache_key(value)
        return self._small_cache.get(key) or self._large_cache.get(key)

    def _put_entry(self, value: Value, entry: _CacheEntry) -> _CacheEntry:
        key = self._get_cache_key(value)
        size = value.data.size if isinstance(value.data, Stored) else len(value.data)
        cache = self._large_cache if size >= MIN_LARGE_PAYLOAD_BYTES else self._small_cache
        self._keys_by_owner.setdefault(self.owner, set()).add(key)
        return cache.put(key, entry, size + ENTRY_OVERHEAD_BYTES)

    def _remove_entry(self, key: _CacheKey) -> None:
        if entry := self._small_cache.pop(key) or self._large_cache.pop(key):
            self._keys_by_owner[key[0]].discard(key)
            if entry.on_evicted:
                entry.on_evicted()


_EMPTY_CONTEXT = Value(identity=b"empty")


def _is_mutable_copy(obj: object, code: ClientCode) -> bool:
    if type(obj) is FunctionType:
        return not (obj in RECONSTRUCTORS or code.registry.get_token(obj) or is_importable(obj))
    return get_mutability(type(obj)) is not Mutability.CONSTANT


def _has_state(function: FunctionType) -> bool:
    return bool(function.__closure__ or function.__defaults__ or function.__kwdefaults__ or vars(function))

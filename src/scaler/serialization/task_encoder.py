"""Turns a callable and its arguments into payloads, and finds the context that they need."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pickle import dumps
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

from scaler.errors import ScalerError
from scaler.serialization.bytecode import get_usage
from scaler.serialization.capture import MAX_SMALL_SLOT_BYTES, Capture, Capturer, PayloadStorage
from scaler.serialization.paths import CachedFunction
from scaler.serialization.payloads import Payload, compute_digest, get_size
from scaler.serialization.pickler import Pickler
from scaler.serialization.random_streams import find_generators, get_stream_origin
from scaler.serialization.reachability import Dependencies
from scaler.serialization.references import HandleCollector
from scaler.serialization.scope import Alias
from scaler.serialization.self_contained import BASIC_TYPES, dump_self_contained, make_serialization_error
from scaler.serialization.serializer import Codec
from scaler.serialization.snapshot import Snapshot

type Arguments = tuple[Any, ...] | list[Any]
"""The positional arguments of a call, or a list of those and its keyword arguments."""

MAX_NAME_LENGTH = 200
MAX_CACHED_CALLABLES = 1024  # one that refers to itself never leaves the cache by itself
MAX_ACCUMULATED_ROOTS = 256
ITEM_INDEX_BITS = 32  # a submission index numbers the call of `submit` or `map`, and then the item

_NAMED_CALLABLE_TYPES = FunctionType, BuiltinFunctionType, CachedFunction, type

_idle_picklers: list[Pickler] = []


@dataclass(eq=False, slots=True)
class _PickledCallable:
    handle: Any
    name: str
    key: str
    dependencies: Dependencies
    aliases: dict[int, Alias]  # of its mutable objects, by id
    snapshot: Snapshot | None
    is_small: bool
    is_reference: bool  # the payload only names the callable, so it never changes
    last_capture: Callable[[], Capture | None] | None = None  # a weak reference, for arguments that need no code


@dataclass(eq=False, slots=True)
class PreparedCall:
    """A callable as it was at one call of `submit` or `map`. Encoding arguments sets the fields from `capture` on."""

    function: Any
    pickled: _PickledCallable
    indexes: Iterator[int]
    first_index: int
    live_objects: list[Any]  # those that the aliases, or the results, refer to
    is_input_lazy: bool = False  # reading an item runs the user's code, which may change the context
    capture: Capture | None = None
    handle: Any = None
    context_handle: Any = None
    aliases: dict[int, Alias] | None = None

    @property
    def name(self) -> str:
        return self.pickled.name

    @property
    def key(self) -> str:
        return self.pickled.key

    @property
    def result_dependencies(self) -> Dependencies:
        """The classes that a task which reads the last task's result must have in its context."""
        return self.capture.classes if self.capture else {}


class TaskEncoder:
    """Encodes the tasks of one client."""

    def __init__(self, storage: PayloadStorage, capturer: Capturer, codec: Codec | None) -> None:
        self._storage = storage
        self._capturer = capturer
        self._codec = codec
        self._callables: WeakKeyDictionary[Any, _PickledCallable] = WeakKeyDictionary()
        self._handles: WeakValueDictionary[bytes, Any] = WeakValueDictionary()  # by digest

    def prepare_call(self, function: Callable[..., Any], call_number: int) -> PreparedCall:
        """Pickle `function` for the call `call_number`, unless it is provably unchanged.

        Equal content is stored once.
        """
        first_index = call_number << ITEM_INDEX_BITS
        live_objects: list[Any] = []
        pickled = self._get_pickled(function, first_index, live_objects)
        return PreparedCall(function, pickled, count(first_index), first_index, live_objects)

    def encode_arguments(
        self,
        call: PreparedCall,
        argument_sets: Iterable[Arguments],
        add_task: Callable[[Payload, tuple[Any, ...], int], object],
    ) -> None:
        """Call `add_task` with the payload, handles and submission index of each of `argument_sets`.

        `call` then has the function and the context for that task. Each task is added before the next arguments are
        read, since a generator may modify an object and yield it again.
        """
        if self._codec:
            argument_sets = map(self._codec.wrap_arguments, argument_sets)
        for arguments in argument_sets:
            if type(arguments) is tuple and BASIC_TYPES.issuperset(map(type, arguments)):
                if call.capture is None or call.is_input_lazy:
                    self._bind(call, {})
                add_task(dumps(arguments, 5), (), next(call.indexes))
            else:
                add_task(*self._pickle_arguments(call, arguments), next(call.indexes))

    def encode_object(self, obj: object, *, is_self_contained: bool) -> tuple[Payload, tuple[Any, ...], Dependencies]:
        """Return the payload of `obj`, its handles, and what the context of a task that reads it must have."""
        obj = self._codec.wrap(obj) if self._codec else obj
        if is_self_contained:
            payload, handles = dump_self_contained(obj, self._storage.adopt)
            return payload, handles, _add_handle_dependencies({}, handles)
        pickler = Pickler()
        payload, handles = self._dump(partial(pickler.dump_payload, obj), "the object")
        return payload, handles, _add_handle_dependencies(pickler.dependencies, handles)

    def _pickle_arguments(self, call: PreparedCall, arguments: Arguments) -> tuple[Payload, tuple[Any, ...]]:
        """Return the payload and the handles of `arguments`, and make the context of `call` cover them."""
        try:
            pickler = _idle_picklers.pop()
        except IndexError:
            pickler = Pickler()
        with HandleCollector(self._storage.adopt) as collector:
            try:
                payload = pickler.dump_payload(arguments)
            except ScalerError:
                raise
            except Exception as error:
                raise make_serialization_error("an argument", error) from error
            dependencies, handles = pickler.dependencies, ()
            if collector.handles:
                dependencies = _add_handle_dependencies(dependencies, handles := collector.take_handles())
            if dependencies or call.capture is None or call.is_input_lazy:
                self._bind(call, dependencies)
            if call.aliases and not call.aliases.keys().isdisjoint(pickler.memo.copy()):
                payload = pickler.dump_with_aliases(arguments, call.aliases)
                handles = collector.take_handles()
        pickler.reset()
        _idle_picklers.append(pickler)
        return payload, handles

    def _get_pickled(self, function: Callable[..., Any], first_index: int, live_objects: list[Any]) -> _PickledCallable:
        try:
            pickled = self._callables[function]
            if pickled.is_reference or (pickled.snapshot is not None and pickled.snapshot.is_current(function)):
                return pickled
            is_repeated = True
        except KeyError, TypeError:
            is_repeated = False
        if not callable(function):
            raise TypeError(f"a task needs a function, and {type(function).__name__!r} is not callable")
        # A closure that is created for one call is never seen again, so a snapshot is taken only from the second.
        pickled = self._pickle_callable(function, first_index, live_objects, {}, takes_snapshot=is_repeated)
        if len(self._callables) >= MAX_CACHED_CALLABLES:
            self._callables.clear()
        with suppress(TypeError):  # not every callable has a hash and weak references
            # A method is created anew at each access, so its object keeps its payload in the cluster.
            self._callables[function.__self__ if isinstance(function, MethodType) else function] = pickled
        return pickled

    def _pickle_callable(
        self,
        function: Any,
        first_index: int,
        live_objects: list[Any],
        aliases: dict[int, Alias],
        *,
        takes_snapshot: bool = False,
    ) -> _PickledCallable:
        """Pickle (function, streams), with `aliases` in place of the objects that it shares with slots."""
        name, pickler = get_function_name(function), Pickler()
        description = f"the function {name}"
        portable = self._codec.wrap_function(function) if self._codec else function
        payload, handles = self._dump(partial(pickler.dump_payload, (portable, ())), description)
        mutable_objects = pickler.find_mutable_objects()
        streams = _list_streams([obj for _, obj in mutable_objects.values()], aliases, first_index)
        if streams or aliases:
            payload, handles = self._dump(partial(pickler.dump_with_aliases, (portable, streams), aliases), description)
            mutable_objects = pickler.find_mutable_objects()
        objects = [obj for _, obj in mutable_objects.values()]
        live_objects[:] = objects
        dependencies = _add_handle_dependencies(pickler.dependencies, handles)
        snapshot = None
        if self._codec:
            dependencies = dependencies | _find_dependencies(function)
        elif takes_snapshot and pickler.snapshot.watch_objects(objects):
            snapshot = pickler.snapshot.seal(function)
        digest = compute_digest(payload)
        if (handle := self._handles.get(digest)) is None:
            handle = self._handles[digest] = self._storage.store(payload, handles, digest)
        own_aliases: dict[int, Alias] = {key: (None, index) for key, (index, _) in mutable_objects.items()}
        is_reference = not (objects or self._codec) and isinstance(function, _NAMED_CALLABLE_TYPES)
        is_small = get_size(payload) <= MAX_SMALL_SLOT_BYTES
        return _PickledCallable(
            handle, name, _get_function_key(function), dependencies, own_aliases, snapshot, is_small, is_reference
        )

    def _bind(self, call: PreparedCall, dependencies: Dependencies) -> None:
        """Make the context of `call` cover `dependencies`."""
        pickled = call.pickled
        if capture := call.capture:
            if not self._has_input_changed_code(call, capture) and dependencies.keys() <= capture.reached.keys():
                return
            pickled = call.pickled
            call.live_objects += capture.classes.values()
            dependencies = dependencies | (capture.roots if len(capture.roots) < MAX_ACCUMULATED_ROOTS else {})
        if dependencies:
            capture = self._capturer.capture(pickled.dependencies | dependencies, call.first_index)
        elif not (
            (cached := pickled.last_capture and pickled.last_capture()) and (capture := self._capturer.validate(cached))
        ):
            capture = self._capturer.capture(pickled.dependencies, call.first_index)
            pickled.last_capture = ref(capture)
        assert capture
        aliases = capture.aliases
        if self._codec:  # a custom serializer's output is opaque
            aliases = {}
        elif pickled.aliases:
            if not aliases.keys().isdisjoint(pickled.aliases):
                objects: list[Any] = []
                call.live_objects.append(objects)
                pickled = self._pickle_callable(call.function, call.first_index, objects, aliases)
            aliases = pickled.aliases | aliases if aliases else pickled.aliases
        call.capture, call.handle, call.context_handle, call.aliases = capture, pickled.handle, capture.handle, aliases

    def _has_input_changed_code(self, call: PreparedCall, capture: Capture) -> bool:
        """Return whether a lazy input changed a small callable (re-pickled in `call`) or slot of `capture`."""
        if not call.is_input_lazy:
            return False
        previous = call.pickled
        if previous.is_small and previous.aliases:
            call.pickled = self._get_pickled(call.function, call.first_index, call.live_objects)
        is_same_callable = (
            call.pickled.handle is previous.handle and call.pickled.aliases.keys() == previous.aliases.keys()
        )
        return not (is_same_callable and self._capturer.are_small_slots_current(capture))

    def _dump(self, dump: Callable[[], Payload], description: str) -> tuple[Payload, tuple[Any, ...]]:
        try:
            with HandleCollector(self._storage.adopt) as collector:
                return dump(), collector.take_handles()
        except ScalerError:
            raise
        except Exception as error:
            raise make_serialization_error(description, error) from error


def get_function_name(function: Any) -> str:
    function = _unwrap_partial(function)
    return str(getattr(function, "__qualname__", None) or type(function).__qualname__)[:MAX_NAME_LENGTH]


def _get_function_key(function: Any) -> str:
    """Return what identifies `function` in the scheduler's duration estimates: its module, name and code."""
    inner = _unwrap_partial(function)
    code = getattr(inner, "__code__", None)
    digest = get_usage(code).digest if type(code) is CodeType else ""
    return f"{str(getattr(inner, '__module__', ''))[:MAX_NAME_LENGTH]}:{get_function_name(inner)}:{digest}"


def _unwrap_partial(function: Any) -> Any:
    while isinstance(function, partial):
        function = function.func
    return function


def _add_handle_dependencies(dependencies: Dependencies, handles: tuple[Any, ...]) -> Dependencies:
    for handle in handles:
        if handle.code_dependencies:
            dependencies = dependencies | handle.code_dependencies if dependencies else handle.code_dependencies
    return dependencies


def _find_dependencies(obj: object) -> Dependencies:
    """Return what `obj` depends on, as far as it can be pickled."""
    pickler = Pickler()
    with suppress(Exception), HandleCollector(lambda handle: handle):
        pickler.dump_payload(obj)
    return pickler.dependencies


def _list_streams(objects: list[Any], aliases: dict[int, Alias], first_index: int) -> list[tuple[Any, int]]:
    """Return the generators that the functions among `objects` capture. Any other is copied, like an argument."""
    if not find_generators(objects):
        return []
    pickler = Pickler()
    with HandleCollector(lambda handle: handle):
        pickler.dump_payload([obj for obj in objects if type(obj) is FunctionType])
    generators = find_generators(pickler.list_mutable_objects())
    return [
        (generator, get_stream_origin(generator, first_index))
        for generator in generators
        if id(generator) not in aliases
    ]

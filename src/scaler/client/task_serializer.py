"""Serializes the program's functions, arguments and objects into calls and values for a session."""

import os
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import CancelledError
from functools import partial
from itertools import count
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from scaler import task_context
from scaler.client.core.records import ObjectPin, Scope, Submission, needs_pin
from scaler.client.future import ScalerFuture
from scaler.client.session import Session
from scaler.errors import ConfigurationError, ScalerError, SerializationError
from scaler.protocol.frames import MAX_FRAME_BYTES
from scaler.protocol.values import (
    CANCELLED,
    INLINE_LIMIT_BYTES,
    Call,
    Failure,
    FailureKind,
    Id,
    Profiling,
    Value,
    create_failure,
)
from scaler.serialization import named
from scaler.serialization.capture import Capturer
from scaler.serialization.outcomes import dump_exception
from scaler.serialization.payloads import Payload, compute_digest, get_chunks, get_size
from scaler.serialization.references import HandleCollector
from scaler.serialization.self_contained import dump_self_contained
from scaler.serialization.serializer import Codec
from scaler.serialization.task_encoder import MAX_NAME_LENGTH, Arguments, PreparedCall, TaskEncoder

type Handles = tuple[ScalerFuture[Any], ...]

# A task's inline inputs must fit in one frame, with space left for the other tasks in that frame.
MAX_SMALL_INPUT_BYTES = MAX_FRAME_BYTES * 3 // 4

# Shared by all clients, so that a later client does not repeat the random streams of an earlier one.
_call_numbers = count()


class NamedCall(NamedTuple):
    """The counterpart of `PreparedCall` for a function that workers offer by name."""

    name: str
    handle: ScalerFuture[Any]
    context_handle: None = None
    result_dependencies: None = None


class TaskSerializer:
    """Serializes for one `scope` of `session`, with `codec` if given. `streams_output` forwards the tasks' output."""

    def __init__(
        self, session: Session, codec: Codec | None = None, streams_output: bool = False, scope: Scope | None = None
    ) -> None:
        self.session = session
        self.epoch = session.epoch  # the cached functions and contexts are valid only while it is the session's
        self.scope = scope or Scope()
        self.codec = codec
        self._streams_output = streams_output or bool(task_context.current and task_context.current.streams_output)
        # A weak proxy avoids a reference cycle, so that dropping this object releases its cached objects immediately.
        storage = weakref.proxy(self)
        self.encoder = TaskEncoder(storage, Capturer(storage, streams_output=self._streams_output), codec)
        self._named_calls: dict[str, NamedCall] = {}
        # The proxies of each future, by whether their value is MessagePack.
        self._proxy_futures: WeakKeyDictionary[ScalerFuture[Any], dict[bool, ScalerFuture[Any]]] = WeakKeyDictionary()

    def copy_settings(self, session: Session, scope: Scope | None = None) -> TaskSerializer:
        """Return a serializer with the same settings and empty caches, for `session` and `scope` or a new scope."""
        return TaskSerializer(session, self.codec, self._streams_output, scope)

    def prepare_call(self, function: Callable[..., Any]) -> PreparedCall:
        """Serialize `function` for one call of `submit` or `map`."""
        if task := task_context.current:  # counted within the parent, which may run on any worker
            task.call_count += 1
            return self._get_nested_encoder(task).prepare_call(function, task.call_count)
        return self.encoder.prepare_call(function, next(_call_numbers))

    def _get_nested_encoder(self, task: task_context.TaskContext) -> TaskEncoder:
        """A task often opens a client for one call, so a process's clients share their functions and contexts."""
        if self.codec or not self.session.is_nested:
            return self.encoder
        key = self.session, self.epoch, self._streams_output
        if (shared := task.shared_serializers.get(key)) is None:
            shared = task.shared_serializers[key] = TaskSerializer(self.session, None, self._streams_output)
        return shared.encoder

    def prepare_named_call(self, name: str) -> NamedCall:
        """Return the call of the function that workers offer as `name`."""
        if (call := self._named_calls.get(name)) is None:
            if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME_LENGTH:
                raise ConfigurationError(
                    f"a function's name must be a string of 1 to {MAX_NAME_LENGTH} characters, not {name!r}"
                )
            payload = named.encode(name, "the name")
            # It stays inline even when other values may not, since a worker finds the function by it.
            handle: ScalerFuture[Any] = ScalerFuture(self.session.allocate_id(), self.scope, self.session)
            handle.resolve(handle.id, Value(payload, identity=compute_digest(payload)), None)
            call = self._named_calls[name] = NamedCall(name, handle)
        return call

    def add_calls(
        self,
        submission: Submission,
        prepared: PreparedCall | NamedCall,
        argument_sets: Iterable[Arguments],
        first_id: Id,
        timeout_seconds: float,
        profiling: Profiling,
    ) -> None:
        """Append to `submission` a call of `prepared` for each of `argument_sets`, with ids counting from `first_id`.

        Each call gets `timeout_seconds` and `profiling`, and is appended after its inputs.
        """
        calls, inline_limit_bytes = submission.calls, self.session.inline_limit_bytes
        function: Any = None
        context: Any = None

        def add_call(payload: Payload, dependencies: Handles, index: int = 0) -> None:
            """Append the call with the arguments `payload`, `dependencies` and the submission index `index`."""
            nonlocal function, context
            if prepared.handle is not function or prepared.context_handle is not context:
                function, context = prepared.handle, prepared.context_handle
                submission.inputs += (function, context) if context else (function,)
            arguments: bytes | Id
            if type(payload) is bytes and len(payload) <= inline_limit_bytes:
                arguments = payload
                submission.inline_argument_bytes += len(payload)
            else:
                dependencies = (self.store(payload, dependencies, is_argument=True),)
                arguments = dependencies[0].id
                submission.stored_argument_bytes += get_size(payload)
            ids: tuple[Id, ...] = ()
            if dependencies:
                submission.inputs += dependencies
                ids = tuple([handle.id for handle in dependencies])
            context_id = context.id if context else 0
            calls.append(
                Call(first_id + len(calls), function.id, arguments, ids, timeout_seconds, profiling, context_id, index)
            )

        if isinstance(prepared, NamedCall):
            with HandleCollector(self._adopt_as_message_pack) as collector:
                for arguments in argument_sets:
                    add_call(named.encode(arguments, "an argument"), collector.take_handles())
        else:
            encoder = self._get_nested_encoder(task_context.current) if task_context.current else self.encoder
            encoder.encode_arguments(prepared, argument_sets, add_call)

    def store_object(self, obj: Any, *, is_shared: bool) -> ScalerFuture[Any]:
        """Store `obj`, and return a finished future for it. If `is_shared`, each worker process loads it only once."""
        # A nested client's object may be returned to a process that lacks its classes, so it embeds them.
        is_self_contained = bool(task_context.current)
        payload, inner_handles, dependencies = self.encoder.encode_object(obj, is_self_contained=is_self_contained)
        handle = self.store(payload, inner_handles, os.urandom(16) if is_shared else b"")
        handle.code_dependencies = dependencies
        return handle

    def store(
        self, payload: Payload, inner_handles: Handles, identity: bytes = b"", *, is_argument: bool = False
    ) -> ScalerFuture[Any]:
        """Keep `payload`, which refers to `inner_handles`, in the cluster while the returned handle is referenced.

        Workers cache it under `identity`, if given. If `is_argument`, it is sent only along with its task.
        """
        value = self._create_value(payload, inner_handles, identity)
        handle: ScalerFuture[Any] = ScalerFuture(self.session.allocate_id(), self.scope, self.session)
        handle.resolve(handle.id, value, ObjectPin(value, inner_handles, self.scope) if needs_pin(value) else None)
        if handle.pin:
            self.session.add_object(handle, is_argument=is_argument)
        return handle

    def adopt(self, handle: ScalerFuture[Any]) -> ScalerFuture[Any]:
        """Return `handle`, or a proxy for it if it belongs to another session or `clear()` has dropped its value."""
        if handle.session is self.session and not (handle.pin and handle.pin.scope.is_cleared):
            return handle
        return self._get_proxy_future(handle, is_message_pack=False)

    def _adopt_as_message_pack(self, handle: ScalerFuture[Any]) -> ScalerFuture[Any]:
        """Like `adopt`, but also replace `handle` if its value is pickled."""
        if handle.is_message_pack and handle.session is self.session:
            return self.adopt(handle)
        return self._get_proxy_future(handle, is_message_pack=True)

    def _get_proxy_future(self, source: ScalerFuture[Any], *, is_message_pack: bool) -> ScalerFuture[Any]:
        """Return a future that gets a copy of the result of `source`, as MessagePack if `is_message_pack`."""
        proxies = self._proxy_futures.setdefault(source, {})
        if (proxy := proxies.get(is_message_pack)) and (source.has_failed() or not proxy.has_failed()):
            return proxy
        proxy = ScalerFuture(self.session.allocate_id(), self.scope, self.session)
        proxy.is_message_pack = is_message_pack
        self.session.add_promise(proxy)
        # This is not a done callback, because an earlier callback may be waiting for a task that needs the proxy.
        if not source.add_listener((source.session.notifications.schedule, partial(self._schedule_copy, proxy))):
            self._copy_result(proxy, source)
        proxies[is_message_pack] = proxy
        return proxy

    def _schedule_copy(self, proxy: ScalerFuture[Any], source: ScalerFuture[Any]) -> None:
        assert source.value
        source.session.reader.run_in_background(source.value, partial(self._copy_result, proxy, source))

    def _copy_result(self, proxy: ScalerFuture[Any], source: ScalerFuture[Any]) -> None:
        """Resolve `proxy` to the result or exception of the finished future `source`."""
        inner_handles: Handles = ()
        try:
            try:
                result = source.result()
                if proxy.is_message_pack:
                    result = named.EncodedPayload(named.encode(result, "the value of a future or a reference"))
                payload, handles = dump_self_contained(result, self.adopt, "another client's result")
                value, inner_handles = self._create_value(payload, handles), handles
            except CancelledError:
                value = CANCELLED
            except BaseException as error:
                failure, payload = dump_exception(error)
                value = self._create_value(payload, (), failure=failure)
        except ScalerError as error:  # the exception could not be stored either
            value = create_failure(FailureKind.STORAGE, str(error))
        self.session.fulfill_promise(proxy.id, value, inner_handles)

    def _create_value(
        self, payload: Payload, inner_handles: Handles, identity: bytes = b"", failure: Failure | None = None
    ) -> Value:
        """Return a value with `inner_handles`, `identity` and `failure`. A large `payload` is written to the store."""
        if len(inner_handles) * INLINE_LIMIT_BYTES > MAX_SMALL_INPUT_BYTES:
            _check_inline_input_size(inner_handles)
        inner_ids = tuple([handle.id for handle in inner_handles])
        if isinstance(payload, bytes) and len(payload) <= self.session.inline_limit_bytes:
            return Value(payload, failure, inner_ids, identity)
        return Value(self.session.write_object(get_chunks(payload)), failure, inner_ids, identity)


def _check_inline_input_size(handles: Handles) -> None:
    """Raise `SerializationError` if the inline values of `handles` exceed a frame, which would end the session."""
    total_bytes = sum(len(data) for each in handles if each.value and isinstance(data := each.value.data, bytes))
    if total_bytes > MAX_SMALL_INPUT_BYTES:
        raise SerializationError(
            f"these {len(handles):,} futures have {total_bytes >> 20} MiB of small results, and one task takes at most "
            f"{MAX_SMALL_INPUT_BYTES >> 20} MiB: pass their results, or combine them in stages"
        )

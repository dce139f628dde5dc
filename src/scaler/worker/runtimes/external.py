"""Worker processes in other languages. The agent accesses the store for them, so they see only MessagePack values."""

import asyncio
import operator
import os
import signal
from collections import deque
from collections.abc import Callable, Coroutine, Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec import Raw, msgpack

from scaler.errors import MissingObjects, ScalerError, StorageError
from scaler.protocol.frames import MAX_FRAME_BYTES
from scaler.protocol.process import (
    CHANNEL_DESCRIPTOR,
    CONTROL_BLOCK_DESCRIPTOR,
    PROGRAM_PROTOCOL_VERSION,
    CallBatch,
    Calls,
    Finished,
    Offer,
    Preloaded,
    Result,
    Results,
)
from scaler.protocol.values import REFERENCE_EXTENSION, Call, FailureKind, Id, Stored, Value, create_failure
from scaler.serialization.exceptions import MAX_MESSAGE_LENGTH
from scaler.storage.local.files import get_view
from scaler.storage.object_manager import ObjectManager
from scaler.storage.transfer_pool import TransferPool, create_running_future
from scaler.transport.credentials import TOKEN_FILE_VARIABLE, TOKEN_VARIABLE

MAX_ARGUMENTS_BYTES = MAX_FRAME_BYTES - 2**20  # of one call; the remainder is for the rest of its frame
MAX_BATCH_BYTES = 2**24  # a larger batch is split, which bounds the agent's memory

type _Part = tuple[Calls, list[Finished]]  # part of a batch, and those of its calls that failed in the agent


def exec_program(command: tuple[str, ...], socket_descriptor: int, control_block_descriptor: int) -> None:
    """Replace this process with `command`, withholding the cluster's token.

    It inherits `socket_descriptor` and `control_block_descriptor`.
    """
    # Either descriptor may currently have the number that the other must get.
    socket_copy, control_block_copy = os.dup2(socket_descriptor, 100), os.dup2(control_block_descriptor, 101)
    os.dup2(socket_copy, CHANNEL_DESCRIPTOR)
    os.dup2(control_block_copy, CONTROL_BLOCK_DESCRIPTOR)
    os.closerange(CONTROL_BLOCK_DESCRIPTOR + 1, os.sysconf("SC_OPEN_MAX"))
    for signal_number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these, and exec would preserve that
        signal.signal(signal_number, signal.SIG_DFL)
    environment = {name: text for name, text in os.environ.items() if name not in (TOKEN_VARIABLE, TOKEN_FILE_VARIABLE)}
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        raise ScalerError(f"cannot run {command[0]}: {error.strerror}") from None


def find_offer_error(offer: Offer) -> str:
    """Return why the program that sent `offer` is refused, or an empty string."""
    if offer.version != PROGRAM_PROTOCOL_VERSION:
        return (
            f"the program uses version {offer.version} of the protocol, and this agent version "
            f"{PROGRAM_PROTOCOL_VERSION}: build it with the worker library of the same Scaler release"
        )
    return "" if offer.names else "the program offers no function"


def translate_message(message: Any) -> Any:
    """Convert a program's `message` to the one that a Python process would send."""
    if type(message) is Results:
        return Finished(message.first, list(map(_convert_result, message.results)), message.seconds)
    if type(message) is Offer:
        return Preloaded(find_offer_error(message), message.names)
    return message


def decode_result(journal_entry: bytes) -> Value:
    return _convert_result(msgpack.decode(journal_entry, type=Result))


def _convert_result(result: Result) -> Value:
    return (
        Value(result)
        if isinstance(result, bytes)
        else create_failure(FailureKind.EXCEPTION, result[0][:MAX_MESSAGE_LENGTH])
    )


def _list_stored_inputs(work: CallBatch) -> list[Stored]:
    """Return the stored inputs of `work`, the largest first, because the first selects the thread pool's queue."""
    objects = [value.data for value in work.inputs.values() if type(value.data) is Stored]
    return sorted(objects, key=operator.attrgetter("size"), reverse=True)


class CallTranslator:
    """Converts `CallBatch` to `Calls`, replacing references and stored arguments with their payloads."""

    def __init__(
        self,
        object_manager: ObjectManager,
        start_task: Callable[[Coroutine[Any, Any, Any]], object],
        send_calls: Callable[[int, Calls], None],
        report_failures: Callable[[int, list[Finished]], None],
    ) -> None:
        """`send_calls` sends to a process, by its number. `report_failures` reports calls on that process's behalf."""
        self._object_manager = object_manager
        self._thread_pool = TransferPool()
        self._start_task = start_task
        self._send_calls = send_calls
        self._report_failures = report_failures
        self._queues: dict[int, deque[CallBatch]] = {}  # by process number, while a batch is being read from the store

    def send_work(self, process_number: int, work: CallBatch) -> None:
        """Translate `work` and send it to `process_number`, after all earlier batches."""
        if process_number in self._queues:
            self._queues[process_number].append(work)
        elif _list_stored_inputs(work):
            self._queues[process_number] = deque([work])
            self._start_task(self._send_queued_work(process_number))
        else:
            for part in self._translate_work(work):
                self._send_part(process_number, *part)

    async def _send_queued_work(self, process_number: int) -> None:
        queue = self._queues[process_number]
        while queue:
            parts = self._translate_work(queue[0])
            objects = _list_stored_inputs(queue[0])
            while part := await self._translate_next_part(parts, objects):
                self._send_part(process_number, *part)
            queue.popleft()
        del self._queues[process_number]

    async def _translate_next_part(self, parts: Iterator[_Part], objects: list[Stored]) -> _Part | None:
        """Advance `parts`. If that reads `objects` from the store, do it on the thread pool."""
        if not objects:
            return next(parts, None)
        future: Future[_Part | None] = create_running_future()
        self._thread_pool.submit(lambda _: next(parts, None), objects, future)
        return await asyncio.wrap_future(future)

    def _send_part(self, process_number: int, calls: Calls, failures: list[Finished]) -> None:
        self._send_calls(process_number, calls)
        if failures:  # deferred, because the agent may be in the middle of executing commands
            asyncio.get_running_loop().call_soon(self._report_failures, process_number, failures)

    def _translate_work(self, work: CallBatch) -> Iterator[_Part]:
        """Yield `work` in parts of MAX_BATCH_BYTES, each with the calls whose arguments could not be loaded."""
        function_name = ""
        with suppress(ScalerError, ValueError):  # the program then reports an unknown function
            function_name = msgpack.decode(self._load_payload(work.calls[0].function, work), type=str)
        calls, batch_bytes = Calls(work.first, function_name, [], []), 0
        failures: list[Finished] = []
        for call_number, call in enumerate(work.calls, work.first):
            has_references = call.dependencies or type(call.arguments) is int
            arguments = self._load_arguments(call, work) if has_references else call.arguments
            payload = arguments if isinstance(arguments, bytes) else None
            payload_bytes = len(payload) if payload else 0
            batch_bytes += payload_bytes
            if batch_bytes > MAX_BATCH_BYTES and calls.arguments:
                yield calls, failures
                calls, failures, batch_bytes = Calls(call_number, function_name, [], []), [], payload_bytes
            if isinstance(arguments, Value):
                failures.append(Finished(call_number, [arguments], 0))
            calls.arguments.append(payload)
            calls.timeouts_seconds.append(call.timeout_seconds)
        yield calls, failures

    def _load_arguments(self, call: Call, work: CallBatch) -> bytes | Value:
        """Return the arguments of `call` with references resolved from `work.inputs`, or the call's failure."""
        try:
            if isinstance(call.arguments, bytes):
                arguments = self._resolve_references(call.arguments, work)
            else:
                arguments = self._load_payload(call.arguments, work)
        except MissingObjects as error:
            return create_failure(FailureKind.MISSING, str(error))
        except StorageError as error:
            return create_failure(FailureKind.STORAGE, str(error))
        except (ValueError, KeyError, RecursionError) as error:
            return create_failure(FailureKind.EXCEPTION, f"the arguments are not valid MessagePack: {error!r}")
        if len(arguments) > MAX_ARGUMENTS_BYTES:
            message = f"arguments of {len(arguments)} bytes are over the limit of {MAX_ARGUMENTS_BYTES} for a program"
            return create_failure(FailureKind.EXCEPTION, message)
        return arguments

    def _load_payload(self, input_id: Id, work: CallBatch) -> bytes:
        value = work.inputs[input_id]
        payload = (
            value.data if isinstance(value.data, bytes) else bytes(get_view(self._object_manager.read(value.data)))
        )
        return self._resolve_references(payload, work) if value.references else payload

    def _resolve_references(self, payload: bytes, work: CallBatch) -> bytes:
        def decode_extension(code: int, data: memoryview) -> object:
            if code != REFERENCE_EXTENSION:
                return msgpack.Ext(code, bytes(data))
            return partial(Raw, self._load_payload(int.from_bytes(data), work))  # `Raw` cannot be the key of a map

        return msgpack.encode(msgpack.decode(payload, ext_hook=decode_extension), enc_hook=operator.call)

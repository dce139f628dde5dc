"""Runs the calls that the agent sends, one at a time, and reports their results."""

import os
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from functools import cached_property, partial
from pickle import loads
from types import CoroutineType
from typing import Any

import msgspec

from scaler import task_context
from scaler.errors import ConfigurationError, SerializationError, StorageError
from scaler.protocol.messages import Evict, Welcome
from scaler.protocol.process import CallBatch, Finished, Preloaded, Skipped, ToProcess
from scaler.protocol.values import Call, Failure, FailureKind, Id, Profiling, Value, create_failure
from scaler.serialization import named
from scaler.serialization.client_code import ClientCode
from scaler.serialization.coroutines import await_if_coroutine
from scaler.serialization.importer import add_host_to_error
from scaler.serialization.outcomes import dump_exception
from scaler.serialization.payloads import PICKLE_START, Payload, get_chunks
from scaler.serialization.portable import pass_code_to_child_processes
from scaler.serialization.self_contained import dump_self_contained
from scaler.storage.object_manager import ObjectManager
from scaler.system.gpu import is_gpu_context_broken
from scaler.transport.connection import Connection
from scaler.worker.control_block import CURRENT_CALL, DEADLINE_NS, REVOKED_BELOW, ControlBlock
from scaler.worker.process.clients import ClientSwitcher, UnfitProcess
from scaler.worker.process.interrupts import InterruptHandler, TaskInterrupted, exit_after_subprocesses
from scaler.worker.process.output import StandardStreams
from scaler.worker.process.profiler import Profiler
from scaler.worker.process.shared_memory import track_only_created_shared_memory
from scaler.worker.process.startup import NamedFunctions, run_startup_code
from scaler.worker.process.task_loader import LoadedCallable, TaskLoader
from scaler.worker.process.timers import TimerTracker
from scaler.worker.settings import GroupSettings

NESTED_CACHE_SECONDS = 0.5  # an idle process then releases the code that it has stored for nested tasks
MAX_TIMEOUT_SECONDS = 1e9  # a longer one would overflow the control block's word

_encode = msgspec.msgpack.Encoder().encode


def serve_agent(
    stream: socket.socket, control_block: ControlBlock, settings: GroupSettings, token: str, memory_bytes: int
) -> None:
    """Serve the agent on `stream` until it disconnects, or until the process is unfit for further tasks."""
    connection = Connection(stream, ToProcess)
    os.register_at_fork(after_in_child=stream.close)  # a task's own child must never answer for it
    with suppress(OSError, UnfitProcess):
        worker_code, error, functions = ClientCode(), "", {}
        pass_code_to_child_processes()
        track_only_created_shared_memory()
        if settings.has_startup_code:
            try:
                functions = run_startup_code(worker_code, settings.preload, settings.function_modules)
            except ConfigurationError as configuration_error:
                error = str(configuration_error)
            connection.send([Preloaded(error, list(functions))])
        while error:  # the agent ends the group
            connection.receive()
        interrupts = InterruptHandler(control_block)  # before the switcher records the signal handlers
        switcher = ClientSwitcher(worker_code, memory_bytes)
        welcome = connection.receive()
        task = task_context.current = task_context.TaskContext(settings.scheduler, token, welcome.cluster_id)
        executor = Executor(connection, control_block, interrupts, welcome, task, switcher, functions, memory_bytes)
        # A blocked `recv` on this kind of socket also wakes, needlessly, when the agent reads what this process sent.
        while True:
            if connection.is_readable_within(NESTED_CACHE_SECONDS if task.shared_serializers else None):
                executor.handle_message(connection.receive())
            else:
                task.shared_serializers.clear()


class Executor:
    def __init__(
        self,
        connection: Connection,
        control_block: ControlBlock,
        interrupts: InterruptHandler,
        welcome: Welcome,
        task: task_context.TaskContext,
        switcher: ClientSwitcher,
        named_functions: NamedFunctions,
        memory_bytes: int,
    ) -> None:
        self._connection = connection
        self._control_block = control_block
        self._interrupts = interrupts
        self._welcome = welcome
        self._task = task
        self._switcher = switcher
        self._named_functions = named_functions
        self._loader = TaskLoader(lambda: self._objects, memory_bytes // 2)
        self._send_lock = threading.RLock()  # a task's threads may print at any time
        self._streams = StandardStreams(partial(interrupts.call_uninterrupted, self._send))
        self._timers = TimerTracker()
        self._profiler = Profiler()
        self._process_id = os.getpid()
        self._inline_limit_bytes = 0
        self._is_unfit = False
        # These describe the last call.
        self._function_id = self._context_id = 0
        self._function: Any = None  # set if the next call of the same function needs no preparation
        self._function_name = ""  # set for a named function

    def handle_message(self, message: CallBatch | Evict) -> None:
        if isinstance(message, CallBatch):
            self._run_batch(message)
        else:
            self._function, self._function_id = None, 0
            self._loader.evict_objects(message.keys)
            for owner in message.owners:
                self._task.shared_serializers.clear()
                self._loader.evict_owner(owner)
                self._switcher.release(owner)
        self._profiler.prepare()

    def _run_batch(self, work: CallBatch) -> None:
        """Switch to the owner of `work`, and run its calls.

        Each client has its own context variables, in which `decimal` and NumPy keep their settings.
        """
        if (client := self._switcher.client) is None or client.owner != work.owner:
            self._function, self._function_id = None, 0
            self._task.shared_serializers.clear()
            try:
                self._timers.cancel_timers()
                for evicted_owner in self._switcher.switch_to(work.owner):
                    self._loader.evict_owner(evicted_owner)
            except UnfitProcess:
                self._send([Skipped(work.first, len(work.calls))])
                raise
        assert self._switcher.client
        self._loader.values, self._loader.owner = work.inputs, work.owner
        self._inline_limit_bytes = work.inline_limit_bytes
        self._task.owner, self._task.depth = work.owner, work.depth
        self._switcher.client.variables.run(self._run_calls, work)
        if self._is_unfit:
            raise UnfitProcess
        self._loader.end_batch(keeps_callable=self._function is not None)
        self._streams.restore_descriptors()

    def _run_calls(self, work: CallBatch) -> None:
        control_block, words = self._control_block, self._control_block.words
        first_number = number = work.first
        end_number = first_number + len(work.calls)
        values: list[Value] = []
        started_at = time.perf_counter()
        if end_number - first_number > 1:
            control_block.reset_journal(first_number)
        for call in work.calls:
            if self._is_unfit:
                break
            words[CURRENT_CALL] = number
            if words[REVOKED_BELOW] > number:
                break
            try:
                value = self._run_profiled_call(call) if call.profiling else self._run_call(call)
            except UnfitProcess:
                self._is_unfit = True
                break
            values.append(value)
            number += 1
            if number < end_number and not control_block.append_to_journal(number - 1, _encode(value)):
                self._report([Finished(first_number, values, time.perf_counter() - started_at)])
                first_number, values, started_at = number, [], time.perf_counter()
                control_block.reset_journal(first_number)
        finished = Finished(first_number, values, time.perf_counter() - started_at)
        self._report([finished, Skipped(number, end_number - number)] if number < end_number else [finished])

    def _report(self, reports: list[Finished | Skipped]) -> None:
        self._streams.flush()
        self._send(reports)

    def _send(self, messages: list[Any]) -> None:
        with self._send_lock:
            self._connection.send(messages)

    def _run_profiled_call(self, call: Call) -> Value:
        self._profiler.start(call.profiling is Profiling.EXACT)
        value = self._run_call(call)
        value.profile = self._profiler.stop()
        return value

    def _run_call(self, call: Call) -> Value:
        task = self._task
        task.task, task.call_count = call.id, 0
        returned_handles: tuple[Any, ...] = ()
        try:
            result = self._invoke(call)
            if self._interrupts.is_interrupted:  # the task caught the interrupt, so its result may be partial
                raise TaskInterrupted
            payload, returned_handles = dump_self_contained(result, self._adopt, "the task's result")
            del result
            if type(payload) is bytes and not returned_handles and len(payload) <= self._inline_limit_bytes:
                value = Value(payload)
            else:
                value = self._create_value(payload, None, returned_handles)
        except UnfitProcess:
            raise
        except BaseException as error:
            value = self._create_failure(error)
        if (code := self._loader.code).has_aliases:
            code.end_task()
        if self._timers.is_armed:
            self._timers.cancel_timers()
        self._streams.restore()
        if task.session:
            task.session.end_task(call.id, returned_handles)
        return value

    def _invoke(self, call: Call) -> Any:
        """Load the callable and the arguments of `call`, and return the result of calling one with the other."""
        loader, function, loaded = self._loader, self._function, None
        if call.function != self._function_id or call.context != self._context_id:
            function = None
            self._enter_function(call)
        code = loader.code
        code.submission_index = call.index
        if function is None:
            if self._function_name:
                return self._invoke_named_function(call)
            function = (loaded := self._load_callable(call)).function
        arguments = call.arguments
        if type(arguments) is bytes and not call.dependencies and arguments[0] == PICKLE_START:
            arguments = loads(arguments)
        else:
            arguments = loader.load_arguments(arguments)
        if code.has_aliases or code.context.streams or code.module_streams:
            code.start_task()
        for stream in loaded.streams if loaded else ():
            stream.derive(call.index)
        if type(arguments) is not tuple:
            return self._invoke_with_timeout(call, function, *arguments)
        if call.timeout_seconds:
            return self._invoke_with_timeout(call, function, arguments, {})
        interrupts = self._interrupts
        try:
            interrupts.is_task_running = True
            result = function(*arguments)
            return await_if_coroutine(result) if type(result) is CoroutineType else result
        finally:
            interrupts.is_task_running = False

    def _enter_function(self, call: Call) -> None:
        loader = self._loader
        self._function, self._function_id = None, 0
        payload = loader.values[call.function].data
        is_named = isinstance(payload, bytes) and named.is_message_pack(payload)
        self._function_name = named.decode(payload) if is_named else ""  # type: ignore[arg-type]
        loader.code = self._switcher.activate_code(is_named_function=is_named)
        self._task.streams_output = not is_named and loader.enter_context(call.context).streams_output
        self._streams.redirect_to(self._task.owner if self._task.streams_output else 0)
        self._function_id, self._context_id = call.function, call.context

    def _load_callable(self, call: Call) -> LoadedCallable:
        loaded = self._loader.get_callable(call.function)
        self._switcher.check_imports()
        self._function = loaded.function if loaded.is_constant else None
        return loaded

    def _invoke_named_function(self, call: Call) -> named.EncodedPayload:
        function, arguments = self._named_functions[self._function_name], self._loader.load_arguments(call.arguments)
        return named.EncodedPayload(
            named.encode(self._invoke_with_timeout(call, function, arguments, {}), "the result")
        )

    def _invoke_with_timeout(self, call: Call, function: Any, positional: Any, keywords: dict[str, Any]) -> Any:
        words = self._control_block.words
        if call.timeout_seconds:
            words[DEADLINE_NS] = time.monotonic_ns() + int(min(call.timeout_seconds, MAX_TIMEOUT_SECONDS) * 1e9)
        try:
            self._interrupts.is_task_running = True
            return await_if_coroutine(function(*positional, **keywords))
        finally:
            self._interrupts.is_task_running = False
            words[DEADLINE_NS] = 0

    def _create_failure(self, error: BaseException) -> Value:
        if os.getpid() != self._process_id:
            _exit_forked_child(error)
        if self._interrupts.is_interrupted:  # the agent reports the call when this process has exited
            traceback.clear_frames(error.__traceback__)  # runs the finalizers of the task's local variables
            self._streams.flush()
            exit_after_subprocesses()
        self._is_unfit = isinstance(error, MemoryError) or is_gpu_context_broken()
        add_host_to_error(error)
        failure, payload = dump_exception(_remove_executor_frames(error))
        return self._create_value(payload, failure, ())

    def _create_value(self, payload: Payload, failure: Failure | None, returned_handles: tuple[Any, ...]) -> Value:
        held_ids: tuple[Id, ...] = tuple(handle.id for handle in returned_handles)
        if isinstance(payload, bytes) and len(payload) <= self._inline_limit_bytes:
            return Value(payload, failure, held_ids)
        try:
            return Value(self._objects.write(self._task.owner, get_chunks(payload)), failure, held_ids)
        except StorageError as error:
            return create_failure(FailureKind.STORAGE, str(error))

    def _adopt(self, handle: Any) -> Any:
        if self._task.session is None:
            raise SerializationError("a task cannot return a future or a reference of another cluster")
        return self._task.session.adopt(handle)

    @cached_property
    def _objects(self) -> ObjectManager:
        task = self._task
        return ObjectManager.attach(task.cluster_id, self._welcome.store, task.scheduler, task.token)


def _exit_forked_child(error: BaseException) -> None:
    """Exit a task's forked child with the status of `error`.

    A process that a task has forked shares the control block, and would otherwise run the rest of the batch.
    """
    status = error.code if isinstance(error, SystemExit) else 1
    if not isinstance(error, SystemExit):
        sys.excepthook(type(error), error, error.__traceback__)
    with suppress(Exception):
        sys.stdout.flush()
    os._exit(status if isinstance(status, int) else int(status is not None))


def _remove_executor_frames(error: BaseException) -> BaseException:
    entry = error.__traceback__
    while entry and entry.tb_frame.f_code.co_filename == __file__:
        entry = entry.tb_next
    return error.with_traceback(entry)

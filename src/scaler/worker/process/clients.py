"""Switches a worker process between the clients that it serves, and decides when it must be replaced instead."""

import contextvars
import gc
import os
import sys
import threading
from dataclasses import dataclass, field

from scaler.lru import LruCache
from scaler.serialization.client_code import ClientCode
from scaler.serialization.random_streams import reseed_global_generators
from scaler.system.gpu import has_gpu_context, is_gpu_context_broken
from scaler.system.usage import get_anonymous_bytes
from scaler.worker.process.process_state import ProcessState, read_process_state, write_process_state

MAX_CLIENTS = 64  # past this, the least recently served client's modules are imported again when it returns
MAX_LEAKED_BYTES = 64 * 2**20
BYTES_PER_LIBRARY_MODULE = 256 * 2**10  # an import is no leak; torch takes about 200 kB for each of its modules
MIN_COLLECTED_BYTES = 8 * 2**20  # a client that took less is not worth a pass of the garbage collector


class UnfitProcess(BaseException):
    """The process cannot give the next task a clean state. It exits, and the agent starts another."""


@dataclass(eq=False)
class ServedClient:
    owner: int
    code: ClientCode
    variables: contextvars.Context
    process_state: ProcessState
    checked_import_count: int = 0
    grown_bytes: int = 0  # by which its tasks have grown the process
    threads: set[threading.Thread] = field(default_factory=set)  # that its tasks have started


class ClientSwitcher:
    """`worker_code` is what the worker has preloaded. `memory_bytes` is the process's share of its group's memory."""

    def __init__(self, worker_code: ClientCode, memory_bytes: int) -> None:
        self.client: ServedClient | None = None
        self._worker_code = worker_code
        self._memory_bytes = memory_bytes
        self._clients: LruCache[int, ServedClient] = LruCache(MAX_CLIENTS)
        self._active_code: ClientCode | None = None
        self._initial_state = read_process_state()
        self._initial_variables = contextvars.copy_context()
        self._initial_bytes = self._bytes_at_switch = get_anonymous_bytes()
        self._initial_module_count = len(sys.modules)
        self._threads_at_switch = set(threading.enumerate())
        self._had_children = _has_children()
        self._had_gpu_context = has_gpu_context()
        self._imported_digests: dict[str, tuple[int, str]] = {}  # by module name: (owner, digest of its source)

    def switch_to(self, owner: int) -> list[int]:
        """Make `owner` the active client. Return the owners that were evicted to stay within the limit."""
        self._deactivate_client()
        if (client := self._clients.get(owner)) is None:
            client = ServedClient(owner, ClientCode(self._worker_code), self._copy_variables(), self._initial_state)
            self._clients.put(owner, client)
        other_clients_bytes = sum(self._clients.peek(other).grown_bytes for other in self._clients if other != owner)
        if other_clients_bytes > self._memory_bytes // 2:
            raise UnfitProcess
        try:
            client.variables.run(write_process_state, client.variables.run(read_process_state), client.process_state)
        except Exception as error:  # as when a task has lowered a hard limit
            raise UnfitProcess from error
        self.client = client
        self._bytes_at_switch, self._threads_at_switch = get_anonymous_bytes(), set(threading.enumerate())
        return [evicted.owner for evicted in self._clients.evict()]

    def activate_code(self, *, is_named_function: bool) -> ClientCode:
        """Activate and return the active client's code, or the worker's own if `is_named_function`."""
        assert self.client
        code = self._worker_code if is_named_function else self.client.code
        if code is not self._active_code:
            self._deactivate_code()
            code.activate()
            self._active_code = code
        return code

    def check_imports(self) -> None:
        """Raise `UnfitProcess` if another client's import of a module has left traces in the libraries.

        They show as another version of a module that registers something, or as a failure to import it a second time.
        """
        assert self.client
        code = self.client.code
        importer, eager_imports = code.importer, code.context.context.eager_imports
        if importer.executed_count == self.client.checked_import_count:
            return
        self.client.checked_import_count = importer.executed_count
        for name in importer.executed.keys() & self._imported_digests.keys():
            owner, digest = self._imported_digests[name]
            has_conflict = name in eager_imports and digest != importer.executed[name].digest
            if owner != self.client.owner and (has_conflict or name in importer.errors):
                raise UnfitProcess

    def release(self, owner: int) -> None:
        """Drop all that is kept for the client `owner`, which has ended."""
        if self.client and self.client.owner == owner:
            self._deactivate_client()
        if (client := self._clients.pop(owner)) is None:
            return
        has_threads, grown_bytes = any(thread.is_alive() for thread in client.threads), client.grown_bytes
        del client
        if grown_bytes > MIN_COLLECTED_BYTES or self._get_leaked_bytes() > MAX_LEAKED_BYTES:
            gc.collect()
        holds_gpu_memory = not self._had_gpu_context and not list(self._clients) and has_gpu_context()
        if has_threads or holds_gpu_memory or self._get_leaked_bytes() > MAX_LEAKED_BYTES:
            raise UnfitProcess

    def _deactivate_client(self) -> None:
        if (client := self.client) is None:
            return
        self.client = None
        self._deactivate_code()
        importer = client.code.importer
        self._imported_digests |= {
            name: (client.owner, source.digest)
            for name, source in importer.executed.items()
            if name not in importer.errors
        }
        client.grown_bytes = max(0, client.grown_bytes + get_anonymous_bytes() - self._bytes_at_switch)
        new_threads = set(threading.enumerate()) - self._threads_at_switch
        client.threads = {thread for thread in client.threads | new_threads if _is_task_thread(thread)}
        has_timer = any(isinstance(thread, threading.Timer) for thread in client.threads)
        # A pool of child processes would run this client's modules for the next one.
        has_children = _has_children() and not self._had_children
        if importer.has_compiled_modules or has_timer or has_children or is_gpu_context_broken():
            raise UnfitProcess
        try:
            client.process_state = client.variables.run(read_process_state)
        except Exception as error:
            raise UnfitProcess from error
        reseed_global_generators()

    def _deactivate_code(self) -> None:
        if self._active_code:
            self._active_code.deactivate()
            self._active_code = None

    def _copy_variables(self) -> contextvars.Context:
        variables = self._initial_variables.copy()
        if decimal := sys.modules.get("decimal"):  # its context is mutable
            variables.run(lambda: decimal.setcontext(decimal.getcontext().copy()))
        return variables

    def _get_leaked_bytes(self) -> int:
        library_bytes = BYTES_PER_LIBRARY_MODULE * max(0, len(sys.modules) - self._initial_module_count)
        client_bytes = sum(self._clients.peek(owner).grown_bytes for owner in self._clients)
        present_bytes = self._bytes_at_switch if self.client else get_anonymous_bytes()
        return present_bytes - self._initial_bytes - library_bytes - client_bytes


def _is_task_thread(thread: threading.Thread) -> bool:
    return thread.is_alive() and not thread.name.startswith("scaler-")


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True

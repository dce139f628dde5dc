"""Rewrites the tasks that write to files, so that no write goes to a worker's copy of its target.

A write becomes two nodes. The first runs on a worker, and either writes the chunk or returns it as a `DeferredWrite`.
The second is a `ClientTask`, which performs a deferred write in the client.
"""

import os
import sys
from collections.abc import Callable, Hashable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

lazy from dask.array.core import load_store_chunk

from scaler.client.graph import sort_topologically
from scaler.client.lock import ClusterLock
from scaler.client.session import Session
from scaler.integrations.dask import dask_adapter
from scaler.integrations.dask.annotations import AnnotatedOptions
from scaler.integrations.dask.dask_adapter import Alias, DataNode, GraphNode, Nodes, Task, TaskRef
from scaler.integrations.dask.targets import (
    FileIdentity,
    WorkerAccess,
    check_not_in_memory,
    get_cluster_lock_name,
    get_worker_access,
)
from scaler.integrations.dask.unfusing import contains_task, create_key, extract_tasks, inline_data
from scaler.integrations.dask.xarray_adapter import CLOSE_STORE_FUNCTION

_IO_FUNCTIONS = {dask_adapter.STORE_CHUNK_FUNCTION, dask_adapter.LOAD_CHUNK_FUNCTION, CLOSE_STORE_FUNCTION}


@dataclass(frozen=True, slots=True)
class ClientTask:
    """A node that runs in the client. With `receives_chunk`, its input is a chunk that occupies the object store."""

    task: Any
    receives_chunk: bool = False

    @property
    def dependencies(self) -> Any:
        return self.task.dependencies


@dataclass(frozen=True, slots=True)
class DeferredWrite:
    arguments: tuple[Any, ...]


class WriteRewriter:
    """Rewrites `nodes` and their `options` in place. `compute` returns the value of a key of `nodes`."""

    def __init__(
        self,
        nodes: Nodes,
        options: dict[Hashable, AnnotatedOptions],
        session: Session,
        compute: Callable[[Hashable], Any],
    ) -> None:
        self._nodes = nodes
        self._options = options
        self._session = session
        self._compute = compute
        self._new_keys: set[Hashable] = set()
        self._targets: dict[int, tuple[Any, WorkerAccess | None]] = {}  # by the id of the target

    def rewrite(self, keys: Iterable[Hashable]) -> bool:
        """Rewrite the writes among the topologically sorted `keys`, and return whether there are any."""
        nodes = self._nodes
        io_keys = [key for key in keys if contains_task(nodes[key], _is_io_task)]
        for key in io_keys:
            self._rewrite_node(key)
        if self._new_keys and not self._options:  # fusion would merge tasks that have different options
            self._fuse_new_nodes()
        return bool(io_keys)

    def _rewrite_node(self, key: Hashable) -> None:
        extracted = extract_tasks(key, self._nodes[key], _is_io_task)
        self._nodes.update(extracted)
        self._new_keys.update(extracted.keys() - {key})
        if key in self._options:
            self._options.update(dict.fromkeys(extracted, self._options[key]))
        # A delayed target may depend on another write, which must be rewritten before `_resolve` computes the target.
        for task_key in sort_topologically(
            extracted, [key], lambda task_key: extracted.keys() & extracted[task_key].dependencies
        ):
            if isinstance(node := extracted[task_key], Task) and _is_io_task(node):
                self._rewrite_task(task_key, node)

    def _rewrite_task(self, key: Hashable, task: Any) -> None:
        function_name = task.func.__module__, task.func.__name__
        if function_name == CLOSE_STORE_FUNCTION:
            self._nodes[key] = ClientTask(task)
        elif function_name in _IO_FUNCTIONS:
            is_load = function_name == dask_adapter.LOAD_CHUNK_FUNCTION
            self._rewrite_store(key, dask_adapter.bind_chunk_arguments(task, is_load=is_load))
        else:
            path, chunk = self._resolve(task.args[0]), task.args[1]
            metadata_path = os.path.join(os.path.dirname(path), dask_adapter.NPY_STACK_METADATA_FILE)
            access = WorkerAccess(FileIdentity.read(metadata_path))
            self._split_write(key, partial(task.func, path), (_write_on_worker, access, task.func, path), (chunk,))

    def _rewrite_store(self, key: Hashable, arguments: dict[str, Any]) -> None:
        target, lock = self._resolve(arguments["out"]), self._resolve(arguments["lock"])
        if arguments["x"] is not None:
            check_not_in_memory(target)
        if id(target) not in self._targets:
            self._targets[id(target)] = target, get_worker_access(target)
        _, access = self._targets[id(target)]
        lock_name = get_cluster_lock_name(lock)
        return_stored, load_stored = self._resolve(arguments["return_stored"]), self._resolve(arguments["load_stored"])
        chunk_arguments = arguments["x"], arguments["index"], arguments["region"], return_stored, load_stored
        client_write = partial(_store_chunk, target, lock, lock_name, self._session)
        # Any other kind of lock, such as a `threading.Lock`, may exclude only the threads of the client.
        if access and (lock_name or not lock):
            worker_call = _write_on_worker, access, _store_chunk, target, None, lock_name, None
            self._split_write(key, client_write, worker_call, chunk_arguments)
        else:
            self._split_write(key, client_write, None, chunk_arguments)

    def _split_write(
        self,
        key: Hashable,
        client_write: Callable[..., Any],
        worker_call: tuple[Any, ...] | None,
        arguments: tuple[Any, ...],
    ) -> None:
        """Replace `key` with a worker task and a client task. Without `worker_call`, every write is deferred."""
        worker_key = create_key(key)
        if worker_call:
            self._nodes[worker_key] = Task(worker_key, *worker_call, *arguments, argument_count=len(arguments))
        else:
            self._nodes[worker_key] = Task(worker_key, _defer_write, *arguments)
        self._nodes[key] = ClientTask(Task(key, _finish_write, client_write, TaskRef(worker_key)), not worker_call)
        self._new_keys.add(worker_key)
        if key in self._options:
            self._options[worker_key] = self._options[key]

    def _resolve(self, argument: Any) -> Any:
        """Return the value of `argument`. If it depends on a task, as a delayed target does, compute that task."""
        if isinstance(argument, TaskRef | Alias):
            key = argument.key if isinstance(argument, TaskRef) else argument.target
            if not isinstance(self._nodes[key], DataNode | Alias):
                self._nodes[key] = DataNode(key, self._compute(key))
            return self._resolve(self._nodes[key])
        if isinstance(argument, GraphNode):
            return argument({key: self._resolve(TaskRef(key)) for key in argument.dependencies})
        return argument

    def _fuse_new_nodes(self) -> None:
        """Fuse the extracted nodes again, so that a chunk is not stored between the steps that compute it."""
        nodes = self._nodes
        fusable = {key: nodes[key] for key in self._new_keys if not isinstance(nodes[key], ClientTask)}
        inline_data(fusable, set(fusable))
        external_inputs = {
            input_key for key, node in nodes.items() if key not in fusable for input_key in node.dependencies
        }
        nodes.update(dask_adapter.fuse_linear_task_spec(fusable, external_inputs))


def _is_io_task(task: Any) -> bool:
    function = task.func
    if type(function) is FunctionType:
        return (function.__module__, function.__name__) in _IO_FUNCTIONS
    return (
        type(task.key) is tuple
        and dask_adapter.NPY_STACK_KEY_PREFIX in str(task.key[0])
        and function is sys.modules["numpy"].save
    )


def _store_chunk(
    target: Any,
    lock: Any,
    lock_name: str | None,
    session: Session | None,
    chunk: Any,
    index: Any,
    region: Any,
    return_stored: bool,
    load_stored: bool,
) -> Any:
    """Call Dask's `load_store_chunk` while holding the cluster lock `lock_name`, if any, and the local `lock`."""
    with ClusterLock(lock_name, session) if lock_name else nullcontext():
        return load_store_chunk(chunk, target, index, region, lock, return_stored, load_stored)


def _write_on_worker(access: WorkerAccess, write: Callable[..., Any], *arguments: Any, argument_count: int) -> Any:
    """Call `write` if `access` allows it. Otherwise defer the last `argument_count` arguments to the client."""
    if access.required_file is None or access.required_file.is_visible():
        return write(*arguments)
    return DeferredWrite(arguments[-argument_count:])


def _defer_write(*arguments: Any) -> DeferredWrite:
    return DeferredWrite(arguments)


def _finish_write(write: Callable[..., Any], worker_result: Any) -> Any:
    return write(*worker_result.arguments) if isinstance(worker_result, DeferredWrite) else worker_result

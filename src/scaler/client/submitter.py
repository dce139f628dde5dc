"""The methods that submit tasks. The path of every task starts here."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from numbers import Integral
from typing import Any

from msgspec.structs import replace

from scaler.errors import ConfigurationError
from scaler.protocol.limits import MAX_NESTING_DEPTH
from scaler.protocol.values import FUNCTION_RUNTIME, TaskOptions
from scaler.tags import parse_tags
lazy from scaler.client.bound_function import BoundFunction
lazy from scaler.client.client_state import ClientState
lazy from scaler.client.core.records import Submission, TaskTemplate
lazy from scaler.client.future import ScalerFuture
lazy from scaler.client.map import MapRun, needs_input_thread
lazy from scaler.client.progress import Progress, count_items
lazy from scaler.client.session import Session
lazy from scaler.client.task_serializer import NamedCall, TaskSerializer
lazy from scaler.serialization.task_encoder import MAX_NAME_LENGTH, Arguments, PreparedCall

type Tags = str | Iterable[str]
type Capabilities = Mapping[str, int] | None
type PreparedFunction = Callable[[Arguments, str], ScalerFuture[Any]]
"""Submits one call with the given arguments and task name. An empty name stands for the function's own."""

MAX_OPTION_VALUE = 2**31
# Iterating over these runs none of the user's code.
_EAGER_TYPE_NAMES = frozenset({"list", "tuple", "range", "set", "dict", "str", "repeat", "ndarray", "Series"})


class Submitter:
    """Submits tasks through `client_state`, with `task_options` and `timeout_seconds` per task (0 for no limit).

    The parameters `capabilities` and `reserialize` are OpenGRIS Scaler's. The keys of `capabilities` are added to the
    tags, and `reserialize` has no effect.
    """

    def __init__(self, client_state: ClientState, task_options: TaskOptions, timeout_seconds: float = 0) -> None:
        self.client_state = client_state
        self._task_options = task_options
        self._timeout_seconds = timeout_seconds

    def submit[T](self, fn: Callable[..., T], /, *args: Any, **kwargs: Any) -> ScalerFuture[T]:
        """Run `fn(*args, **kwargs)`. Futures and references in the arguments are replaced by their values."""
        serializer = self.client_state.get_serializer()
        return self._submit_call(serializer, serializer.prepare_call(fn), [args, kwargs] if kwargs else args)

    def submit_verbose[T](
        self,
        fn: Callable[..., T],
        args: Iterable[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
        capabilities: Capabilities = None,
        reserialize: bool = False,
    ) -> ScalerFuture[T]:
        """Run `fn(*args, **kwargs)` on a worker that has `capabilities`."""
        return self.require_capabilities(capabilities).submit(fn, *args, **kwargs or {})

    def call(self, name: str, /, *args: Any) -> ScalerFuture[Any]:
        """Run the function that workers in any language offer as `name`. `args` and the result use MessagePack."""
        serializer = self.client_state.get_serializer()
        future = self._submit_call(serializer, serializer.prepare_named_call(name), args)
        future.is_message_pack = True
        return future

    def call_many(self, name: str, iterable: Iterable[Iterable[Any]], progress: bool = False) -> list[Any]:
        """Return the results of `call(name, *arguments)` for each item of `iterable`. `progress` shows a bar."""
        serializer = self.client_state.get_serializer()
        function = self._bind_function(serializer, serializer.prepare_named_call(name))
        return _collect_results(function, map(tuple, iterable), (iterable,), show_progress=progress)

    def map[T](
        self,
        fn: Callable[..., T],
        *iterables: Iterable[Any],
        capabilities: Capabilities = None,
        reserialize: bool = False,
        progress: bool = False,
    ) -> list[T]:
        """Return `fn(x, y, ...)` for the items of `iterables`, in order. `progress` shows a bar.

        The first failure is raised, and cancels the remaining tasks.
        """
        function = self.require_capabilities(capabilities).prepare_map_function(fn, iterables)
        return _collect_results(function, _zip_iterables(iterables), iterables, show_progress=progress)

    def starmap[T](
        self,
        fn: Callable[..., T],
        iterable: Iterable[Iterable[Any]],
        capabilities: Capabilities = None,
        reserialize: bool = False,
        progress: bool = False,
    ) -> list[T]:
        """Return `fn(*arguments)` for each item of `iterable`, in order. `progress` shows a bar."""
        function = self.require_capabilities(capabilities).prepare_map_function(fn, (iterable,))
        return _collect_results(function, map(tuple, iterable), (iterable,), show_progress=progress)

    def imap[T](self, fn: Callable[..., T], *iterables: Iterable[Any], progress: bool = False) -> Iterator[T]:
        """Yield `fn(x, y, ...)` for the items of `iterables`, with a bounded read-ahead. `progress` shows a bar.

        Closing the iterator cancels the remaining tasks.
        """
        function = self.prepare_map_function(fn, iterables)
        session = function.serializer.session
        bar = Progress(session, function.prepared.name, count_items(iterables)) if progress else None
        run = MapRun(session, function, _zip_iterables(iterables), bar.add_tasks if bar else None)
        results = run.iterate_results(may_input_block=needs_input_thread(iterables))
        return bar.wrap_iterator(results) if bar else results

    # The interface for the `Client`, graphs and integrations.

    @property
    def session(self) -> Session:
        return self.client_state.serializer.session

    def prepare_function(self, function: Callable[..., Any]) -> PreparedFunction:
        """Serialize `function` once, for any number of calls."""
        serializer = self.client_state.get_serializer()
        return partial(self._submit_call, serializer, serializer.prepare_call(function))

    def prepare_map_function(self, function: Callable[..., Any], iterables: Iterable[object]) -> BoundFunction:
        """Serialize `function` for a map over `iterables`."""
        serializer = self.client_state.get_serializer()
        prepared = serializer.prepare_call(function)
        prepared.is_input_lazy = any(type(iterable).__name__ not in _EAGER_TYPE_NAMES for iterable in iterables)
        return self._bind_function(serializer, prepared)

    def store_object(self, obj: Any, *, is_shared: bool = False) -> ScalerFuture[Any]:
        """Store `obj` in the cluster, and return a finished future for it. If `is_shared`, a process loads it once."""
        serializer = self.client_state.get_serializer()
        serializer.session.check_open()
        return serializer.store_object(obj, is_shared=is_shared)

    def extend_options(
        self, *, tags: Iterable[str] = (), priority: int | None = None, retries: int | None = None
    ) -> Submitter:
        """Return a submitter that also requires `tags`, with `priority` and `retries` unless they are None."""
        task_options = self._replace_task_options([*self._task_options.tags, *tags], None, priority, retries)
        return Submitter(self.client_state, task_options, self._timeout_seconds)

    def require_capabilities(self, capabilities: Capabilities) -> Submitter:
        """Return a submitter that also requires the keys of `capabilities` as tags."""
        return self.extend_options(tags=parse_tags(capabilities)) if capabilities else self

    def _replace_task_options(
        self, tags: Tags | None, prefer: Tags | None, priority: int | None, retries: int | None
    ) -> TaskOptions:
        """Return the current options with each of `tags`, `prefer`, `priority` and `retries` that is not None."""
        task_options = self._task_options
        if tags is not None:
            task_options = replace(task_options, tags=tuple(sorted(parse_tags(tags))))
        if prefer is not None:
            task_options = replace(task_options, preferred_tags=parse_tags(prefer))
        if priority is not None:
            task_options = replace(task_options, priority=_parse_integer("priority", priority, -MAX_OPTION_VALUE))
        if retries is not None:
            task_options = replace(task_options, retries=_parse_integer("retries", retries, 0))
        return task_options

    def _submit_call(
        self, serializer: TaskSerializer, prepared: PreparedCall | NamedCall, arguments: Arguments, name: str = ""
    ) -> ScalerFuture[Any]:
        """Submit one call of `prepared` with `arguments` through `serializer`. `name`, if given, is the task's name."""
        session, scope = serializer.session, serializer.scope
        future: ScalerFuture[Any] = ScalerFuture(session.allocate_id(), scope, session)
        submission = Submission(future, scope, self._create_template(prepared, name))
        profiling = self.client_state.profiling
        serializer.add_calls(submission, prepared, (arguments,), future.id, self._timeout_seconds, profiling)
        if dependencies := prepared.result_dependencies:
            future.code_dependencies = dependencies
        session.submit(submission)
        return future

    def _bind_function(self, serializer: TaskSerializer, prepared: PreparedCall | NamedCall) -> BoundFunction:
        return BoundFunction(serializer, prepared, partial(self._create_template, prepared, ""), self._timeout_seconds)

    def _create_template(self, prepared: PreparedCall | NamedCall, name: str) -> TaskTemplate:
        """Return the template for calls of `prepared`. `name`, if given, replaces the function's name and key."""
        parent = None
        if parent_task := self.client_state.parent_task:
            parent = parent_task.parent
            if parent.depth >= MAX_NESTING_DEPTH:
                raise RecursionError(f"tasks are nested deeper than the limit of {MAX_NESTING_DEPTH}")
        if isinstance(prepared, NamedCall):
            return TaskTemplate(
                prepared.name, replace(self._task_options, runtime=FUNCTION_RUNTIME + prepared.name), parent
            )
        if name:
            return TaskTemplate(name[:MAX_NAME_LENGTH], self._task_options, parent)
        return TaskTemplate(prepared.name, self._task_options, parent, prepared.key)


def _collect_results(
    function: BoundFunction,
    argument_sets: Iterator[Arguments],
    iterables: tuple[Iterable[Any], ...],
    *,
    show_progress: bool,
) -> list[Any]:
    """Return the results of `function` for `argument_sets`. If `show_progress`, `iterables` give the bar's total."""
    session = function.serializer.session
    if not show_progress:
        return MapRun(session, function, argument_sets, None).collect_results()
    with Progress(session, function.prepared.name, count_items(iterables)) as bar:
        return MapRun(session, function, argument_sets, bar.add_tasks).collect_results()


def _zip_iterables(iterables: tuple[Iterable[Any], ...]) -> Iterator[Arguments]:
    if not iterables:
        raise TypeError("map needs at least one iterable")
    return zip(*iterables, strict=False)


def _parse_integer(option_name: str, value: object, minimum: int) -> int:
    """Return `value`, the option `option_name`, if it is an integer from `minimum` to MAX_OPTION_VALUE."""
    if not isinstance(value, Integral) or not minimum <= int(value) <= MAX_OPTION_VALUE:
        raise ConfigurationError(
            f"{option_name} must be an integer from {minimum} to {MAX_OPTION_VALUE}, not {value!r}"
        )
    return int(value)

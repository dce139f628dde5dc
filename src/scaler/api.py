"""`Client`, which joins a submitter, a session, a local cluster if one is needed, and the integrations."""

import math
import os
import sys
from collections.abc import Hashable, Mapping, Sequence
from numbers import Real
from typing import Any, Self, SupportsFloat

from scaler import task_context
from scaler.client.submitter import Capabilities, Submitter, Tags
from scaler.cluster.discovery import open_client_state, stop_cluster
from scaler.errors import ConfigurationError
from scaler.protocol.messages import RECONNECT_SECONDS
from scaler.protocol.values import PYTHON_RUNTIME, Profiling, TaskOptions
lazy from scaler.client.executor import ScalerExecutor
lazy from scaler.client.graph import GraphSubmission, run_graph
lazy from scaler.client.object_reference import ObjectReference
lazy from scaler.integrations.dask import is_dask_graph, run_dask_graph
lazy from scaler.integrations.joblib.backend import ScalerBackend
lazy from scaler.serialization.serializer import Codec, Serializer


class ClientBase(Submitter):
    """The methods that a `Client` has in common with the objects that its `options` returns."""

    def options(
        self,
        *,
        tags: Tags | None = None,
        prefer: Tags | None = None,
        priority: int | None = None,
        retries: int | None = None,
        timeout: float | None = None,
    ) -> ClientOptions:
        """Return an object that submits with the given options in place of the current ones.

        A worker must have `tags`. `prefer` lists preferred tags, the most important first. A higher `priority` runs
        first. A task that raises or times out is retried `retries` times. `timeout` limits its run time, in seconds.
        """
        task_options = self._replace_task_options(tags, prefer, priority, retries)
        if timeout is None:
            return ClientOptions(self._get_client(), task_options, self._timeout_seconds)
        if not (isinstance(timeout, SupportsFloat) and timeout > 0):
            raise ConfigurationError(f"timeout must be a positive number of seconds, not {timeout!r}")
        return ClientOptions(self._get_client(), task_options, 0 if math.isinf(timeout) else float(timeout))

    def get(
        self,
        graph: Mapping[Any, Any],
        keys: Sequence[Hashable],
        block: bool = True,
        capabilities: Capabilities = None,
        reserialize: bool = False,
        progress: bool = False,
        **dask_options: Any,
    ) -> Any:
        """Compute `keys` of a `graph` such as `{"a": 1, "b": (fn, "a")}`, and return a dictionary of the results.

        If `block` is false, return futures instead. For a Dask graph, this is a Dask scheduler: the results have the
        shape of `keys`, and `dask_options` takes the keywords of Dask's local schedulers. `progress` shows a bar.
        """
        with GraphSubmission(self.require_capabilities(capabilities), show_progress=progress and block) as submission:
            if "dask" in sys.modules and is_dask_graph(graph, keys):
                return run_dask_graph(submission, graph, keys, dask_options, block=block)
            if dask_options:
                raise TypeError(f"get() got an unexpected keyword argument {next(iter(dask_options))!r}")
            return run_graph(submission, graph, keys, block=block)

    def executor(self) -> ScalerExecutor:
        """Return a `concurrent.futures.Executor` that submits with the current options."""
        return ScalerExecutor(self)

    def joblib_backend(self) -> ScalerBackend:
        """Return a back end for `joblib.parallel_config(backend=...)`, which scikit-learn's `n_jobs` also uses."""
        return ScalerBackend(self)

    def _get_client(self) -> Client:
        raise NotImplementedError


class ClientOptions(ClientBase):
    """Submits through `client`, with `task_options` and a run time limit of `timeout_seconds`, or 0 for none."""

    def __init__(self, client: Client, task_options: TaskOptions, timeout_seconds: float) -> None:
        super().__init__(client.client_state, task_options, timeout_seconds)
        self.client = client

    def _get_client(self) -> Client:
        return self.client

    def __reduce__(self) -> tuple[Any, ...]:
        return ClientOptions, (self.client, self._task_options, self._timeout_seconds)

    def __repr__(self) -> str:
        task_options = self._task_options
        options = {
            "tags": list(task_options.tags),
            "prefer": list(task_options.preferred_tags),
            "priority": task_options.priority,
        }
        options |= {"retries": task_options.retries, "timeout": self._timeout_seconds}
        return f"{self.client!r}.options({', '.join(f'{name}={value}' for name, value in options.items() if value)})"


class Client(ClientBase):
    """Connects to `address`, else the enclosing task's cluster, else $SCALER_ADDRESS, else a new local cluster.

    `timeout_seconds` is the longest outage that the client's tasks and objects survive. With `profiling`, a task's
    peak memory is measured for that task alone. `serializer` replaces pickle. With `stream_output`, the tasks' output
    is printed here. With `dashboard`, True or a HOST:PORT, a new local cluster serves one at `dashboard_link`.
    `heartbeat_interval_seconds` and `object_storage_address` have no effect: the scheduler supplies both.
    """

    asynchronous = False  # Dask reads this attribute of a `scheduler=`

    def __init__(
        self,
        address: str | None = None,
        profiling: bool = False,
        timeout_seconds: float = RECONNECT_SECONDS,
        heartbeat_interval_seconds: float = 2,
        serializer: Serializer | None = None,
        stream_output: bool = False,
        object_storage_address: str | None = None,
        *,
        dashboard: bool | int | str = False,
    ) -> None:
        if dashboard and address is not None:
            raise ConfigurationError("a dashboard belongs to the cluster: start its scheduler with --dashboard")
        if not (isinstance(timeout_seconds, float | Real) and timeout_seconds >= 0):
            raise ConfigurationError(f"timeout_seconds must be a non-negative number, not {timeout_seconds!r}")
        if serializer is not None and not (hasattr(serializer, "serialize") and hasattr(serializer, "deserialize")):
            raise ConfigurationError(f"serializer must have the methods serialize and deserialize: {serializer!r}")
        self.identity = b"Client|" + os.urandom(16).hex().encode()
        codec = Codec(serializer) if serializer is not None else None
        client_state, self._local_cluster = open_client_state(
            address, timeout_seconds, codec=codec, profiling=profiling, stream_output=stream_output, dashboard=dashboard
        )
        super().__init__(client_state, TaskOptions(PYTHON_RUNTIME))

    @property
    def address(self) -> str:
        return str(self.session.address)

    @property
    def dashboard_link(self) -> str | None:
        """The dashboard's URL, if this client started a local cluster with `dashboard`."""
        return self._local_cluster.dashboard_link if self._local_cluster else None

    def send_object(self, obj: Any, name: str | None = None, *, shared: bool = False) -> ObjectReference:
        """Store `obj` once for many tasks, each of which gets a copy. With `shared`, each worker process gets one.

        `name` appears in error messages.
        """
        future = self.store_object(obj, is_shared=shared)
        future.session.wait_for_upload(future)
        return ObjectReference(future, name)

    def clear(self) -> None:
        """Cancel every unfinished task of this client, and drop every object."""
        self.client_state.clear_scope()

    def disconnect(self) -> None:
        """Cancel the unfinished tasks and close the client. Finished futures keep their results."""
        is_closed = True
        try:
            is_closed = self.client_state.close_session()
        finally:
            stop_cluster(self._local_cluster, wait=is_closed)

    def shutdown(self) -> None:
        """Stop the whole cluster, and disconnect. A protected scheduler is not stopped: `ValueError` is raised."""
        is_refused = not self._local_cluster and self.session.welcome.protected
        if not self._local_cluster and not is_refused:
            self.session.request_cluster_shutdown()
        self.disconnect()
        if is_refused:
            raise ValueError("the scheduler is in protected mode, so a client cannot shut it down")

    def _get_client(self) -> Client:
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.disconnect()

    def __reduce__(self) -> tuple[Any, ...]:
        codec = self.client_state.serializer.codec
        profiling = self.client_state.profiling is Profiling.EXACT
        return _restore_client, (self.address, self.session.welcome.cluster_id, profiling, codec and codec.serializer)

    def __repr__(self) -> str:
        session = self.session
        state = session.close_reason or f"{session.worker_count} workers, {session.count_pending()} unfinished tasks"
        return f"<Client of {self.address}: {state}>"


def _restore_client(address: str, cluster_id: str, profiling: bool, serializer: Serializer | None) -> Client:
    """Unpickle a client with `profiling` and `serializer`. Inside a task of `cluster_id`, `address` is ignored."""
    is_nested = task_context.current is not None and task_context.current.cluster_id == cluster_id
    return Client(None if is_nested else address, profiling, serializer=serializer)

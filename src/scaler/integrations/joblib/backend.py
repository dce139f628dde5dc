"""Submits each batch of a `joblib.Parallel` as one task."""

import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar

from joblib import parallel_config
from joblib.parallel import ParallelBackendBase

from scaler.client.submitter import PreparedFunction, Submitter
from scaler.cluster.discovery import open_client_state
from scaler.integrations.joblib import joblib_adapter
from scaler.integrations.joblib.callback_thread import CallbackThread
from scaler.integrations.joblib.dispatch_window import MIN_N_JOBS, get_dispatch_window
from scaler.integrations.joblib.joblib_adapter import AutoBatchingMixin, Call
from scaler.integrations.joblib.shared_arguments import SharedArguments
from scaler.protocol.values import PYTHON_RUNTIME, TaskOptions
from scaler.serialization.task_encoder import get_function_name

POLL_INTERVAL_SECONDS = 0.01  # the same as joblib's

_thread_state = threading.local()  # the `Parallel` that this thread last submitted for; threads may share a back end


@dataclass(slots=True)
class _CallState:
    """The state of one call of a `Parallel`. The program may change an array or a global between calls."""

    call_id: object
    arguments: SharedArguments
    callback_thread: CallbackThread = field(default_factory=CallbackThread)
    function: object = None
    submit_batch: PreparedFunction | None = None  # for `function`


class ScalerBackend(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """Submits through `client`. Without one, it opens `default_client` on first use, as `Client()` does."""

    supports_retrieve_callback = True
    default_n_jobs = -1
    # A task has less overhead than in a process pool, so batches can be shorter, which balances the load better.
    MIN_IDEAL_BATCH_DURATION = 0.05
    MAX_IDEAL_BATCH_DURATION = 0.5

    default_client: ClassVar[Submitter | None] = None

    def __init__(self, client: Submitter | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._client = client
        self._unfinished_batches: dict[Future[Any], Any] = {}  # each with its `Parallel`
        self._call_states: weakref.WeakKeyDictionary[Any, _CallState] = weakref.WeakKeyDictionary()
        self._has_per_call_copies = False

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **options: Any) -> int:
        if parallel is not None:
            joblib_adapter.wrap_input(parallel, self._convert_calls)
        return int(super().configure(n_jobs, parallel, **options))

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        return max(MIN_N_JOBS, self._get_submitter().session.worker_count + 1 + (n_jobs or -1))

    def compute_batch_size(self) -> int:
        """Return 1 if each call gets a copy of a large frame, so that consecutive calls can reuse one mapping of it."""
        return 1 if self._has_per_call_copies else int(super().compute_batch_size())

    def submit(self, func: Any, callback: Any) -> Future[Any]:
        """Submit the batch `func`, and run joblib's `callback` when it ends."""
        parallel = callback.parallel
        _thread_state.parallel = weakref.ref(parallel)
        state, session = self._get_call_state(parallel), self._get_submitter().session
        self._has_per_call_copies = state.arguments.has_per_call_copies
        initial_bytes = session.written_bytes
        try:
            future: Future[Any] = self._submit_batch(func, state)
        except Exception as error:  # joblib also submits from its callbacks, which would discard the exception
            future = Future()
            future.set_exception(error)
        if window := get_dispatch_window(parallel, session):
            sent_bytes = session.written_bytes - initial_bytes + state.arguments.take_sent_bytes()
            callback = window.add_batch(callback, sent_bytes)
        self._unfinished_batches[future] = parallel
        future.add_done_callback(self._unfinished_batches.pop)
        future.add_done_callback(partial(state.callback_thread.schedule, callback))
        return future

    @contextmanager
    def retrieval_context(self) -> Iterator[None]:
        """Wait for the results of a call that returns a list, since joblib's polling would dominate a short call."""
        parallel = vars(_thread_state).pop("parallel", lambda: None)()
        state = parallel and self._call_states.get(parallel)
        if state and not parallel.return_generator and parallel.timeout is None:
            while joblib_adapter.has_unfinished_calls(parallel):
                state.callback_thread.callback_finished.wait(POLL_INTERVAL_SECONDS)
                state.callback_thread.callback_finished.clear()
        yield

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Cancel the batches of each `Parallel` that is aborting. Other calls on this back end continue."""
        for future, parallel in self._unfinished_batches.copy().items():
            if joblib_adapter.is_aborting(parallel):
                future.cancel()

    def stop_call(self) -> None:
        """Release what finished calls hold in the cluster."""
        self._has_per_call_copies = False
        for reference in self._call_states.keyrefs():
            parallel = reference()
            if parallel is not None and not joblib_adapter.has_unread_input(parallel):
                self._call_states.pop(parallel, None)

    def terminate(self) -> None:
        self.reset_batch_stats()

    def _get_submitter(self) -> Submitter:
        if self._client:
            return self._client
        if ScalerBackend.default_client is None or ScalerBackend.default_client.session.close_reason:
            client_state, _ = open_client_state()
            ScalerBackend.default_client = Submitter(client_state, TaskOptions(PYTHON_RUNTIME))
        return ScalerBackend.default_client

    def _get_call_state(self, parallel: Any) -> _CallState:
        call_id = joblib_adapter.get_call_id(parallel)
        if (state := self._call_states.get(parallel)) is None or state.call_id != call_id:
            state = self._call_states[parallel] = _CallState(call_id, SharedArguments(self._get_submitter()))
        return state

    def _convert_calls(self, parallel: Any, calls: Iterator[Call], is_last_iterator: bool) -> Iterator[Call]:
        return self._get_call_state(parallel).arguments.convert_calls(calls, is_last_iterator)

    def _submit_batch(self, batch: Any, state: _CallState) -> Future[Any]:
        """Submit `batch` for the call of `state`.

        Its first function is part of the task's function, so it is sent once for all batches.
        """
        first_function = batch.items[0][0]
        if state.submit_batch is None or state.function is not first_function:
            state.submit_batch = self._get_submitter().prepare_function(partial(_run_batch, first_function))
            state.function = first_function
        calls = [(None if fn is first_function else fn, args, kwargs) for fn, args, kwargs in batch.items]
        # scikit-learn wraps each function in an object with the attribute `function`.
        name = get_function_name(getattr(first_function, "function", first_function))
        return state.submit_batch((calls, joblib_adapter.get_nested_configuration(batch)), name)


def _run_batch(first_function: Any, calls: list[Call], configuration: dict[str, Any]) -> list[Any]:
    with parallel_config(**configuration):
        return [(first_function if fn is None else fn)(*args, **kwargs) for fn, args, kwargs in calls]

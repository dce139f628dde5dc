"""Every private name of joblib that the back end uses. `parallel` is a `joblib.Parallel`."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from joblib._parallel_backends import AutoBatchingMixin

__all__ = ["AutoBatchingMixin"]

type Call = tuple[Any, Any, dict[str, Any]]  # the function, its positional arguments and its keyword arguments


def get_call_id(parallel: Any) -> object:
    """Return a value that differs for each call of `parallel`."""
    return parallel._call_id


def get_dispatch_lock(parallel: Any) -> AbstractContextManager[object]:
    lock: AbstractContextManager[object] = parallel._lock
    return lock


def is_aborting(parallel: Any) -> bool:
    return bool(parallel._aborting)


def has_unread_input(parallel: Any) -> bool:
    return parallel._original_iterator is not None and not parallel._aborting


def has_unfinished_calls(parallel: Any) -> bool:
    return bool(parallel._wait_retrieval()) and not parallel._aborting


def get_nested_configuration(batch: Any) -> dict[str, Any]:
    """Return the `parallel_config` keywords under which the calls of `batch` run."""
    return {"backend": batch._backend, "n_jobs": batch._n_jobs}


def wrap_input(parallel: Any, wrap: Callable[[Any, Iterator[Call], bool], Iterator[Call]]) -> None:
    """Make `parallel` read its calls through `wrap(parallel, iterator, is_last_iterator)`.

    joblib reads the first `pre_dispatch` calls through a slice of the input, and the rest from the input itself.
    """
    dispatch_one_batch = type(parallel).dispatch_one_batch
    get_parallel = weakref.ref(parallel)  # a reference cycle would delay the release of its results

    def dispatch_wrapped_batch(iterator: Iterator[Call] | None) -> bool:
        parallel: Any = get_parallel()
        with parallel._lock:
            original = parallel._original_iterator
            wrapped = wrap(parallel, iterator or iter(()), original is None or iterator is original)
            # joblib makes smaller batches at the end of the input, which it recognizes by identity.
            if is_original := original is not None and iterator is original:
                parallel._original_iterator = wrapped
            try:
                return bool(dispatch_one_batch(parallel, wrapped))
            finally:
                if is_original:
                    parallel._original_iterator = original

    parallel.dispatch_one_batch = dispatch_wrapped_batch

"""Raises joblib's limit on pending batches, so that a cluster sees the demand and can scale up during a call.

joblib dispatches `2 * n_jobs` batches, and then one more as each ends. A back end cannot change that number later, so
a `DispatchWindow` replaces `Parallel.dispatch_next`, which dispatches each further batch.
"""

import threading
import time
from collections.abc import Callable
from typing import Any

from scaler.client.map import MAX_READ_AHEAD_BYTES, MAX_READ_AHEAD_TASKS
from scaler.client.session import Session
from scaler.integrations.joblib.joblib_adapter import get_call_id, get_dispatch_lock, has_unread_input

# With 1, joblib would run every call in the client, and a cluster without workers would see no demand.
MIN_N_JOBS = 2

# Reading the input holds a lock that results also need, so the window is filled in short, periodic time slices.
FILL_INTERVAL_SECONDS = 0.1
FILL_DURATION_SECONDS = 0.02


def get_dispatch_window(parallel: Any, session: Session) -> DispatchWindow | None:
    """Return the window of the current call of `parallel` on `session`, or None if `n_jobs` or `pre_dispatch` sets a
    limit.
    """
    if replacement := vars(parallel).get("dispatch_next"):
        window: DispatchWindow = replacement.__self__
        if window.is_current():
            return window
        del parallel.dispatch_next
    is_unlimited = parallel.n_jobs == -1 and str(parallel.pre_dispatch).replace(" ", "") == "2*n_jobs"
    return DispatchWindow(parallel, session) if is_unlimited else None


class DispatchWindow:
    """Keeps two batches pending for each worker during one call, and beyond those reads ahead as far as `imap`."""

    def __init__(self, parallel: Any, session: Session) -> None:
        self._parallel = parallel
        self._call_id = get_call_id(parallel)
        self._session = session
        self._batch_count = self._call_count = self._read_ahead_bytes = 0
        parallel.dispatch_next = self._dispatch_if_not_full
        threading.Thread(target=self._fill_periodically, name="scaler-joblib", daemon=True).start()

    def is_current(self) -> bool:
        return get_call_id(self._parallel) == self._call_id

    def add_batch(self, tracker: Any, sent_bytes: int) -> Callable[[Any], None]:
        """Count the batch of joblib's `tracker` and its `sent_bytes`, and return its done callback.

        The caller holds the dispatch lock.
        """
        # The first batches include the arguments that all batches share, so their size is not counted.
        read_ahead_bytes = 0 if self._is_below_minimum() else sent_bytes
        self._update_counts(1, tracker.batch_size, read_ahead_bytes)
        queue_length = self._call_count / tracker.batch_size

        def on_done(future: Any) -> None:
            with get_dispatch_lock(self._parallel):
                self._update_counts(-1, -tracker.batch_size, -read_ahead_bytes)
            # joblib sizes batches by their duration, which must exclude the additional time in the longer queue.
            now = time.time()
            duration_fraction = min(1, self._get_min_batch_count() / queue_length)
            tracker.dispatch_timestamp = now - duration_fraction * (now - tracker.dispatch_timestamp)
            tracker(future)

        return on_done

    def _update_counts(self, batch_count: int, call_count: int, read_ahead_bytes: int) -> None:
        self._batch_count += batch_count
        self._call_count += call_count
        self._read_ahead_bytes += read_ahead_bytes

    def _get_min_batch_count(self) -> int:
        return 2 * max(MIN_N_JOBS, self._session.worker_count)

    def _is_below_minimum(self) -> bool:
        return self._batch_count < self._get_min_batch_count()

    def _has_input(self) -> bool:
        return self.is_current() and has_unread_input(self._parallel)

    def _dispatch_if_not_full(self) -> bool:
        with get_dispatch_lock(self._parallel):
            is_full = self._call_count >= MAX_READ_AHEAD_TASKS or self._read_ahead_bytes >= MAX_READ_AHEAD_BYTES
            if (is_full and not self._is_below_minimum()) or not self._has_input():
                return False
            type(self._parallel).dispatch_next(self._parallel)
            return True

    def _fill_periodically(self) -> None:
        while self._has_input():
            time.sleep(FILL_INTERVAL_SECONDS)
            deadline = time.monotonic() + FILL_DURATION_SECONDS
            while self._dispatch_if_not_full() and time.monotonic() < deadline:
                pass

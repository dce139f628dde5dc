"""Reads and deserializes results, and keeps those that are still unread when the session closes."""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import islice
from typing import Any

from scaler.client.core.records import ObjectPin
from scaler.client.object_reference import ObjectReference
from scaler.client.threads import call_uninterrupted
from scaler.client.transfers import MAX_PREFETCH_CANDIDATES, ObjectTransfers
from scaler.errors import MissingObjects, ScalerError
from scaler.protocol.values import Id, Stored, Value
from scaler.serialization.outcomes import load_exception
from scaler.serialization.payloads import load
from scaler.serialization.references import ReferenceKind, load_with_resolver
from scaler.storage.local.files import get_view
from scaler.storage.transfer_pool import TransferPool, create_running_future

type Outcome = tuple[Any, BaseException | None]
"""A task's result and None, or None and its exception."""


class DownloadTimeoutError(TimeoutError):
    """A result was still being downloaded when the caller's timeout expired. The download continues."""


class ResultReader:
    """Reads through `transfers`, and removes the entries of `prefetch_candidates` that need no prefetch any more."""

    def __init__(self, transfers: ObjectTransfers, prefetch_candidates: dict[str, Stored]) -> None:
        self._transfers = transfers
        self._prefetch_candidates = prefetch_candidates
        self._load_pool = TransferPool()
        self._close_reason = ""  # set once the unread results have been saved

    def read_payload(self, value: Value, pin: ObjectPin | None, timeout_seconds: float | None) -> bytes | memoryview:
        """Return the data of `value`, which `pin` keeps. After `timeout_seconds` of downloading, raise `TimeoutError`.

        Nothing is cached after a failure, so another call retries.
        """
        if isinstance(stored := value.data, bytes):
            return stored
        assert pin
        if not self._close_reason and not pin.scope.is_cleared:
            try:
                if self._transfers.needs_download(stored):
                    return call_uninterrupted(partial(self._download_with_prefetch, stored, timeout_seconds))
                self._prefetch_candidates.pop(stored.key, None)
                return self._transfers.read(stored, timeout_seconds)
            except TimeoutError:
                raise DownloadTimeoutError(f"the result of {stored.size:,} bytes is still being downloaded") from None
            except ScalerError, OSError:
                if not self._close_reason:  # otherwise the session closed during the read, and has saved the data
                    raise
        if (buffer := pin.buffer) is None:
            raise MissingObjects(f"the result was not read in time: {self._close_reason or 'clear() dropped it'}")
        return get_view(buffer)

    def run_in_background(self, value: Value, read: Callable[[], object]) -> None:
        """Call `read`, which loads `value`, on a thread that only values of a similar size share."""
        stored = value.data if isinstance(value.data, Stored) else Stored("", 0)
        self._load_pool.submit(lambda _: read(), [stored], create_running_future())

    def save_results(self, pins: Iterable[ObjectPin], timeout_seconds: float | None, close_reason: str) -> None:
        """Attach to each of `pins` its stored data, downloading for at most `timeout_seconds`.

        From then on, reading any other stored value raises an error that names `close_reason`.
        """
        unread = [(pin, pin.value.data) for pin in pins if isinstance(pin.value.data, Stored) and not pin.is_loaded]
        buffers = self._transfers.read_available([stored for _, stored in unread], timeout_seconds)
        for pin, stored in unread:
            pin.buffer = buffers.get(stored.key)
        self._close_reason = close_reason

    def _download_with_prefetch(self, stored: Stored, timeout_seconds: float | None) -> memoryview:
        """Return `stored` within `timeout_seconds`, and start downloading the oldest unread results."""
        self._transfers.start_download(stored)
        candidates = list(islice(self._prefetch_candidates.values(), MAX_PREFETCH_CANDIDATES))
        for key in [stored.key, *self._transfers.prefetch_results(stored, candidates)]:
            self._prefetch_candidates.pop(key, None)
        return self._transfers.read(stored, timeout_seconds)


def load_outcome(value: Value, pin: ObjectPin | None, payload: bytes | memoryview, code_dependencies: Any) -> Outcome:
    """Deserialize `payload`, the data of `value`. Its futures come from `pin`, and get `code_dependencies`."""
    if value.failure:
        return None, load_exception(value.failure, payload)
    if not (pin and pin.inner_handles):
        return load(payload), None
    handles = {handle.id: handle for handle in pin.inner_handles}

    def resolve_handle(id: Id, kind: int) -> Any:
        handle = handles[id]
        handle.code_dependencies = handle.code_dependencies or code_dependencies
        return ObjectReference(handle) if kind == ReferenceKind.OBJECT else handle

    return load_with_resolver(resolve_handle, load, payload), None

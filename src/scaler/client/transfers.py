"""A client's uploads of large arguments and downloads of large results."""

import time
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import suppress

from scaler.errors import ScalerError
from scaler.protocol.messages import Message, RetainObjects
from scaler.protocol.values import FailureKind, Stored, Value, create_failure
from scaler.storage.interface import Bytes
from scaler.storage.local.files import ObjectBuffer, get_view
from scaler.storage.object_manager import DownloadErrors, ObjectManager
from scaler.storage.transfer_pool import MAX_BATCH_OBJECTS, SIZE_CLASS_LIMITS_BYTES, get_size_class, split_into_requests

# Smaller uploads are batched by the sender thread, so that `submit` does not incur the store's latency for each.
MIN_DIRECT_UPLOAD_BYTES = 2**20
MAX_PREFETCH_CANDIDATES = MAX_BATCH_OBJECTS
# Larger downloads are limited by bandwidth and not by latency, so a prefetch would only slow the requested one.
MAX_PREFETCH_BYTES = SIZE_CLASS_LIMITS_BYTES[-1]


class ObjectTransfers:
    """The transfers of the session `session_number`. Thread-safe; call it with no lock held."""

    def __init__(self, manager: ObjectManager, session_number: int) -> None:
        self._manager = manager
        self._session_number = session_number
        self._pending_upload_keys: set[str] = set()
        self._prefetch: Future[DownloadErrors] | None = None

    @property
    def has_pending_uploads(self) -> bool:
        return bool(self._pending_upload_keys)

    def write(self, chunks: list[Bytes]) -> Stored:
        """Write `chunks` as a new object on this machine. Any upload is deferred until `upload_values`."""
        stored = self._manager.write(self._session_number, chunks)
        if self._manager.select_for_upload([stored]):
            self._pending_upload_keys.add(stored.key)
        return stored

    def should_batch_upload(self, values: Iterable[Value | None]) -> bool:
        """Return whether the stored objects among `values` are small enough to wait for the sender thread."""
        return (
            sum(value.data.size for value in values if value and type(value.data) is Stored) < MIN_DIRECT_UPLOAD_BYTES
        )

    def upload_values(self, messages: Iterable[Message]) -> None:
        """Upload the objects that `messages` report for the first time. Call it before they are sent to the scheduler.

        If the upload fails, their values become storage failures in place, which fails the tasks that need them.
        """
        values = [
            value
            for message in messages
            if isinstance(message, RetainObjects)
            for value in message.values.values()
            if value
        ]
        uploads = [
            (value, value.data)
            for value in values
            if isinstance(value.data, Stored) and value.data.key in self._pending_upload_keys
        ]
        try:
            self._manager.upload(stored for _, stored in uploads)
        except ScalerError as error:
            self._manager.discard(stored for _, stored in uploads)
            for value, _ in uploads:
                value.failure, value.data = create_failure(FailureKind.STORAGE, str(error)).failure, b""
        self._pending_upload_keys.difference_update([stored.key for _, stored in uploads])

    def discard(self, objects: Sequence[Stored]) -> None:
        """Delete `objects`, which were written and never reported to the scheduler."""
        self._pending_upload_keys.difference_update([stored.key for stored in objects])
        self._manager.discard(objects)

    def needs_download(self, stored: Stored) -> bool:
        return bool(self._manager.select_for_download([stored]))

    def start_download(self, stored: Stored) -> Future[DownloadErrors]:
        """Download `stored` in the background. Once the future succeeds, `read` normally does no network I/O."""
        return self._manager.start_download([stored])

    def prefetch_results(self, requested: Stored, unread_results: Iterable[Stored]) -> list[str]:
        """Start downloading one batch of `unread_results`, so that sequential reads incur the store's latency once.

        Pass the oldest MAX_PREFETCH_CANDIDATES. Only those in the size class of `requested` are considered, and only
        if the previous prefetch has ended. Return the keys that need not be passed again.
        """
        if requested.size > MAX_PREFETCH_BYTES or (self._prefetch and not self._prefetch.done()):
            return []
        size_class = get_size_class(requested)
        candidates = [stored for stored in unread_results if get_size_class(stored) == size_class]
        absent = [stored for stored in self._manager.select_for_download(candidates) if stored != requested]
        batch = next(split_into_requests(absent), [])
        self._prefetch = self._manager.start_download(batch)
        deferred_keys = {stored.key for stored in absent[len(batch) :]}
        return [stored.key for stored in candidates if stored.key not in deferred_keys]

    def read(self, stored: Stored, timeout_seconds: float | None = None) -> memoryview:
        """Return the object `stored`, or raise `TimeoutError` after `timeout_seconds`, leaving its download running.

        Call it again to resume the wait, or to retry after `StorageError` or `MissingObjects`.
        """
        return get_view(self._manager.read(stored, timeout_seconds))

    def read_available(
        self, objects: Sequence[Stored], timeout_seconds: float | None = None
    ) -> dict[str, ObjectBuffer]:
        """Return, by key, the buffers of all `objects` that can be read within `timeout_seconds`.

        The buffers stay valid after the manager is closed; `get_view` opens one. A failure omits only its own objects.
        """
        deadline = None if timeout_seconds is None else time.monotonic() + timeout_seconds
        download_errors: DownloadErrors | None = None
        with suppress(ScalerError, TimeoutError):
            download_errors = self._manager.start_download(objects).result(timeout_seconds)
        buffers = {}
        for stored in objects:
            # After a successful download, an object is absent only if it is lost or was evicted.
            if (download_errors is not None and stored.key not in download_errors) or not self.needs_download(stored):
                with suppress(ScalerError, TimeoutError):
                    buffers[stored.key] = self._manager.read(stored, deadline and max(0, deadline - time.monotonic()))
        return buffers

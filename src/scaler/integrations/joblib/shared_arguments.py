"""Sends each large array, data frame or table in the arguments of a `Parallel` call once."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import cloudpickle
from xxhash import xxh3_128

from scaler.client.future import ScalerFuture
from scaler.client.object_reference import ObjectReference
from scaler.client.submitter import Submitter
from scaler.integrations.arrays import get_memmap_mode
from scaler.integrations.joblib.joblib_adapter import Call

MIN_SHARED_BYTES = 2**20  # joblib's threshold for sharing an array between processes
# These bound the search for arrays in the containers of an argument.
MAX_SEARCH_DEPTH = 2
MAX_SEARCH_LENGTH = 16

_SCALAR_TYPES = frozenset({int, float, bool, str, type(None)})


class _ReadOnlyArray:
    """Unpickles as the read-only array of `future`, as on joblib's own back ends. The calls of a batch share it."""

    def __init__(self, future: ScalerFuture[Any]) -> None:
        self._reference = ObjectReference(future)

    def __reduce__(self) -> tuple[Any, ...]:
        return _make_read_only, (self._reference,)


@dataclass(slots=True)
class _SentValue:
    original: weakref.ref[Any]
    checksum: bytes
    future: ScalerFuture[Any]
    read_only_array: _ReadOnlyArray | None
    is_volatile: bool  # the input has modified it before
    reuse_count: int = 0


class SharedArguments:
    """Replaces large values with references, as the calls of one `Parallel` call are read from its input.

    A checksum for every call would cost more than most calls. So a value is checked at its first reuse, and if it has
    changed, it is sent again and checked at every reuse. Any other value is checked when the input ends.
    """

    def __init__(self, submitter: Submitter) -> None:
        self.has_per_call_copies = False
        self._submitter = submitter
        self._sent_values: dict[int, _SentValue] = {}  # by the id of the value
        self._sent_bytes = 0

    def convert_calls(self, calls: Iterator[Call], is_last_iterator: bool) -> Iterator[Call]:
        """Yield `calls` with references. At the end of the input, raise `RuntimeError` if a call got a stale value."""
        replace = self._replace_large_values
        for function, arguments, keywords in calls:
            yield function, replace(arguments), keywords and replace(keywords)
        if is_last_iterator:
            self._check_unchanged()

    def take_sent_bytes(self) -> int:
        """Return the size of the values that were sent since the previous call of this method."""
        sent_bytes, self._sent_bytes = self._sent_bytes, 0
        return sent_bytes

    def _check_unchanged(self) -> None:
        sent_values = list(self._sent_values.values())
        self._sent_values.clear()
        for sent in sent_values:
            value = sent.original()
            is_unchecked = sent.reuse_count > 1 and not sent.is_volatile and value is not None
            if is_unchecked and _compute_checksum(value) != sent.checksum:
                raise RuntimeError(
                    f"an argument of type {type(value).__name__} was modified while joblib.Parallel read its input, "
                    "after it had been sent to the cluster: pass a copy to each call that needs the modified value"
                )

    def _replace_large_values(self, value: Any, depth: int = MAX_SEARCH_DEPTH + 1) -> Any:
        value_type = type(value)
        if value_type in _SCALAR_TYPES:
            return value
        if value_type in (tuple, list, dict):
            if not depth or (len(value) > MAX_SEARCH_LENGTH and depth <= MAX_SEARCH_DEPTH):
                return value
            if value_type is dict:
                return {key: self._replace_large_values(item, depth - 1) for key, item in value.items()}
            return value_type([self._replace_large_values(item, depth - 1) for item in value])
        if (sent := self._sent_values.get(id(value))) and sent.original() is value:
            sent.reuse_count += 1
            if (sent.reuse_count == 1 or sent.is_volatile) and _compute_checksum(value) != sent.checksum:
                sent = self._send_value(value, is_volatile=True)
        elif _is_writable_memmap(value) or _estimate_size(value) >= MIN_SHARED_BYTES:
            sent = self._send_value(value, is_volatile=False)
        else:
            return value
        # Each call gets a new reference, or the calls of a batch would share one copy.
        return sent.read_only_array or ObjectReference(sent.future)

    def _send_value(self, value: Any, *, is_volatile: bool) -> _SentValue:
        sent_values, key = self._sent_values, id(value)
        future = self._submitter.store_object(value)
        self._sent_bytes += ObjectReference(future).size
        # joblib's own back ends let calls write to a mapped file. A write to a copy must fail, and not be lost.
        is_read_only = _is_writable_memmap(value) or (type(value).__name__ == "ndarray" and not value.dtype.hasobject)
        self.has_per_call_copies |= not is_read_only
        sent = sent_values[key] = _SentValue(
            weakref.ref(value, lambda _: sent_values.pop(key, None)),
            _compute_checksum(value),
            future,
            _ReadOnlyArray(future) if is_read_only else None,
            is_volatile,
        )
        return sent


def _make_read_only(array: Any) -> Any:
    array.flags.writeable = False
    return array


def _is_writable_memmap(value: object) -> bool:
    return get_memmap_mode(value) in ("r+", "w+")


def _estimate_size(value: Any) -> int:
    """Return the bytes of an array, a data frame, a sparse matrix or an Arrow table, and 0 for any other `value`."""
    match type(value).__module__.partition(".")[0]:
        case "numpy" | "pyarrow" if hasattr(type(value), "nbytes"):
            return int(value.nbytes)
        case "pandas" | "scipy" if hasattr(type(value), "size"):
            return int(value.size) * 8
    return 0


def _compute_checksum(value: Any) -> bytes:
    """Hash the content of `value`. Arrow values are immutable, so they all have the same checksum."""
    if type(value).__module__.startswith("pyarrow"):
        return b""
    digest = xxh3_128()
    digest.update(cloudpickle.dumps(value, protocol=5, buffer_callback=lambda buffer: digest.update(buffer.raw())))
    return digest.digest()

"""Converts a task's exception to a failure and a payload, and those to the exception that a client raises."""

from concurrent.futures import CancelledError
from contextlib import suppress

from scaler import errors
from scaler.protocol.values import Failure, FailureKind
from scaler.serialization.exceptions import build_traceback, describe_exception, list_frames
from scaler.serialization.payloads import Payload, copy_to_writable, join_chunks, load
from scaler.serialization.self_contained import dump_self_contained
from scaler.serialization.tracebacks import format_traceback

_ERRORS: dict[FailureKind, type[BaseException]] = {
    FailureKind.EXCEPTION: errors.RemoteError,
    FailureKind.CANCELLED: CancelledError,
    FailureKind.TIMEOUT: errors.TaskTimeoutError,
    FailureKind.PROCESS_DIED: errors.ProcessorDiedError,
    FailureKind.WORKER_DIED: errors.WorkerDiedError,
    FailureKind.NO_WORKER: errors.NoWorkerError,
    FailureKind.MISSING: errors.MissingObjects,
    FailureKind.STORAGE: errors.StorageError,
    FailureKind.DISCONNECTED: errors.DisconnectedError,
}


def dump_exception(error: BaseException) -> tuple[Failure, Payload]:
    """Serialize `error`. Its frames are pickled apart from it, for a reader that cannot load its class."""
    pickles = [_try_pickle(error)]
    if error.__cause__ is not None or error.__context__ is not None:
        # A cause may be of a class that only the worker has, which must not cost the exception its type.
        history = {name: getattr(error, name) for name in ("__cause__", "__context__", "__suppress_context__")}
        object.__setattr__(error, "__cause__", None)
        object.__setattr__(error, "__context__", None)
        pickles.append(_try_pickle(error))
        for name, value in history.items():
            object.__setattr__(error, name, value)
    failure = Failure(FailureKind.EXCEPTION, describe_exception(error), format_traceback(error))
    return failure, dump_self_contained((list_frames(error), pickles))[0]


def _try_pickle(error: BaseException) -> bytes:
    with suppress(Exception):
        return join_chunks(dump_self_contained(error)[0])
    return b""


def load_exception(failure: Failure, payload: bytes | memoryview) -> BaseException:
    """Return the exception in `payload`, or else one that describes `failure`."""
    fallback = _ERRORS[failure.kind](failure.message)
    if not payload:
        return fallback
    frames, pickles = load(payload)
    reason = "it could not be pickled"
    for pickled in filter(None, pickles):
        try:
            error: BaseException = load(copy_to_writable(pickled))
        except Exception as load_error:
            reason = describe_exception(load_error)
        else:
            return error
    fallback.add_note(f"The exception itself cannot be loaded here: {reason}")
    return fallback.with_traceback(build_traceback(frames))

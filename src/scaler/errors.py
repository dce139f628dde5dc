"""Scaler's exception types. The command line prints them without a traceback."""


class ScalerError(Exception):
    """The base class of Scaler's exceptions."""


class ConfigurationError(ScalerError, ValueError):
    """An address, tag, option or configuration file is invalid."""


class DisconnectedError(ScalerError, ConnectionError):
    """The scheduler is unreachable, or the client is closed."""


class AuthenticationError(DisconnectedError):
    """One side of a connection failed to prove that it has the cluster's token."""


class ProtocolError(DisconnectedError):
    """The peer uses a different protocol or protocol version, or exceeded a limit."""


class SerializationError(ScalerError, TypeError):
    """A function, argument or result cannot be serialized."""


class ProcessorDiedError(ScalerError):
    """The process that ran the task died on every attempt."""


class WorkerDiedError(ScalerError):
    """The worker group that ran the task was lost on every attempt."""


class TaskTimeoutError(ScalerError, TimeoutError):
    """The task exceeded its `timeout` and was stopped."""


class NoWorkerError(ScalerError):
    """No worker can run the task, and every Butler reports that it cannot start one."""


class RemoteError(ScalerError):
    """Replaces a task's exception whose class cannot be loaded in this process."""


class StorageError(ScalerError):
    """The object store is unreachable or full, or rejected a request."""


class MissingObjects(ScalerError):
    """An object was cleared, or is lost or corrupted in the store."""


class TaskWaitingWarning(UserWarning):
    """A task cannot start. The message gives the reason."""

"""Scaler runs Python functions on a laptop, a batch cluster or a cloud. Start with `Client`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from scaler.errors import (
    AuthenticationError,
    ConfigurationError,
    DisconnectedError,
    MissingObjects,
    NoWorkerError,
    ProcessorDiedError,
    ProtocolError,
    RemoteError,
    ScalerError,
    SerializationError,
    StorageError,
    TaskTimeoutError,
    TaskWaitingWarning,
    WorkerDiedError,
)

if TYPE_CHECKING:
    from scaler.api import Client
    from scaler.client.future import ScalerFuture
    from scaler.client.object_reference import ObjectReference
    from scaler.cluster.local_cluster import SchedulerClusterCombo
    from scaler.serialization.serializer import Serializer

__version__ = "0.1.0"

__all__ = [
    "AuthenticationError",
    "Client",
    "ConfigurationError",
    "DisconnectedError",
    "MissingObjects",
    "NoWorkerError",
    "ObjectReference",
    "ProcessorDiedError",
    "ProtocolError",
    "RemoteError",
    "ScalerError",
    "ScalerFuture",
    "SchedulerClusterCombo",
    "SerializationError",
    "Serializer",
    "StorageError",
    "TaskTimeoutError",
    "TaskWaitingWarning",
    "WorkerDiedError",
]

# Imported on first use, so that a scheduler or a Butler does not load the client.
_MODULES = {
    "Client": "api",
    "ObjectReference": "client.object_reference",
    "ScalerFuture": "client.future",
    "SchedulerClusterCombo": "cluster.local_cluster",
    "Serializer": "serialization.serializer",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _MODULES:
            raise AttributeError(f"module 'scaler' has no attribute {name!r}")
        return getattr(import_module(f"scaler.{_MODULES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__

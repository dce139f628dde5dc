"""The built-in store's server. It serves a node store to other machines; local processes use the files directly."""

import socket
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from itertools import batched

from scaler.errors import DisconnectedError, ProtocolError, StorageError
from scaler.protocol.store import Delete, Finished, Get, Keys, List, Put, StoreWelcome, ToStore
from scaler.storage.compression import BandwidthEstimator
from scaler.storage.local.directory import (
    HEARTBEAT_INTERVAL_SECONDS,
    StoreDirectory,
    remove_abandoned_directories,
    remove_directory,
)
from scaler.storage.local.files import get_view
from scaler.storage.local.node_store import NodeStore
from scaler.storage.streaming import receive_values, send_values
from scaler.transport.admission import ACCEPT_RETRY_SECONDS, HANDSHAKE_TIMEOUT_SECONDS, UnauthenticatedConnections
from scaler.transport.connection import Connection, compute_path_id, configure_socket
from scaler.transport.handshake import ServerChannel, Service

KEYS_PER_PAGE = 10_000


class StoreServer:
    """Serves the store directory `directory_name` to peers that know `token`, with one thread per connection."""

    def __init__(self, directory_name: str, token: str, memory_limit_bytes: int | None = None) -> None:
        self.directory_name = directory_name
        self.token = token
        self._node_store = NodeStore(StoreDirectory.create(directory_name), memory_limit_bytes)
        self._unauthenticated = UnauthenticatedConnections(Connection.shutdown)
        threading.Thread(target=self._run_maintenance, daemon=True).start()

    def serve_forever(self, listener: socket.socket) -> None:
        """Accept and serve the connections to `listener`."""
        while True:
            try:
                self.add_connection(listener.accept()[0], b"")
            except OSError:
                time.sleep(ACCEPT_RETRY_SECONDS)

    def add_connection(self, stream: socket.socket, initial_data: bytes) -> None:
        """Authenticate and serve `stream` on a new thread. `initial_data` is what has already been read from it."""
        try:
            configure_socket(stream)
            path = compute_path_id(stream.getpeername(), stream.getsockname())
        except OSError:
            stream.close()
            return
        connection = Connection(stream, ToStore, ServerChannel(path, Service.STORE, self.token))
        self._unauthenticated.add(connection, time.monotonic())
        try:
            threading.Thread(target=self._serve_connection, args=(connection, initial_data), daemon=True).start()
        except RuntimeError:  # at a thread or memory limit, only this connection is dropped
            self._unauthenticated.discard(connection)
            connection.close()

    def list_keys(self) -> set[str]:
        return self._node_store.list_keys()

    def restore_directory(self) -> None:
        """Create the store directory again if it was deleted."""
        self._node_store.restore_directory()

    def remove_directory(self) -> None:
        """Close the node store, and delete its directory with all objects."""
        self._node_store.close(remove_if_unused=True)
        remove_directory(self.directory_name)

    def _run_maintenance(self) -> None:
        remove_abandoned_directories()
        while True:
            with suppress(OSError, StorageError):  # the server is stopping, or is temporarily out of descriptors
                self._node_store.reconcile_usage()
                self._node_store.directory.record_heartbeat()
            time.sleep(HEARTBEAT_INTERVAL_SECONDS)

    def _serve_connection(self, connection: Connection, initial_data: bytes) -> None:
        with closing(connection), suppress(OSError):
            try:
                peer_address = connection.socket.getpeername()
                connection.socket.settimeout(HANDSHAKE_TIMEOUT_SECONDS)
                connection.run_handshake(initial_data)
            except DisconnectedError as error:
                self._unauthenticated.log_rejection(peer_address, error, time.monotonic())
                return
            finally:
                self._unauthenticated.discard(connection)
            connection.socket.settimeout(None)
            with suppress(StorageError):  # the requests report it
                self.restore_directory()  # a local process that finds the directory missing connects to trigger this
            connection.send([StoreWelcome(self.directory_name)])
            bandwidth = BandwidthEstimator()
            try:
                while True:
                    self._handle_request(connection, bandwidth, connection.receive())
            except StorageError as error:
                connection.send([Finished(str(error))])

    def _handle_request(self, connection: Connection, bandwidth: BandwidthEstimator, request: object) -> None:
        match request:
            case Put():
                receive_values(connection, self._node_store.write)
            case Get(keys, compression):
                send_values(connection, self._read_values(keys), compression, bandwidth)
            case Delete(keys):
                for key in keys:
                    self._node_store.delete(key)
                connection.send([Finished()])
            case List(prefix):
                keys = sorted(key for key in self.list_keys() if key.startswith(prefix))
                pages = batched(keys, KEYS_PER_PAGE, strict=False)
                connection.send([*(Keys(list(page)) for page in pages), Finished()])
            case _:
                raise ProtocolError(f"expected a request, received {type(request).__name__}")

    def _read_values(self, keys: Iterable[str]) -> Iterator[tuple[str, memoryview]]:
        """Yield the key and value of each of `keys` that exists."""
        for key in keys:
            with suppress(KeyError):
                yield key, get_view(self._node_store.read(key))

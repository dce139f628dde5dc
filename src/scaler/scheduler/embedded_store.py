"""The scheduler's connection to the built-in store's process, which gets the store connections from its port."""

import socket
from contextlib import suppress
from typing import Protocol

from scaler.storage.local.directory import (
    StoreDirectory,
    read_retention_seconds,
    remove_directory,
    write_retention_seconds,
)
from scaler.storage.server.handoff import (
    STOP_MESSAGE,
    derive_handoff_credential,
    get_handoff_path,
)

SEND_TIMEOUT_SECONDS = 1.0  # a hung store must not block the scheduler


class StoreProcess(Protocol):
    def ensure_started(self) -> None: ...

    def wait_or_kill(self) -> None: ...


class EmbeddedStore:
    def __init__(self, name: str, token: str, process: StoreProcess | None) -> None:
        """Connect to the store `name`, which may have outlived an earlier scheduler if it has the same `token`.

        Whenever it is not running, `process` starts it. With None, another process supervises the store.
        """
        self._token = token
        self._store_directory = StoreDirectory.create(name)
        self._socket: socket.socket | None = None
        self._process = process
        self.ensure_running()

    def ensure_running(self) -> None:
        if self._socket:
            with suppress(BlockingIOError):
                self._socket.setblocking(False)
                with suppress(ConnectionError):
                    self._socket.recv(1)  # the store never sends, so this returns only at end of file
                self._disconnect()
        if not self._socket:
            self._connect()

    def pass_connection(self, descriptor: int, greeting: bytes) -> None:
        """Send the socket `descriptor` and its `greeting` to the store. If the store is down, the peer retries."""
        self._send_message(greeting, [descriptor])

    def extend_retention(self, retention_seconds: float) -> None:
        """Make the store keep its objects for at least `retention_seconds` after the scheduler exits."""
        name = self._store_directory.name
        write_retention_seconds(name, max(retention_seconds, read_retention_seconds(name)))

    def stop(self) -> None:
        process, self._process = self._process, None
        self._send_message(STOP_MESSAGE, [])
        if process:
            process.wait_or_kill()
        remove_directory(self._store_directory.name)

    def _send_message(self, data: bytes, descriptors: list[int]) -> None:
        self.ensure_running()
        if self._socket:
            try:
                self._socket.settimeout(SEND_TIMEOUT_SECONDS)
                socket.send_fds(self._socket, [data], descriptors)
            except OSError:
                self._disconnect()

    def _connect(self) -> None:
        self._socket = _connect_to_store(self._store_directory.name, self._token)
        if not self._socket and self._process:
            self._process.ensure_started()
            self._socket = _connect_to_store(self._store_directory.name, self._token)

    def _disconnect(self) -> None:
        if self._socket:
            self._socket.close()
            self._socket = None


def _connect_to_store(name: str, token: str) -> socket.socket | None:
    stream = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)
    try:
        stream.connect(get_handoff_path(name))
        stream.send(derive_handoff_credential(token))
    except OSError:
        stream.close()
        return None
    return stream

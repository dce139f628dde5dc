"""Blocking connections, used by clients, stores and worker processes."""

import hashlib
import select
import socket
import threading
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Self

from scaler import system
from scaler.errors import DisconnectedError
from scaler.protocol.frames import FrameReader, encode_frames
from scaler.system.network import enable_keepalive
from scaler.transport.address import Address
from scaler.transport.admission import HANDSHAKE_TIMEOUT_SECONDS
from scaler.transport.credentials import Ticket
from scaler.transport.handshake import NO_PATH_ID, Channel, ClientChannel, Service

_READ_BYTES = 2**16  # below malloc's mmap threshold
_MSG_DONTWAIT = int(socket.MSG_DONTWAIT)


class Connection:
    """A message stream. One thread may send while another receives. A broken connection raises OSError."""

    def __init__(self, stream: socket.socket, message_types: Any, channel: Channel | None = None) -> None:
        """Decode `message_types` from `stream`. `channel` authenticates the peer; a local socket pair needs none."""
        self.socket = stream
        self.channel = channel
        self.frames = FrameReader(message_types)
        self._buffered_messages: deque[Any] = deque()
        self._encrypted_channel = channel  # None once the handshake has negotiated plaintext
        self._tls_lock = threading.RLock()
        self._poller = select.poll()
        self._poller.register(stream, select.POLLIN)

    @classmethod
    def connect(cls, address: Address, service: Service, credential: str | Ticket, message_types: Any) -> Self:
        """Connect to `service` at `address` with `credential`. The connection decodes `message_types`."""
        try:
            stream = socket.create_connection(address, HANDSHAKE_TIMEOUT_SECONDS)
        except OSError as error:
            raise DisconnectedError(f"no {service.name.lower()} at {address}: {error.strerror or error}") from None
        try:
            configure_socket(stream)
            path_id = compute_path_id(stream.getsockname(), stream.getpeername())
            connection = cls(stream, message_types, ClientChannel(path_id, service, credential))
            connection.run_handshake()
        except OSError as error:
            stream.close()
            error_type = type(error) if isinstance(error, DisconnectedError) else DisconnectedError
            raise error_type(f"cannot connect to the {service.name.lower()} at {address}: {error}") from None
        return connection

    def run_handshake(self, received: bytes = b"") -> None:
        """Run the handshake under one overall timeout. `received` holds any bytes already read from the socket."""
        assert self.channel
        deadline = time.monotonic() + HANDSHAKE_TIMEOUT_SECONDS
        while True:
            try:
                self._buffered_messages += self.frames.feed(self.channel.receive(received))
            finally:
                with suppress(OSError):  # this also sends a rejection; a broken socket raises at the next read
                    self.socket.sendall(self.channel.send())
            if self.channel.is_established:
                self._encrypted_channel = self.channel if self.channel.is_encrypted else None
                return
            if not self.is_readable_within(max(0, deadline - time.monotonic())):
                raise TimeoutError(f"the handshake timed out after {HANDSHAKE_TIMEOUT_SECONDS:g} seconds")
            received = self._read_bytes()

    def send(self, messages: Iterable[object]) -> None:
        data: bytes | bytearray = encode_frames(messages)
        if self._encrypted_channel:
            with self._tls_lock:
                data = self._encrypted_channel.send(data)
        self.socket.sendall(data)

    def receive(self) -> Any:
        """Block until a message is available, and return it."""
        while not self._buffered_messages:
            self._buffered_messages += self._decode_messages(self._read_bytes())
        return self._buffered_messages.popleft()

    def receive_nowait(self) -> tuple[list[Any], bool]:
        """Return the messages from one non-blocking read, and whether more data may be pending.

        Raises BlockingIOError if the socket has no data.
        """
        data = self._read_bytes(_MSG_DONTWAIT)
        return self._decode_messages(data), len(data) == _READ_BYTES

    def is_readable_within(self, timeout_seconds: float | None) -> bool:
        """Return whether a message is buffered or the socket becomes readable within `timeout_seconds`."""
        return bool(self._buffered_messages or self._poller.poll(timeout_seconds and timeout_seconds * 1000))

    def pop_buffered_messages(self) -> list[Any]:
        """Remove and return the decoded messages that `receive` has not returned yet."""
        messages, self._buffered_messages = list(self._buffered_messages), deque()
        return messages

    def shutdown(self) -> None:
        """Shut down the socket, which wakes every thread that is blocked on it."""
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self.socket.close()

    def _decode_messages(self, data: bytes) -> list[Any]:
        if self._encrypted_channel:
            with self._tls_lock:
                data = self._encrypted_channel.receive(data)
        return self.frames.feed(data)

    def _read_bytes(self, flags: int = 0) -> bytes:
        if data := self.socket.recv(_READ_BYTES, flags):
            return data
        raise ConnectionResetError("the peer closed the connection")


def configure_socket(stream: socket.socket) -> None:
    """Disable Nagle's algorithm and enable TCP keepalive on `stream`."""
    stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    enable_keepalive(stream)


def compute_path_id(client_address: tuple[Any, ...], server_address: tuple[Any, ...]) -> bytes:
    """Return a hash of `client_address`, `server_address` and the network namespace, or NO_PATH_ID off loopback.

    Both peers compute the same value unless a relay is between them.
    """
    if not (Address(*client_address[:2]).is_loopback and Address(*server_address[:2]).is_loopback):
        return NO_PATH_ID
    fields = *client_address[:2], *server_address[:2], system.get_network_namespace_id()
    return hashlib.sha256(" ".join(map(str, fields)).encode()).digest()

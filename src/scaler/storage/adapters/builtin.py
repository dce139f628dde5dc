"""The client of the built-in store."""

import builtins
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

from scaler.errors import AuthenticationError, StorageError
from scaler.protocol.store import Delete, FromStore, Get, Keys, List, Put
from scaler.storage.adapters.url import redact_password
from scaler.storage.compression import BandwidthEstimator
from scaler.storage.interface import BatchStore, Bytes, Store, ValueConsumer
from scaler.storage.streaming import check_finished, receive_values, send_values
from scaler.system.memory import allocate_buffer
from scaler.transport.address import Address
from scaler.transport.connection import Connection
from scaler.transport.credentials import load_token
from scaler.transport.handshake import Service
from scaler.transport.retry import retry_until_timeout

TIMEOUT_SECONDS = 30.0  # the socket timeout, and the default retry period: long enough for a server restart


def connect(url: str) -> Store:
    store = BuiltinStore(Address.parse(redact_password(url)), load_token(create=False))
    store.connect()
    return store


class BuiltinStore(BatchStore):
    """A pool of connections to the store at `address`, opened on demand. Requests are retried for `retry_seconds`."""

    def __init__(
        self, address: Address, token: str, compression: str = "off", retry_seconds: float = TIMEOUT_SECONDS
    ) -> None:
        self.address = address
        self.directory_name = ""  # of the server's store directory; set by the first connection
        self._token = token
        self._compression = compression
        self._retry_seconds = retry_seconds
        self._bandwidth = BandwidthEstimator()
        self._idle_connections: builtins.list[Connection] = []
        self._active_connections: set[Connection] = set()
        self._is_closed = False

    def connect(self) -> None:
        """Open a new connection now, without retrying. Raise `StorageError` if that fails."""
        try:
            self._idle_connections.append(self._open_connection())
        except OSError as error:
            hint = "" if isinstance(error, AuthenticationError) else ". Check that `scaler store` runs there"
            raise StorageError(f"{error}{hint}") from None

    def list(self, prefix: str = "") -> builtins.list[str]:
        return self._send_request(List(prefix), _receive_keys)

    def put_many(self, values: Mapping[str, Bytes]) -> None:
        upload = partial(send_values, values=values.items(), compression=self._compression, bandwidth=self._bandwidth)
        if error_message := self._send_request(Put(), upload):
            raise StorageError(error_message)

    def get_many(self, keys: Sequence[str]) -> dict[str, Bytes]:
        values: dict[str, Bytes] = {}

        def buffer_value(key: str, size: int, chunks: Iterable[Bytes]) -> None:
            values[key] = unfilled = allocate_buffer(size)
            for chunk in chunks:
                unfilled[: len(chunk)] = chunk
                unfilled = unfilled[len(chunk) :]

        self.stream_values(keys, buffer_value)
        return values

    def stream_values(self, keys: Sequence[str], consume_value: ValueConsumer) -> None:
        """Call `consume_value` for each of `keys` that exists. After a reconnection it is called again."""
        download = partial(receive_values, consume_value=consume_value)
        if error_message := self._send_request(Get([*keys], self._compression), download):
            raise StorageError(error_message)

    def delete_many(self, keys: Iterable[str]) -> None:
        self._send_request(Delete([*keys]), lambda connection: check_finished(connection.receive()))

    def close(self) -> None:
        """Close the idle connections, and abort the requests in progress."""
        self._is_closed = True
        for connection in [*self._active_connections]:
            connection.shutdown()
        while idle_connection := self._pop_idle_connection():
            idle_connection.close()

    def _pop_idle_connection(self) -> Connection | None:
        try:
            return self._idle_connections.pop()
        except IndexError:
            return None

    def _open_connection(self) -> Connection:
        connection = Connection.connect(self.address, Service.STORE, self._token, FromStore)
        try:
            self.directory_name = connection.receive().directory_name
        except OSError:
            connection.close()
            raise
        connection.socket.settimeout(TIMEOUT_SECONDS)
        return connection

    def _send_request[T](self, request: object, read_response: Callable[[Connection], T]) -> T:
        """Send `request` and return `read_response(connection)`. Requests are idempotent, so failures are retried."""
        attempt_request = partial(self._attempt_request, request, read_response)
        try:
            try:
                return attempt_request()
            except OSError as error:  # the retry period starts when the store stopped responding
                remaining_seconds = self._retry_seconds - (TIMEOUT_SECONDS if isinstance(error, TimeoutError) else 0)
                if self._is_closed or remaining_seconds <= 0:
                    raise
                return retry_until_timeout(attempt_request, remaining_seconds, lambda: self._is_closed)
        except OSError as error:
            raise StorageError(f"the store at {self.address} does not respond: {error}") from None

    def _attempt_request[T](self, request: object, read_response: Callable[[Connection], T]) -> T:
        connection = self._pop_idle_connection() or self._open_connection()
        self._active_connections.add(connection)
        try:
            connection.send([request])
            response = read_response(connection)
        except BaseException:
            connection.close()
            raise
        finally:
            self._active_connections.discard(connection)
        self._idle_connections.append(connection)
        if self._is_closed:
            self.close()
        return response


def _receive_keys(connection: Connection) -> list[str]:
    keys = []
    while isinstance(message := connection.receive(), Keys):
        keys += message.keys
    check_finished(message)
    return keys

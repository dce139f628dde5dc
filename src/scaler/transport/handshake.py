"""Mutual authentication with the cluster's token, completed before any frame is decoded. This module does no I/O.

    client                                                      server
    magic, version, service, nonce, path id, ticket stub  ->
                                                          <-  magic, version, TLS flag, nonce
                             (the TLS handshake, if the flag is set)
    proof                                                 ->
                                                          <-  status, proof

A proof is an HMAC over the first two messages and a channel binding: the certificate's hash under TLS, or else the path
id, which is a hash of both loopback addresses and the network namespace. A relay changes the binding, so it cannot
forward a proof. The server allows plaintext only if both peers compute the same path id.
"""

import hashlib
import hmac
import os
import struct
from collections.abc import Callable, Generator
from enum import IntEnum

from scaler.errors import AuthenticationError, ProtocolError
from scaler.transport.credentials import TICKET_STUB, TOKEN_VARIABLE, Ticket, derive_secret
lazy from scaler.transport.tls import TlsSession

MAGIC = b"SCALER"
VERSION = 2
MAX_HANDSHAKE_BYTES = 2**15  # a handshake needs under 3 kB, even with post-quantum key shares

PREFIX = struct.Struct(">6sH")  # magic and version; identical in every version, so a mismatch can be reported
GREETING = struct.Struct(f">6sHB32s32s{TICKET_STUB.size}s")
REPLY = struct.Struct(">6sH?32s")
PROOF_BYTES = 32
NO_PATH_ID = bytes(32)  # the path id of a connection that is not on loopback
NO_TICKET = bytes(TICKET_STUB.size)


class Service(IntEnum):
    SCHEDULER = 1
    STORE = 2


class HandshakeStatus(IntEnum):
    ACCEPTED = 0
    WRONG_TOKEN = 1
    INVALID_TICKET = 2
    WRONG_SERVICE = 3


type Coroutine[T] = Generator[None, None, T]  # yields when it needs more input


class Channel:
    """One side of a connection. It runs the handshake, then passes data through, encrypted if TLS was negotiated."""

    def __init__(self, path_id: bytes) -> None:
        self.is_established = False
        self._path_id = path_id
        self._tls: TlsSession | None = None
        self._input = b""
        self._output = b""
        self._handshake_bytes = 0
        self._handshake = self._run_handshake()

    @property
    def is_encrypted(self) -> bool:
        return self._tls is not None

    @property
    def is_starting_tls(self) -> bool:
        return bool(self._tls and not self._tls.is_established)

    def receive(self, data: bytes) -> bytes:
        """Process `data` from the network, and return the application data that it contains."""
        plaintext = self._tls.decrypt(data) if self._tls else data
        if self.is_established:
            return plaintext
        self._input += plaintext
        try:
            next(self._handshake)
        except StopIteration:
            self.is_established = True
            if self._tls:
                self.receive = self._tls.decrypt  # type: ignore[method-assign]
            return self._input
        self._handshake_bytes += len(data)
        if self._handshake_bytes > MAX_HANDSHAKE_BYTES:
            raise ProtocolError(f"the handshake exceeds the limit of {MAX_HANDSHAKE_BYTES} bytes")
        return b""

    def send(self, data: bytes | bytearray = b"") -> bytes | bytearray:
        """Return the bytes to write to the network: pending handshake output, followed by `data`."""
        if self._tls:
            data = self._tls.encrypt(data)
            if self.is_established:
                self.send = self._tls.encrypt  # type: ignore[method-assign]
        if self._output:
            data, self._output = self._output + data, b""
        return data

    def _run_handshake(self) -> Coroutine[None]:
        raise NotImplementedError

    def _write(self, data: bytes) -> None:
        self._output = bytes(self.send(data))

    def _wait_for_input(self, byte_count: int) -> Coroutine[None]:
        while len(self._input) < byte_count:
            yield

    def _read(self, byte_count: int) -> Coroutine[bytes]:
        yield from self._wait_for_input(byte_count)
        data, self._input = self._input[:byte_count], self._input[byte_count:]
        return data

    def _peek_version(self) -> Coroutine[int]:
        """Return the peer's protocol version without consuming input."""
        yield from self._wait_for_input(PREFIX.size)
        magic, version = PREFIX.unpack_from(self._input)
        if magic != MAGIC:
            raise ProtocolError("the peer does not use Scaler's protocol")
        return int(version)

    def _bind_channel(self, *, use_tls: bool, is_server: bool) -> Coroutine[bytes]:
        """Return the channel binding. If `use_tls`, first negotiate TLS in the role that `is_server` selects."""
        if not use_tls:
            if self._path_id == NO_PATH_ID:
                raise AuthenticationError("the peer is not on loopback and declined TLS")
            return self._path_id
        self._tls = TlsSession(is_server=is_server)
        self._input = self._tls.decrypt(self._input)
        while not self._tls.is_established:
            yield
        return hashlib.sha256(self._tls.certificate).digest()


class ClientChannel(Channel):
    """The client side of a connection to `service`. `credential` is the token or a ticket."""

    def __init__(self, path_id: bytes, service: Service, credential: str | Ticket) -> None:
        super().__init__(path_id)
        self._service = service
        self._credential = credential
        next(self._handshake)

    def _run_handshake(self) -> Coroutine[None]:
        credential = self._credential
        stub, key = (
            credential if isinstance(credential, Ticket) else (NO_TICKET, derive_secret(credential, "handshake"))
        )
        greeting = GREETING.pack(MAGIC, VERSION, self._service, os.urandom(32), self._path_id, stub)
        self._write(greeting)
        _check_version((yield from self._peek_version()))
        reply = yield from self._read(REPLY.size)
        binding = yield from self._bind_channel(use_tls=REPLY.unpack(reply)[2], is_server=False)
        self._write(compute_proof(key, b"dialer", greeting + reply + binding))
        response = yield from self._read(1 + PROOF_BYTES)
        status, proof = response[0], response[1:]
        if status == HandshakeStatus.INVALID_TICKET:
            raise AuthenticationError("the group's ticket has expired or has already been used")
        if status == HandshakeStatus.WRONG_SERVICE:
            raise ProtocolError(f"the port belongs to a Scaler service that is not a {self._service.name.lower()}")
        if status != HandshakeStatus.ACCEPTED:
            raise AuthenticationError(f"wrong token: set ${TOKEN_VARIABLE} to the cluster's token")
        if not hmac.compare_digest(proof, compute_proof(key, b"listener", greeting + reply + binding)):
            raise AuthenticationError("the peer failed to prove that it has the token")


class ServerChannel(Channel):
    """The server side of a connection to `service`, which authenticates clients against `token`.

    `redeem_ticket` marks a ticket stub as used and returns whether it was valid. Without it, tickets are rejected.
    """

    def __init__(
        self, path_id: bytes, service: Service, token: str, redeem_ticket: Callable[[bytes], bool] | None = None
    ) -> None:
        super().__init__(path_id)
        self.uses_ticket = False
        self._service = service
        self._token = token
        self._redeem_ticket = redeem_ticket

    def _run_handshake(self) -> Coroutine[None]:
        version = yield from self._peek_version()
        if version != VERSION:
            self._write(PREFIX.pack(MAGIC, VERSION))  # lets the client report both versions too
        _check_version(version)
        greeting = yield from self._read(GREETING.size)
        _, _, service, _, path_id, stub = GREETING.unpack(greeting)
        self.uses_ticket = stub != NO_TICKET
        use_tls = path_id != self._path_id or path_id == NO_PATH_ID
        reply = REPLY.pack(MAGIC, VERSION, use_tls, os.urandom(32))
        self._write(reply)
        binding = yield from self._bind_channel(use_tls=use_tls, is_server=True)
        key = Ticket.sign(self._token, stub).secret if self.uses_ticket else derive_secret(self._token, "handshake")
        proof = yield from self._read(PROOF_BYTES)
        if not hmac.compare_digest(proof, compute_proof(key, b"dialer", greeting + reply + binding)):
            self._reject_client(HandshakeStatus.WRONG_TOKEN)
        if service != self._service:
            self._reject_client(HandshakeStatus.WRONG_SERVICE)
        if self.uses_ticket and not (self._redeem_ticket and self._redeem_ticket(stub)):
            self._reject_client(HandshakeStatus.INVALID_TICKET)
        self._write(bytes([HandshakeStatus.ACCEPTED]) + compute_proof(key, b"listener", greeting + reply + binding))

    def _reject_client(self, status: HandshakeStatus) -> None:
        """Queue `status` for the client, and raise AuthenticationError."""
        self._write(bytes([status]) + bytes(PROOF_BYTES))
        raise AuthenticationError(status.name.lower().replace("_", " "))


def is_store_greeting(initial_data: bytes) -> bool:
    """Return whether `initial_data`, which must be longer than PREFIX, begins a greeting to the store."""
    return initial_data.startswith(PREFIX.pack(MAGIC, VERSION) + bytes([Service.STORE]))


def _check_version(peer_version: int) -> None:
    if peer_version != VERSION:
        raise ProtocolError(
            f"the peer uses version {peer_version} of the protocol, and this process uses version {VERSION}: "
            "install the same Scaler release on both"
        )


def compute_proof(key: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(key, role + transcript, "sha256")

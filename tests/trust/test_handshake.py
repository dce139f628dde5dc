"""Both sides of the handshake, connected in memory, directly or through a man in the middle."""

import os
import ssl
from contextlib import suppress

import pytest

from scaler import AuthenticationError, ProtocolError
from scaler.transport import tls
from scaler.transport.credentials import derive_butler_credential
from scaler.transport.handshake import (
    GREETING,
    MAGIC,
    MAX_HANDSHAKE_BYTES,
    NO_PATH_ID,
    PREFIX,
    PROOF_BYTES,
    REPLY,
    VERSION,
    ClientChannel,
    ServerChannel,
    Service,
)
from tests.trust.peers import run_handshake

TOKEN = "0123456789abcdef"
LOOPBACK, OTHER_LOOPBACK = b"a" * 32, b"b" * 32
parametrize_path = pytest.mark.parametrize("path", [LOOPBACK, NO_PATH_ID], ids=["loopback", "network"])


def create_channels(path, credential=TOKEN):
    return ClientChannel(path, Service.SCHEDULER, credential), ServerChannel(path, Service.SCHEDULER, TOKEN)


@pytest.mark.parametrize(
    ("paths", "is_encrypted"),
    [
        ((LOOPBACK, LOOPBACK), False),
        ((LOOPBACK, OTHER_LOOPBACK), True),
        ((LOOPBACK, NO_PATH_ID), True),
        ((NO_PATH_ID, LOOPBACK), True),
        ((NO_PATH_ID, NO_PATH_ID), True),
    ],
)
def test_only_a_direct_loopback_connection_is_plaintext(paths, is_encrypted):
    client, server = ClientChannel(paths[0], Service.STORE, TOKEN), ServerChannel(paths[1], Service.STORE, TOKEN)
    run_handshake(client, server)
    sent = client.send(b"task data")
    assert (b"task data" not in sent) == is_encrypted
    assert server.receive(sent) == b"task data"


@parametrize_path
@pytest.mark.parametrize("credential", [TOKEN[::-1], derive_butler_credential(TOKEN)])
def test_wrong_credential_is_rejected(path, credential):
    client, server = create_channels(path, credential)
    with pytest.raises(AuthenticationError):
        run_handshake(client, server)
    assert not server.is_established
    with pytest.raises(AuthenticationError, match="SCALER_TOKEN"):
        client.receive(server.send())


@parametrize_path
def test_server_rejects_a_replayed_handshake(path):
    recording = []
    run_handshake(*create_channels(path), to_server=lambda data: recording.append(data) or data)
    server = create_channels(path)[1]
    with pytest.raises((AuthenticationError, ProtocolError)):
        list(map(server.receive, recording))
    assert not server.is_established


def test_client_rejects_a_replayed_handshake():
    recording = []
    run_handshake(*create_channels(LOOPBACK), to_client=lambda data: recording.append(data) or data)
    with pytest.raises(AuthenticationError, match="failed to prove"):
        list(map(create_channels(LOOPBACK)[0].receive, recording))


def test_client_rejects_its_own_reflected_proof():
    client, _ = create_channels(LOOPBACK)
    client.receive(REPLY.pack(MAGIC, VERSION, False, os.urandom(32)))
    proof = client.send()[-PROOF_BYTES:]
    with pytest.raises(AuthenticationError, match="failed to prove"):
        client.receive(b"\0" + proof)


def test_remote_client_rejects_a_downgrade_to_plaintext():
    client, _ = create_channels(NO_PATH_ID)
    client.send()
    with pytest.raises(AuthenticationError, match="declined TLS"):
        client.receive(REPLY.pack(MAGIC, VERSION, False, os.urandom(32)))
    assert client.send() == b""


def test_loopback_relay_cannot_force_plaintext():
    client, server = create_channels(LOOPBACK)[0], create_channels(OTHER_LOOPBACK)[1]
    with pytest.raises(AuthenticationError):
        run_handshake(client, server, to_server=lambda data: data.replace(LOOPBACK, OTHER_LOOPBACK))


def test_relay_that_terminates_tls_cannot_forward_the_proof(monkeypatch):
    client, server = create_channels(NO_PATH_ID)
    server.receive(client.send())
    client.receive(server.send())
    monkeypatch.setattr(tls, "_get_server_context", tls._get_server_context.__wrapped__)  # gives the relay its own key
    relay_server, relay_client = tls.TlsSession(is_server=True), tls.TlsSession(is_server=False)
    relay_server.decrypt(client.send())
    client.receive(relay_server.encrypt(b""))
    proof = relay_server.decrypt(client.send())
    assert len(proof) == PROOF_BYTES
    relay_client.decrypt(b"")
    server.receive(relay_client.encrypt(b""))
    relay_client.decrypt(server.send())
    with pytest.raises(AuthenticationError, match="wrong token"):
        server.receive(relay_client.encrypt(proof))


@pytest.mark.parametrize("tamper", [lambda record: record * 2, lambda record: record[:-1] + bytes([record[-1] ^ 1])])
def test_replayed_or_modified_record_fails_the_connection(tamper):
    client, server = create_channels(NO_PATH_ID)
    run_handshake(client, server)
    with pytest.raises(ProtocolError, match="TLS session failed"):
        server.receive(tamper(client.send(b"task data")))
    assert b"reason" not in server.send(b"reason")


def test_both_sides_report_a_version_mismatch():
    client, server = create_channels(LOOPBACK)
    newer_prefix = PREFIX.pack(MAGIC, VERSION + 1)
    for channel in (client, server):
        with pytest.raises(ProtocolError, match=f"version {VERSION + 1} .* version {VERSION}"):
            channel.receive(newer_prefix)
    assert server.send() == PREFIX.pack(MAGIC, VERSION)


def connect_without_token():
    """Return a TLS session and the server that it is connected to, before any proof is sent."""
    client, server = create_channels(NO_PATH_ID)
    server.receive(client.send()[: GREETING.size])
    server.send()
    session = tls.TlsSession(is_server=False)
    session.decrypt(b"")
    server.receive(session.encrypt(b""))
    session.decrypt(server.send())
    server.receive(session.encrypt(b""))
    return session, server


def test_input_after_tls_close_notify_is_rejected():
    session, server = connect_without_token()
    with suppress(ssl.SSLWantReadError):
        session._ssl_object.unwrap()
    with pytest.raises(ProtocolError, match="closed"):
        server.receive(session.encrypt(b"") + bytes(1000))


def test_oversized_tls_handshake_is_rejected():
    client, server = create_channels(NO_PATH_ID)
    server.receive(client.send())
    hello = b"\1" + (100_000).to_bytes(3) + bytes(2 * MAX_HANDSHAKE_BYTES)
    records = [b"\x16\3\1" + (1024).to_bytes(2) + hello[start : start + 1024] for start in range(0, 40 * 1024, 1024)]
    with pytest.raises(ProtocolError, match=f"limit of {MAX_HANDSHAKE_BYTES}"):
        list(map(server.receive, records))

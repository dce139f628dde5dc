"""A peer with another protocol version is rejected, and both sides name both versions."""

import os
from contextlib import closing

import pytest

from scaler import Client, ProtocolError, StorageError
from scaler.protocol.messages import ClientHello, Refused, ToClient
from scaler.protocol.values import Origin
from scaler.storage import open_store
from scaler.transport import handshake
from scaler.transport.address import Address
from scaler.transport.registration import register_with_scheduler
from tests.support import get_free_address, wait_until


@pytest.mark.parametrize(
    ("connect", "error_type", "offset"), [(Client, ProtocolError, -1), (open_store, StorageError, 1)]
)
def test_version_mismatch_is_reported_on_both_sides(deployment, monkeypatch, connect, error_type, offset):
    deployment.start_scheduler()
    server_version, client_version = handshake.VERSION, handshake.VERSION + offset
    monkeypatch.setattr(handshake, "VERSION", client_version)
    with pytest.raises(error_type, match=f"peer uses version {server_version} .* uses version {client_version}"):
        connect(deployment.address)
    wait_until(lambda: f"peer uses version {client_version} of the protocol" in deployment.log)
    assert f"this process uses version {server_version}" in deployment.log


def test_standalone_store_reports_a_version_mismatch_on_both_sides(deployment, monkeypatch):
    process = deployment.start_command("store", address := get_free_address())
    deployment.callback(lambda: (process.terminate(), process.wait(30)))
    wait_until(lambda: address in deployment.log)
    server_version, client_version = handshake.VERSION, handshake.VERSION + 1
    monkeypatch.setattr(handshake, "VERSION", client_version)
    with pytest.raises(StorageError, match=f"peer uses version {server_version} .* uses version {client_version}"):
        open_store(address)
    wait_until(lambda: f"peer uses version {client_version} of the protocol" in deployment.log)
    assert f"this process uses version {server_version}" in deployment.log


def test_scheduler_refuses_an_unknown_message_by_name(deployment):
    deployment.start_scheduler()
    address, hello = Address.parse(deployment.address), ClientHello(Origin())
    connection, _ = register_with_scheduler(address, os.environ["SCALER_TOKEN"], hello, ToClient)
    with closing(connection):
        assert connection.frames.skips_unknown_messages
        connection.send([["FutureMessage", 1]])
        while type(response := connection.receive()) is not Refused:
            pass
    assert "'FutureMessage' is not supported" in response.reason

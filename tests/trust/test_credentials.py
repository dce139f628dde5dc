"""Tokens, tickets, and confidentiality against other users and the network."""

import os
import stat
import time
from contextlib import closing
from pathlib import Path

import pytest

from scaler import AuthenticationError, Client, ConfigurationError, StorageError
from scaler.protocol.messages import Token
from scaler.scheduler.tickets import RedeemedTickets
from scaler.storage import open_store
from scaler.transport.address import Address
from scaler.transport.connection import Connection
from scaler.transport.credentials import Ticket, get_configuration_directory, load_token
from scaler.transport.handshake import Service
from tests.recovery.deployment import list_object_files
from tests.recovery.relay import Relay
from tests.support import has_exited, wait_until


def exchange_ticket(address, ticket, service=Service.SCHEDULER):
    with closing(Connection.connect(Address.parse(address), service, ticket, Token)) as connection:
        return connection.receive().token


def issue_ticket(lifetime_seconds=600):
    return Ticket.issue(load_token(), os.urandom(8).hex(), time.time() + lifetime_seconds)


@pytest.mark.parametrize("token", ["secret", "0123456789abcde", "ab" * 32])
def test_weak_token_is_refused(monkeypatch, token):
    monkeypatch.setenv("SCALER_TOKEN", token)
    with pytest.raises(ConfigurationError, match="too weak") as exception_info:
        Client()
    assert token not in str(exception_info.value)


def test_token_file_is_created_owner_only_and_rejected_otherwise(monkeypatch, tmp_path):
    monkeypatch.delenv("SCALER_TOKEN")
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    assert load_token() == load_token()
    file = get_configuration_directory() / "token"
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)] == [0o700, 0o600]
    file.chmod(0o644)
    with pytest.raises(ConfigurationError, match="chmod 600"):
        load_token()


def test_wrong_token_is_rejected_for_clients_stores_and_workers(deployment, monkeypatch):
    deployment.start_scheduler()
    monkeypatch.setenv("SCALER_TOKEN", os.urandom(16).hex())
    with pytest.raises(AuthenticationError, match="wrong token"):
        Client(deployment.address)
    with pytest.raises(StorageError, match="wrong token"):
        open_store(deployment.address)
    assert deployment.start_command("worker", deployment.address).wait(30) == 1
    assert "Traceback" not in deployment.log


def test_surviving_store_rejects_the_old_token_after_rotation(deployment, monkeypatch):
    deployment.start_scheduler()
    (old_store,) = deployment.kill(deployment.scheduler)
    with monkeypatch.context() as patch:
        patch.setenv("SCALER_TOKEN", os.urandom(32).hex())
        deployment.start_scheduler()
        wait_until(lambda: has_exited(old_store) and deployment.scheduler.children())
        with closing(open_store(deployment.address)) as store:
            store.put("key", b"value")
    with pytest.raises(StorageError, match="wrong token"):
        open_store(deployment.address)


def test_ticket_is_single_use_across_a_scheduler_restart(deployment):
    deployment.start_scheduler()
    ticket, unused = issue_ticket(), issue_ticket()
    environment = {name: value for name, value in os.environ.items() if name != "SCALER_TOKEN"}
    deployment.start_group(env=environment | {"SCALER_TICKET": ticket.to_string()})
    with pytest.raises(AuthenticationError, match="expired or has already been used"):
        exchange_ticket(deployment.address, ticket)

    deployment.kill(deployment.scheduler)
    deployment.start_scheduler()
    with pytest.raises(AuthenticationError, match="expired or has already been used"):
        exchange_ticket(deployment.address, ticket)
    assert exchange_ticket(deployment.address, unused) == load_token()
    assert deployment.connect_client().submit(abs, -1).result() == 1  # the group reconnected with the token


def test_expired_forged_or_misdirected_ticket_is_rejected(deployment):
    deployment.start_scheduler()
    expired, valid = issue_ticket(-1), issue_ticket()
    for ticket in (
        expired,
        expired._replace(stub=expired.stub[:16] + valid.stub[16:]),
        valid._replace(secret=bytes(32)),
    ):
        with pytest.raises(AuthenticationError):
            exchange_ticket(deployment.address, ticket)
    with pytest.raises(AuthenticationError):
        exchange_ticket(deployment.address, valid, Service.STORE)
    assert exchange_ticket(deployment.address, valid) == load_token()  # the failed attempts did not redeem it


def test_redeemed_tickets_are_pruned_only_after_expiry(tmp_path):
    (tmp_path / "1000-00").touch()
    ticket = issue_ticket()
    assert RedeemedTickets(tmp_path).redeem_ticket(ticket.stub)
    assert len(os.listdir(tmp_path)) == 1
    assert not RedeemedTickets(tmp_path).redeem_ticket(ticket.stub)


def test_relayed_traffic_is_encrypted(deployment):
    deployment.start_scheduler()
    relay = deployment.enter_context(Relay(deployment.address, recording=True))
    secret = b"the desk's positions"
    exchange_ticket(relay.address, issue_ticket())
    deployment.start_group(address=relay.address)
    assert deployment.connect_client(relay.address).submit(bytes, secret).result() == secret
    with closing(open_store(relay.address)) as store:
        store.put("key", secret)
        assert store.get("key") == secret
    assert len(relay.sent) == 4
    for recording in (*relay.sent, *relay.received):
        assert secret not in recording
        assert load_token().encode() not in recording


def test_objects_and_sockets_are_owner_only_and_the_token_is_in_no_listing(deployment):
    permissive_umask = {"umask": 0}
    deployment.start_scheduler("--store-memory=3MB", **permissive_umask)
    agent = deployment.start_group(**permissive_umask)
    client = deployment.connect_client()
    futures = [client.submit(bytes, 2**21) for _ in range(3)]
    assert client.map(len, futures) == [2**21] * 3

    memory, disk = deployment.store_directory, (deployment.store_directory / "disk").resolve()
    assert len(list_object_files(memory)) > len(os.listdir(disk)) > 0
    assert (memory / "socket").is_socket()
    objects = [path for directory in (memory, disk) for path in Path(directory).glob("o*")]
    assert [path for path in (memory, disk, *objects) if path.stat().st_mode & 0o077] == []
    for process in (agent, deployment.scheduler, *agent.children(recursive=True), *deployment.scheduler.children()):
        assert load_token() not in " ".join(process.cmdline())
        assert not [connection for connection in process.net_connections("unix") if connection.laddr.startswith("@")]
    assert load_token() not in deployment.log

"""A peer that exceeds a limit is disconnected without affecting others. The scheduler runs under resource limits."""

import resource
import socket
from contextlib import ExitStack, closing, suppress

import pytest

from scaler import Client, DisconnectedError, ProtocolError
from scaler.protocol.frames import MAX_FRAME_BYTES, encode_frames
from scaler.protocol.limits import MAX_NAME_LENGTH, MAX_NESTING_DEPTH, MAX_WORKERS
from scaler.protocol.messages import GroupHello, Refused, RetainObjects, Submit, Sync, ToGroup
from scaler.protocol.values import INLINE_LIMIT_BYTES, Call, Parent, TaskOptions, Value, WorkerSpec
from scaler.storage import open_store
from scaler.tags import MAX_TAG_LENGTH, MAX_TAGS
from scaler.transport.address import Address
from scaler.transport.credentials import load_token
from scaler.transport.handshake import MAGIC, PREFIX, VERSION, Service
from scaler.transport.registration import get_process_origin, register_with_scheduler
from tests.recovery.deployment import Deployment
from tests.support import get_free_address, wait_until
from tests.trust.peers import connect, read_until_closed, register_client

OPEN_FILE_LIMIT = 128
RESOURCE_LIMITS = ["prlimit", f"--nofile={OPEN_FILE_LIMIT}", f"--data={2**30}"]
STORE_GREETING_PREFIX = PREFIX.pack(MAGIC, VERSION) + bytes([Service.STORE])


@pytest.fixture(scope="module")
def limited_site(tmp_path_factory):
    with Deployment(tmp_path_factory.mktemp("limited")) as deployment:
        deployment.start_scheduler(prefix=RESOURCE_LIMITS)
        deployment.start_group()
        deployment.other_client = deployment.connect_client()
        yield deployment


@pytest.fixture
def address(limited_site):
    yield limited_site.address
    assert limited_site.other_client.submit(len, bytes(2**20)).result() == 2**20
    assert "Traceback" not in limited_site.log


def encode_raw_frame(message):
    return len(message).to_bytes(4) + message


def encode_submit(name="f", task_options=None, arguments=b"", parent=None):
    return encode_frames([Submit(name, task_options or TaskOptions("python"), [Call(2, 1, arguments)], {}, parent)])


LIMIT_VIOLATIONS = {
    "frame": ((MAX_FRAME_BYTES + 1).to_bytes(4), f"limit of {MAX_FRAME_BYTES}"),
    "nested arrays": (encode_raw_frame(b"\x93\xa4Sync\1" + b"\x91" * 10**6 + b"\1"), "nested too deeply"),
    "oversized array header": (encode_raw_frame(b"\x92\xa6Resume\xdd\xff\xff\xff\xff"), "truncated"),
    "tags": (encode_submit(task_options=TaskOptions("python", ("a",) * (MAX_TAGS + 1))), f"<= {MAX_TAGS}"),
    "preferred tags": (
        encode_submit(task_options=TaskOptions("python", (), ("a",) * (MAX_TAGS + 1))),
        f"<= {MAX_TAGS}",
    ),
    "tag": (encode_submit(task_options=TaskOptions("python", ("a" * (MAX_TAG_LENGTH + 1),))), f"<= {MAX_TAG_LENGTH}"),
    "name": (encode_submit("f" * (MAX_NAME_LENGTH + 1)), f"<= {MAX_NAME_LENGTH}"),
    "arguments": (encode_submit(arguments=bytes(INLINE_LIMIT_BYTES + 1)), f"<= {INLINE_LIMIT_BYTES}"),
    "value": (encode_frames([RetainObjects({1: Value(bytes(INLINE_LIMIT_BYTES + 1))})]), f"<= {INLINE_LIMIT_BYTES}"),
    "nested tasks": (encode_submit(parent=Parent(1, 1, MAX_NESTING_DEPTH)), f"<= {MAX_NESTING_DEPTH - 1}"),
}


@pytest.mark.parametrize("violation", LIMIT_VIOLATIONS)
def test_rejection_names_the_exceeded_limit(address, violation):
    frames, expected_reason = LIMIT_VIOLATIONS[violation]
    with register_client(address) as peer:
        peer.socket.sendall(frames)
        while not isinstance(reply := peer.receive(), Refused):
            pass
        assert expected_reason in reply.reason
        read_until_closed(peer.socket)


def test_message_at_the_limits_is_accepted(address):
    tags = tuple(f"{index:0{MAX_TAG_LENGTH}}" for index in range(MAX_TAGS))
    with register_client(address) as peer:
        peer.socket.sendall(
            encode_submit("f" * MAX_NAME_LENGTH, TaskOptions("python", tags, tags), bytes(INLINE_LIMIT_BYTES))
        )
        peer.send([Sync(1)])
        while peer.receive() != Sync(1):
            pass


def test_group_with_too_many_workers_is_refused(address):
    hello = GroupHello(get_process_origin(), "big", [WorkerSpec("id", ())] * (MAX_WORKERS + 1))
    with pytest.raises(ProtocolError, match=f"<= {MAX_WORKERS}"):
        register_with_scheduler(Address.parse(address), load_token(), hello, ToGroup)


def test_refused_client_fails_its_futures_with_the_reason(address, monkeypatch):
    monkeypatch.setattr("scaler.tags.MAX_TAGS", 2 * MAX_TAGS)
    with Client(address) as client, pytest.raises(DisconnectedError, match=f"refused.*<= {MAX_TAGS}"):
        client.options(tags=map(str, range(MAX_TAGS + 1))).submit(abs, 1).result()


@pytest.mark.parametrize(
    "initial_data", [b"GET / HTTP/1.1\r\n\r\n", STORE_GREETING_PREFIX, STORE_GREETING_PREFIX[:-1] + b"\1"]
)
def test_flooding_unauthenticated_peer_is_disconnected(address, initial_data):
    with connect(address) as stream, pytest.raises(ConnectionError):  # noqa: PT012
        stream.sendall(initial_data)
        for _ in range(2**10):
            stream.sendall(bytes(2**20))


@pytest.mark.parametrize("initial_data", [b"", STORE_GREETING_PREFIX], ids=["scheduler", "store"])
def test_idle_unauthenticated_connections_do_not_block_clients(address, initial_data):
    with ExitStack() as streams:
        for _ in range(3 * OPEN_FILE_LIMIT):
            streams.enter_context(connect(address)).sendall(initial_data)
        with Client(address) as client, closing(open_store(address)) as store:
            assert client.submit(abs, -1).result() == 1
            assert store.list("nothing") == []


def test_scheduler_reports_its_connection_limit(address, limited_site):
    with ExitStack() as peers, pytest.raises(ProtocolError, match=f"limit of {OPEN_FILE_LIMIT} open files"):  # noqa: PT012
        for _ in range(OPEN_FILE_LIMIT):
            peers.enter_context(register_client(address))
    wait_until(lambda: limited_site.status)


def test_store_recovers_from_descriptor_exhaustion(deployment):
    address = get_free_address()
    process = deployment.start_command("store", address)
    deployment.callback(lambda: (process.terminate(), process.wait(30)))
    wait_until(lambda: "listens" in deployment.log)
    open_store(address).close()
    limits = process.rlimit(resource.RLIMIT_NOFILE)
    process.rlimit(resource.RLIMIT_NOFILE, (4, limits[1]))
    connect(address).close()  # a blocked `accept` has already reserved its descriptor
    with socket.create_connection(Address.parse(address), timeout=0.2) as pending_stream, suppress(TimeoutError):
        pending_stream.recv(1)
    process.rlimit(resource.RLIMIT_NOFILE, limits)
    with closing(open_store(address)) as store:
        assert store.list("") == []

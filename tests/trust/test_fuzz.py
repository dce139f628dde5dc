"""For any input, each parser returns a value or raises its documented error."""

import json
from contextlib import suppress
from itertools import pairwise

import msgspec
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from scaler import AuthenticationError, ConfigurationError, ProtocolError
from scaler.butler.backends.local import LocalBackend
from scaler.butler.configuration import load_configuration
from scaler.protocol import messages, store
from scaler.protocol.frames import FrameReader, encode_frames
from scaler.protocol.values import Call, Origin, Parent, Stored, TaskOptions, Value, WorkerSpec
from scaler.protocol.webhooks import GroupListing, WorkerResponse
from scaler.tags import expand_tag_prefixes, parse_tags
from scaler.transport.credentials import Ticket
from scaler.transport.handshake import MAGIC, NO_PATH_ID, PREFIX, VERSION, ClientChannel, ServerChannel, Service
from scaler.transport.webhook_client import ButlerCallError, Response
from tests.butler.support import RunningButler, write_file
from tests.trust.peers import run_handshake

TOKEN = "0123456789abcdef"
TO_SCHEDULER = messages.FromClient | messages.FromGroup
SAMPLES = [
    messages.Submit(
        "f", TaskOptions("python", ("a",), ("b",)), [Call(2, 1, b"x", (3,))], {1: Value(b"y")}, Parent(1, 1, 1)
    ),
    messages.GroupHello(Origin("host", "machine", 1), "group", [WorkerSpec("id", ("python",), ("a",))]),
    messages.TasksFinished(0, {2: Value(Stored("key", 5000), references=(4,))}, 0.5),
    messages.ReleaseObjects([1, 2**62]),
]
TICKET = Ticket.issue(TOKEN, "id", 1)
STREAM = bytes(encode_frames(SAMPLES))

split_positions = st.lists(st.integers(0, len(STREAM)), max_size=6)
edits = st.lists(st.tuples(st.integers(0, 2**12), st.integers(0, 3), st.binary(max_size=5)), min_size=1, max_size=3)
paths = st.sampled_from([b"a" * 32, NO_PATH_ID])


def split_at(data, positions):
    bounds = [0, *sorted(positions), len(data)]
    return [data[start:end] for start, end in pairwise(bounds)]


def apply_edits(data, changes):
    for position, length, replacement in changes:
        position %= len(data) + 1
        data = data[:position] + replacement + data[position + length :]
    return data


def build_tree_strategy(keys, *leaves):
    scalars = st.one_of(st.none(), st.booleans(), st.integers(-(2**63), 2**64 - 1), st.floats(), *leaves)
    return st.recursive(scalars, lambda inner: st.lists(inner, max_size=4) | st.dictionaries(keys, inner, max_size=3))


@given(split_positions)
def test_frames_decode_from_any_chunking(positions):
    reader = FrameReader(TO_SCHEDULER)
    assert [message for chunk in split_at(STREAM, positions) for message in reader.feed(chunk)] == SAMPLES


@settings(max_examples=500)
@given(edits, split_positions)
def test_corrupted_frames_decode_or_raise_protocol_error(changes, positions):
    reader = FrameReader(TO_SCHEDULER)
    with suppress(ProtocolError):
        for chunk in split_at(apply_edits(STREAM, changes), positions):
            assert all(isinstance(message, TO_SCHEDULER) for message in reader.feed(chunk))


@pytest.mark.parametrize("types", [TO_SCHEDULER, messages.ToClient, messages.ToGroup, store.ToStore, store.FromStore])
@given(st.data())
def test_arbitrary_fields_decode_or_raise_protocol_error(types, data):
    name = data.draw(st.sampled_from([message_type.__name__ for message_type in types.__args__]))
    fields = data.draw(st.lists(build_tree_strategy(st.integers(0, 9) | st.text(), st.text(), st.binary()), max_size=5))
    with suppress(ProtocolError):
        (message,) = FrameReader(types).feed(encode_frames([[name, *fields]]))
        assert type(message).__name__ == name


@settings(max_examples=300)
@given(
    paths, st.sampled_from([b"", PREFIX.pack(MAGIC, VERSION)]), st.binary(min_size=140, max_size=400), split_positions
)
def test_random_bytes_never_complete_a_handshake(path, prefix, random_bytes, positions):
    for channel in (ServerChannel(path, Service.SCHEDULER, TOKEN), ClientChannel(path, Service.SCHEDULER, TOKEN)):
        with suppress(AuthenticationError, ProtocolError):
            assert not any(map(channel.receive, split_at(prefix + random_bytes, positions)))
        channel.send()
        assert not channel.is_established


@settings(max_examples=300)
@given(paths, st.integers(0, 3), st.integers(0, 2**12), st.integers(1, 255))
def test_any_modified_byte_fails_the_handshake(path, message_index, position, mask):
    """Under TLS only the first two messages are modified, because TLS ignores some bytes of its own handshake."""
    message_index %= 2 if path == NO_PATH_ID else 4
    message_indexes = iter(range(10))

    def flip_bits(data):
        data = bytearray(data)
        if next(message_indexes) == message_index:
            data[position % len(data)] ^= mask
        return bytes(data)

    client = ClientChannel(path, Service.SCHEDULER, TOKEN)
    with suppress(AuthenticationError, ProtocolError):
        run_handshake(client, ServerChannel(path, Service.SCHEDULER, TOKEN), flip_bits, flip_bits)
    assert not client.is_established


@given(st.text() | edits.map(lambda changes: apply_edits(TICKET.to_string().encode(), changes).decode("latin-1")))
def test_arbitrary_ticket_text_parses_or_raises_configuration_error(text):
    with suppress(ConfigurationError):
        ticket = Ticket.parse(text)
        assert Ticket.parse(ticket.to_string()) == ticket


tag_texts = st.text(" :.,v019aAİ\t", max_size=12) | st.text(st.characters(), max_size=300)


@settings(max_examples=500)
@given(tag_texts | st.lists(tag_texts | st.none() | st.binary(), max_size=4))
@example("İ" * 200)  # longer in lower case
@example("gpu:\udc80")  # a byte of a command line that is not UTF-8
def test_tags_that_are_accepted_are_canonical_and_can_be_sent(raw_tags):
    with suppress(ConfigurationError):
        tags = parse_tags(raw_tags)
        assert parse_tags(tags) == parse_tags(",".join(tags)) == tags
        assert expand_tag_prefixes(tags) >= set(tags)
        submit = messages.Submit("f", TaskOptions("python", tags), [])
        assert FrameReader(TO_SCHEDULER).feed(encode_frames([submit])) == [submit]


FIELDS = "tasks tags count workers prefer runtime worker_groups worker_group_id worker_group_ids worker_ids state"
amounts = st.integers(-1, 3) | st.integers() | st.just(10**400)
quantities = st.builds("memory:{}{}".format, amounts | st.floats(), st.sampled_from(["", "gb", "b"]))
tag_lists = st.lists(tag_texts | quantities, max_size=3)
demands = st.fixed_dictionaries(
    {"tags": tag_lists, "count": amounts},
    optional={"workers": amounts, "prefer": tag_lists, "runtime": st.none() | tag_texts.map("python:".__add__)},
)
groups = st.fixed_dictionaries({"worker_group_id": tag_texts, "worker_ids": tag_lists, "state": st.just("failed")})
documents = build_tree_strategy(st.sampled_from(FIELDS.split()), st.text()) | st.fixed_dictionaries(
    {"tasks": st.lists(demands, max_size=3), "worker_group_ids": tag_lists, "worker_groups": st.lists(groups)}
)
valid_json_bodies = documents.map(lambda document: json.dumps(document).encode())
bodies = valid_json_bodies | st.builds(apply_edits, valid_json_bodies, edits) | st.just(b'{"unknown":' + b"[" * 10**5)


class NoOpBackend(LocalBackend):
    def start_group(self, launch):
        return launch.group_id


@pytest.fixture(scope="module")
def butler(tmp_path_factory):
    pool = {"name": "plain", "backend": "local", "max_groups": 2, "memory": "8gb"}
    provisioners = load_configuration(write_file(tmp_path_factory.mktemp("butler") / "site.toml", pool)).provisioners
    provisioners[0].backend.__class__ = NoOpBackend
    butler = RunningButler(provisioners)
    yield butler
    butler.stop()


@settings(max_examples=300)
@given(st.sampled_from(["/request", "/release"]), bodies)
def test_butler_responds_200_or_400_to_any_body(butler, path, body):
    assert butler.call(path, body)[0] in (200, 400)


@settings(max_examples=200)
@given(st.sampled_from([WorkerResponse, GroupListing]), bodies)
def test_arbitrary_response_decodes_or_raises_butler_call_error(body_type, body):
    with suppress(ButlerCallError):
        response = Response(200, body).decode_json(body_type)
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(response), type=body_type) == response

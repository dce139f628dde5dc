"""The specification, its schema and its vectors agree with the code."""

import json
import re

import pytest

from conformance import definitions
from scaler.errors import ProtocolError
from scaler.protocol.frames import FrameReader, encode_frames
from scaler.protocol.messages import ToClient
from scaler.protocol.values import FailureKind, create_failure

SPECIFICATION = (definitions.OUTPUT_DIRECTORY.parent / "protocol.md").read_text(encoding="utf-8")
STRUCTURES = definitions.build_schema()["structures"]


def test_the_schema_and_the_vectors_are_up_to_date():
    for path, text in definitions.render_documents().items():
        assert path.read_text(encoding="utf-8") == text, "run `python -m conformance.definitions`"


def test_each_vector_is_read_and_written_byte_for_byte():
    for vector in json.loads((definitions.OUTPUT_DIRECTORY / "vectors.json").read_bytes())["frames"]:
        frame = bytes.fromhex(vector["frame"])
        assert encode_frames(FrameReader(definitions.DIRECTIONS[vector["direction"]]).feed(frame)) == frame


def test_unknown_fields_and_messages_are_skipped():
    for vector in definitions.build_extension_vectors():
        reader = FrameReader(definitions.DIRECTIONS[vector["direction"]])
        reader.skips_unknown_messages = True
        assert encode_frames(reader.feed(bytes.fromhex(vector["frame"]) * 2)).hex() == vector["decoded_as"] * 2


def test_malformed_known_message_is_not_skipped():
    reader = FrameReader(ToClient)
    reader.skips_unknown_messages = True
    with pytest.raises(ProtocolError, match="malformed"):
        reader.feed(encode_frames([["TaskResults", "not a map"]]))


def test_unknown_record_field_is_skipped_and_unknown_failure_kind_is_an_exception():
    value = [b"", ["future_kind", "text"], [], b"", None, "future field"]
    (message,) = FrameReader(ToClient).feed(encode_frames([["TaskResults", {1: value}]]))
    assert message.values == {1: create_failure(FailureKind.EXCEPTION, "text")}


@pytest.mark.parametrize(
    "name", [name for name, structure in STRUCTURES.items() if structure["form"] != "map by field name"]
)
def test_the_specification_gives_each_field_in_order(name):
    if STRUCTURES[name]["form"] == "message":
        documented_fields = [
            re.findall(r"(?:^|, )(\w+)", fields) for fields in re.findall(rf"`{name}\((.*?)\)`", SPECIFICATION)
        ]
    else:
        documented_fields = [
            re.findall(r"`(\w+)", row) for row in re.findall(rf"^\| `{name}` \|(.*)", SPECIFICATION, re.MULTILINE)
        ]
    assert [field["name"] for field in STRUCTURES[name]["fields"]] in documented_fields

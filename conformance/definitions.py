"""`python -m conformance.definitions` writes the protocol's schema and test vectors from the engine's definitions."""

import hashlib
import json
import typing
from pathlib import Path

import msgspec
from msgspec import inspect

from scaler.protocol import messages, process, store
from scaler.protocol.frames import encode_frames
from scaler.transport import handshake
from scaler.transport.credentials import Ticket, derive_secret
from scaler.worker.control_block import HEADER_BYTES, ControlBlock

OUTPUT_DIRECTORY = Path(__file__).parent.parent / "docs" / "protocol"

DIRECTIONS = {
    "client to scheduler": messages.FromClient,
    "scheduler to client": messages.ToClient,
    "agent to scheduler": messages.FromGroup,
    "scheduler to agent": messages.ToGroup,
    "scheduler to ticket holder": messages.Token,
    "agent to program": process.ToProgram,
    "program to agent": process.FromProgram,
    "to the store": store.ToStore,
    "from the store": store.FromStore,
}
SCALARS = {inspect.IntType: "int", inspect.FloatType: "float", inspect.StrType: "str", inspect.BytesType: "bin"}
SCALARS |= {inspect.BoolType: "bool", inspect.NoneType: "nil"}
EXAMPLES = {"float": 1.5, "str": "żółć", "bin": b"\x92\x01\x02", "bool": True, "nil": None}
EXAMPLE_ID = 2**62 + 7  # more than a double holds exactly
SEQUENCES = (inspect.ListType, inspect.VarTupleType)


def list_members(union: object) -> list[type]:
    return list(typing.get_args(union) or [union])


def describe_type(type_info: inspect.Type, structures: dict[str, object]) -> object:
    """Return the schema of `type_info`, and add the structures that it uses to `structures`."""
    limits = {
        name: limit for name in ("ge", "lt", "max_length") if (limit := getattr(type_info, name, None)) is not None
    }
    if type(type_info) in SCALARS:
        return {"type": SCALARS[type(type_info)], **limits}
    if isinstance(type_info, SEQUENCES):
        return {"type": "array", "items": describe_type(type_info.item_type, structures), **limits}
    if isinstance(type_info, inspect.TupleType):
        return {"type": "tuple", "items": [describe_type(item, structures) for item in type_info.item_types]}
    if isinstance(type_info, inspect.DictType):
        keys, values = describe_type(type_info.key_type, structures), describe_type(type_info.value_type, structures)
        return {"type": "map", "keys": keys, "values": values}
    if isinstance(type_info, inspect.UnionType):
        return {"type": "any of", "types": [describe_type(member, structures) for member in type_info.types]}
    if isinstance(type_info, inspect.EnumType):
        return {"type": "one of", "values": [member.value for member in type_info.cls]}
    assert isinstance(type_info, inspect.StructType), type_info
    fields = [
        {"name": field.name, "required": field.required} | describe_type(field.type, structures)
        for field in type_info.fields
    ]
    form = "message" if type_info.tag else "record" if type_info.array_like else "map by field name"
    structures[type_info.cls.__name__] = {"form": form, "fields": fields}
    return {"type": type_info.cls.__name__}


def build_schema() -> dict[str, object]:
    structures: dict[str, object] = {}
    directions = {
        direction: [describe_type(inspect.type_info(message), structures)["type"] for message in list_members(union)]
        for direction, union in DIRECTIONS.items()
    }
    return {"version": handshake.VERSION, "directions": directions, "structures": dict(sorted(structures.items()))}


def build_example(type_info: inspect.Type, choice: int) -> object:
    """Return a value of the type `type_info`. `choice` selects the member of each union."""
    if isinstance(type_info, inspect.IntType):
        return EXAMPLE_ID if type_info.lt is None else 3
    if type(type_info) in SCALARS:
        return EXAMPLES[SCALARS[type(type_info)]]
    if isinstance(type_info, SEQUENCES):
        return [build_example(type_info.item_type, choice)]
    if isinstance(type_info, inspect.TupleType):
        return [build_example(item, choice) for item in type_info.item_types]
    if isinstance(type_info, inspect.DictType):
        return {build_example(type_info.key_type, choice): build_example(type_info.value_type, choice)}
    if isinstance(type_info, inspect.UnionType):
        return build_example(type_info.types[choice % len(type_info.types)], choice)
    if isinstance(type_info, inspect.EnumType):
        return next(iter(type_info.cls))
    return type_info.cls(**{field.name: build_example(field.type, choice) for field in type_info.fields})


def convert_to_json(value: object) -> object:
    """Convert `value` to JSON, tagging what JSON cannot represent: bytes, 64-bit integers, floats and maps."""
    if isinstance(value, list):
        return [convert_to_json(item) for item in value]
    if isinstance(value, dict):
        return {"map": [[convert_to_json(key), convert_to_json(item)] for key, item in value.items()]}
    taggers = {bytes: lambda: {"bin": value.hex()}, int: lambda: {"int": str(value)}, float: lambda: {"float": value}}
    return taggers.get(type(value), lambda: value)()


def build_frame_vectors() -> list[object]:
    vectors = {}
    for direction, union in DIRECTIONS.items():
        for message in [message for message in list_members(union) if "Status" not in message.__name__]:
            for choice in (0, 1):
                frame = bytes(encode_frames([build_example(inspect.type_info(message), choice)]))
                decoded = convert_to_json(msgspec.msgpack.decode(frame[4:]))
                vectors[direction, frame] = {"direction": direction, "message": decoded, "frame": frame.hex()}
    return list(vectors.values())


def build_extension_vectors() -> list[object]:
    """Return frames from a later release, each with the frames of this release that it must be decoded as."""
    vectors = []
    for direction, message_type in (
        ("scheduler to client", messages.TaskResults),
        ("scheduler to agent", messages.AssignTasks),
        ("agent to program", process.Calls),
    ):
        message = build_example(inspect.type_info(message_type), 0)
        fields = msgspec.msgpack.decode(msgspec.msgpack.encode(message))
        for extended, expected in ([*fields, {"future field": [1]}], [message]), (["FutureMessage", "field"], []):
            frame, expected_frame = encode_frames([extended]).hex(), encode_frames(expected).hex()
            vectors.append({"direction": direction, "frame": frame, "decoded_as": expected_frame})
    return vectors


def build_handshake_vector() -> dict[str, str]:
    token, certificate = "an example token, żółć", b"stands for a certificate in DER"
    magic, version = handshake.MAGIC, handshake.VERSION
    greeting = handshake.GREETING.pack(magic, version, 1, bytes(range(32)), handshake.NO_PATH_ID, handshake.NO_TICKET)
    reply = handshake.REPLY.pack(magic, version, True, bytes(range(32, 64)))
    key, transcript = derive_secret(token, "handshake"), greeting + reply + hashlib.sha256(certificate).digest()
    parts = {"key": key, "greeting": greeting, "reply": reply, "certificate": certificate}
    parts |= {
        f"{role}_proof": handshake.compute_proof(key, role.encode(), transcript) for role in ("dialer", "listener")
    }
    ticket = Ticket.issue(token, "a group", 2_000_000_000).to_string()
    return {"token": token, "ticket": ticket} | {name: part.hex() for name, part in parts.items()}


def build_journal_vectors() -> list[object]:
    """Return journal entries as `ControlBlock` writes them, for calls on both sides of the checksum seed's overflow."""
    vectors = []
    for call_number, result in (1, b"\x01"), (2**32 + 7, EXAMPLES["bin"]), (2**32 - 1, [EXAMPLES["str"] * 3]):
        encoded = msgspec.msgpack.encode(result)
        control_block = ControlBlock()
        control_block.reset_journal(call_number)
        control_block.append_to_journal(call_number, encoded)
        entry_bytes = control_block.words.obj[HEADER_BYTES : HEADER_BYTES + 8 + len(encoded)]
        vectors.append({"call": convert_to_json(call_number), "result": encoded.hex(), "entry": entry_bytes.hex()})
    return vectors


def render_documents() -> dict[Path, str]:
    frames = ",\n".join(f"  {json.dumps(vector, ensure_ascii=False)}" for vector in build_frame_vectors())
    header = {"version": handshake.VERSION, "handshake": build_handshake_vector(), "journal": build_journal_vectors()}
    header["extensions"] = build_extension_vectors()
    header_text = json.dumps(header, ensure_ascii=False, indent=1)
    return {
        OUTPUT_DIRECTORY / "schema.json": json.dumps(build_schema(), indent=1) + "\n",
        OUTPUT_DIRECTORY / "vectors.json": f'{header_text[:-2]},\n "frames": [\n{frames}\n ]\n}}\n',
    }


if __name__ == "__main__":
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for path, text in render_documents().items():
        path.write_text(text, encoding="utf-8")

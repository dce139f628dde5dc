"""Decodes TOML tables into typed structs, with errors that name the key and suggest the closest valid one."""

import re
import tomllib

import msgspec
from msgspec import inspect

from scaler.errors import ConfigurationError
from scaler.spelling import format_unknown_name


def parse_toml(text: str) -> dict[str, object]:
    """Parse `text`. A syntax error raises a `ConfigurationError` that quotes the offending line."""
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        line = text.split("\n")[error.lineno - 1] if error.pos < len(text) else ""
        excerpt = f": {line[:200]!a}" if line else ""  # escaping exposes curly quotes and no-break spaces
        raise ConfigurationError(f"this is not valid TOML. {error}{excerpt}") from None


def decode_table[StructT: msgspec.Struct](table: object, struct_type: type[StructT]) -> StructT:
    """Convert `table` to `struct_type`, or raise a `ConfigurationError` that names the invalid key."""
    _validate_keys_and_literals(table, inspect.type_info(struct_type), "")
    try:
        return msgspec.convert(table, struct_type)
    except msgspec.ValidationError as error:
        raise ConfigurationError(_translate_validation_error(str(error))) from None


def _validate_keys_and_literals(value: object, expected: inspect.Type, key: str) -> None:
    """Check `value`, found at `key`, against the type `expected` for unknown keys, unknown literals and NUL characters.

    msgspec also detects unknown keys and literals, but suggests no correction.
    """
    match value, expected:
        case _, inspect.UnionType(types=options):
            for option in options:
                _validate_keys_and_literals(value, option, key)
        case dict(table), inspect.StructType(fields=fields):
            types = {field.encode_name: field.type for field in fields}
            for name, item in table.items():
                if name not in types:
                    raise ConfigurationError((f"in `{key}`: " if key else "") + format_unknown_name("key", name, types))
                _validate_keys_and_literals(item, types[name], f"{key}.{name}" if key else name)
        case dict(table), inspect.DictType(value_type=item_type):
            for name, item in table.items():
                _validate_keys_and_literals(item, item_type, f"{key}.{name}")
        case list(items), inspect.ListType(item_type=item_type):
            for item in items:
                _validate_keys_and_literals(item, item_type, key)
        case str(literal), inspect.LiteralType(values=choices) if literal not in choices:
            raise ConfigurationError(format_unknown_name(key, literal, map(str, choices)))
        case str(text), _ if "\0" in text:
            raise ConfigurationError(f"`{key}` contains a NUL character, which is invalid in a command line")


def _translate_validation_error(message: str) -> str:
    """Rewrite msgspec's `message` in TOML terminology."""
    problem, _, path = message.partition(" - at `$.")
    problem = re.sub(r"^Object missing required field (`.*`)", r"the key \1 is missing", problem)
    if problem.startswith("Expected "):
        problem = "e" + problem[1:].replace(" | null", "").replace("`object`", "`table`")
    return f"`{path}: {problem}" if path else problem

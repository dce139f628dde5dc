"""Option types and environment variables that several subcommands share."""

from argparse import ArgumentTypeError
from contextlib import suppress

from scaler.errors import ConfigurationError
from scaler.sizes import parse_size

STORAGE_VARIABLE = "SCALER_STORAGE"


def parse_positive_integer(text: str) -> int:
    with suppress(ValueError):
        if (number := int(text)) > 0:
            return number
    raise ArgumentTypeError(f"{text!r} is not a positive integer")


def parse_size_option(option_name: str, text: str | None) -> int | None:
    """Return the byte count of `text`, the value of `option_name`, or None if `text` is None."""
    if text is None:
        return None
    if (size_bytes := parse_size(text)) is None:
        raise ConfigurationError(f"{option_name} {text!r} is not a size with a unit, such as 512MB or 2GB")
    return size_bytes

"""Parsing of memory sizes in options, settings and tags. Units are powers of 1024, so `gb` equals `gib`."""

import re

_UNIT_BYTES = {"m": 2**20, "g": 2**30, "t": 2**40}
_SIZE_PATTERN = re.compile(r"(\d{1,12}(?:\.\d+)?) ?([mgt])i?b?", re.ASCII)


def parse_size(text: str) -> int | None:
    """Return the byte count of `text`, such as `64gb`, or None if it is not a number with a unit."""
    match = _SIZE_PATTERN.fullmatch(text.strip().lower())
    return int(float(match[1]) * _UNIT_BYTES[match[2]]) if match else None

"""Parsing and matching of tags. To the scheduler a tag is an opaque label, even if it names a size."""

import re
from collections.abc import Iterable

from scaler.errors import ConfigurationError
from scaler.sizes import parse_size

MAX_TAGS = 256
MAX_TAG_LENGTH = 256

# "1.5gb" is not a version, so a suffix is allowed only after three or more components, as in "3.15.0rc1".
_VERSION_PATTERN = re.compile(r"v?\d+\.\d+((\.\d+)+[\w+-]*)?")


def parse_tags(tags: str | Iterable[str]) -> tuple[str, ...]:
    """Return `tags` normalized and deduplicated, in order. A single string is split at commas."""
    if isinstance(tags, str):
        tags = [part for part in tags.split(",") if part.strip()]
    if not isinstance(tags, Iterable):
        raise ConfigurationError(f"tags must be a list such as ['gpu:nvidia'], not {tags!r}")
    normalized_tags = tuple(dict.fromkeys(map(_normalize_tag, tags)))
    if len(normalized_tags) > MAX_TAGS:
        raise ConfigurationError(f"{len(normalized_tags)} tags exceed the limit of {MAX_TAGS}")
    return normalized_tags


def _normalize_tag(tag: object) -> str:
    """Validate `tag`, and return it in lower case without spaces around its components."""
    if not isinstance(tag, str):
        raise ConfigurationError(f"a tag must be a string such as 'gpu:nvidia', not {tag!r}")
    if len(tag.lower()) > MAX_TAG_LENGTH:
        raise ConfigurationError(f"the tag {tag[:40]!r}... exceeds the limit of {MAX_TAG_LENGTH} characters")
    if tag.encode(errors="replace").decode() != tag:
        raise ConfigurationError(f"the tag {tag!r} is not valid Unicode")
    if "," in tag:
        raise ConfigurationError(f"the tag {tag!r} contains a comma: pass each tag as a separate item")
    if not tag.strip():
        raise ConfigurationError("a tag cannot be empty")
    return ":".join(part.strip() for part in tag.lower().split(":"))


def expand_tag_prefixes(worker_tags: Iterable[str]) -> frozenset[str]:
    """Return the task tags that `worker_tags` satisfy: each tag, and its prefixes at a colon or a version's dot."""
    prefixes: set[str] = set()
    for tag in worker_tags:
        prefix = ""
        for part in tag.split(":"):
            if _VERSION_PATTERN.fullmatch(part):
                prefixes.update(prefix + part[: dot.start()] for dot in re.finditer(r"\.", part))
            prefixes.add(prefix + part)
            prefix += part + ":"
    return frozenset(prefixes)


def parse_memory_tags(tags: Iterable[str]) -> int | None:
    """Return the largest size in bytes among the `memory:` tags in `tags`, or None if there is none."""
    sizes = (parse_size(tag.removeprefix("memory:")) for tag in tags if tag.startswith("memory:"))
    return max(filter(None, sizes), default=None)


def format_memory_tag(memory_bytes: int) -> str:
    """Return the `memory:` tag for `memory_bytes`, rounded down to whole gigabytes or megabytes."""
    return f"memory:{memory_bytes >> 30}gb" if memory_bytes >> 30 else f"memory:{memory_bytes >> 20}mb"

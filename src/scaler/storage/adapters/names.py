"""Reversible encoding of keys as names that have no special meaning to file systems or servers."""

from urllib.parse import quote, unquote

MAX_COMPONENT_LENGTH = 200  # File systems, and therefore MinIO, allow 255 bytes per path component.

# An escaped key contains no dot, so these cannot occur in one, and file and directory names cannot collide.
DIRECTORY_SUFFIX = ".more/"
OBJECT_SUFFIX = ".scaler"


def escape_key(key: str, safe_characters: str = "") -> str:
    """Percent-encode `key`, except letters, digits, `_-~` and `safe_characters`. Prefixes map to prefixes."""
    return quote(key, safe=safe_characters, errors="surrogatepass").replace(".", "%2E")


def unescape_key(name: str) -> str:
    return unquote(name.replace(DIRECTORY_SUFFIX, ""), errors="surrogatepass")


def encode_key_as_path(key: str) -> str:
    """Return the relative path of `key`, without a suffix. It has several components only if `key` is long."""
    name = escape_key(key)
    offsets = range(0, len(name), MAX_COMPONENT_LENGTH)
    return DIRECTORY_SUFFIX.join(name[offset : offset + MAX_COMPONENT_LENGTH] for offset in offsets)

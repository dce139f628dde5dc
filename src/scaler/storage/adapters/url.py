"""Parsing of store URLs, and error messages that identify a store without revealing its password."""

import math
import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from urllib.parse import parse_qsl, unquote, urlsplit

from scaler.errors import ConfigurationError, StorageError

DEFAULT_TIMEOUT_SECONDS = 20.0  # for a server that does not respond
DEFAULT_RETRY_SECONDS = 10.0  # for a server that refuses or drops connections
DURATION_OPTIONS = ("timeout_seconds", "retry_seconds")
MAX_DURATION_SECONDS = 3600
RETRY_DELAY_SECONDS = 0.25


def redact_password(url: str) -> str:
    """Return `url` with its secrets replaced by `***`. In a malformed URL, whatever may be a secret is replaced."""
    if url.startswith("file:///"):
        return url
    scheme, user, remainder = re.split(r"^((?:\w+://)?)((?:[^:/@]*:)?)", url, maxsplit=1)[1:]
    secret_option_pattern = r"(?i)([?&][^=&]*(?:password|secret|token)[^=&]*=)[^&]*"
    if re.search(secret_option_pattern + "@", url):  # The `@` may terminate a password, or be part of one.
        return f"{scheme}***"
    if "@" in remainder:
        remainder = "***@" + remainder.rpartition("@")[2]
    return re.sub(secret_option_pattern, r"\1***", scheme + user + remainder)


class StoreUrl:
    """The validated URL `text`. Errors show `syntax` as the expected form; `option_names` are the query parameters."""

    def __init__(
        self,
        text: str,
        syntax: str,
        option_names: Collection[str] = (),
        *,
        takes_password: bool = False,
        timeout_seconds: float = DEFAULT_TIMEOUT_SECONDS,
    ) -> None:
        self._redacted_text = redact_password(text)
        self._syntax = syntax
        try:
            parts = urlsplit(text)
            self.host, self.port = parts.hostname or "", parts.port
            self.host.encode("idna")
            self.options = dict(parse_qsl(parts.query, keep_blank_values=True))
        except ValueError:
            # The message of this error can quote part of the password.
            raise self.create_error("its host or port is malformed, or a password is not percent-encoded") from None
        # An unencoded `/`, `?` or `#` in a password would make its start parse as a host, a port or an option name.
        if "#" in text or (parts.netloc and "@" in parts.path + parts.query):
            raise self.create_error("percent-encode every #, and any of /?@ in a password, a path or an option")
        self.scheme, self.path = parts.scheme, unquote(parts.path)
        self.username, self.password = unquote(parts.username or ""), unquote(parts.password or "")
        if "@" in parts.netloc and not takes_password:
            raise self.create_error("this type of store takes no user or password")
        if "@" in parts.netloc and not self.password:
            raise self.create_error("the password must come after a colon")
        if not self.options.keys() <= set(option_names):
            names = ", ".join(sorted(option_names))
            raise self.create_error(f"its options can be {names}" if names else "it takes no options")
        self.timeout_seconds = self._parse_duration("timeout_seconds", timeout_seconds)
        self.retry_seconds = self._parse_duration("retry_seconds", DEFAULT_RETRY_SECONDS)
        self.retry_count = math.ceil(self.retry_seconds / RETRY_DELAY_SECONDS)

    def __repr__(self) -> str:
        return self._redacted_text

    def create_error(self, reason: str) -> ConfigurationError:
        """Return an error stating that this URL is invalid because of `reason`."""
        return ConfigurationError(f"{self} is not a URL of the form {self._syntax}: {reason}")

    @contextmanager
    def translate_errors(self, error_types: tuple[type[Exception], ...], hint: str = "") -> Iterator[None]:
        """Re-raise `error_types` as a `StorageError` whose message names this URL and ends with `hint`."""
        try:
            yield
        except error_types as error:
            # Later paragraphs contain debugging output, which a chained exception would also print.
            reason = str(error).partition("\n\n")[0].rstrip(".") or type(error).__name__
            raise StorageError(f"cannot use the store at {self}: {reason}. {hint}".rstrip()) from None

    def _parse_duration(self, option_name: str, default_seconds: float) -> float:
        try:
            seconds = float(self.options.get(option_name, default_seconds))
        except ValueError:
            seconds = 0
        if not 0 < seconds <= MAX_DURATION_SECONDS:
            raise self.create_error(f"{option_name} must be a number above 0 and at most {MAX_DURATION_SECONDS}")
        return seconds

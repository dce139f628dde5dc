"""The cluster's token and id, the secrets derived from the token, and the owner-only files that persist them."""

import hmac
import os
import struct
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self
lazy import tempfile

lazy from platformdirs import user_config_path

from scaler.errors import ConfigurationError

TOKEN_VARIABLE = "SCALER_TOKEN"
TOKEN_FILE_VARIABLE = "SCALER_TOKEN_FILE"
TICKET_VARIABLE = "SCALER_TICKET"

# A recorded handshake allows an offline brute-force search for the token, so weak tokens are rejected.
MIN_TOKEN_LENGTH = 16
MIN_DISTINCT_CHARACTERS = 6

TICKET_STUB = struct.Struct(">16sQ")  # a hash of the group id, and the expiry time in Unix seconds


def get_configuration_directory() -> Path:
    """Return the user's configuration directory, or the fallback directory if that is not writable."""
    with suppress(RuntimeError):  # the user has no home directory
        directory = user_config_path("scaler")
        existing_ancestor = next(filter(Path.exists, (directory, *directory.parents)))
        if existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK):
            return directory
    return _make_fallback_directory()


def load_token(*, create: bool = True) -> str:
    """Return the token from the environment or the token file. If `create` is true, generate a missing default file."""
    if token := os.environ.get(TOKEN_VARIABLE, "").strip():
        return _validate_token(token, f"${TOKEN_VARIABLE}")
    if explicit_path := os.environ.get(TOKEN_FILE_VARIABLE):
        path = Path(explicit_path)
    else:
        path = _locate_file("token", os.urandom(32).hex() if create else None)
    if not path.exists():
        raise ConfigurationError(
            f"no token: set ${TOKEN_VARIABLE} to the scheduler's token, or copy its token file to {path}. "
            "The scheduler generates ~/.config/scaler/token when it first starts."
        )
    return _validate_token(_read_private_file(path), str(path))


def load_cluster_id(address: str) -> str:
    """Return the random id of the cluster at `address`, which persists across restarts."""
    # Machines that share a home directory may each have a cluster at the same loopback address.
    file_name = derive_secret(os.uname().nodename, address).hex()[:32]
    return _read_private_file(_locate_file(f"clusters/{file_name}", os.urandom(8).hex()))


def derive_secret(token: str, purpose: str) -> bytes:
    """Derive a 32-byte secret for `purpose` from `token`. It reveals neither the token nor other derived secrets."""
    return hmac.digest(token.encode(), b"scaler " + purpose.encode(), "sha256")


def derive_butler_credential(token: str) -> str:
    """Derive from `token` the bearer credential for Butler webhooks. It grants no access to the cluster."""
    return derive_secret(token, "butler").hex()


class Ticket(NamedTuple):
    """A single-use, expiring credential that one worker group exchanges for the token."""

    stub: bytes  # the public part, packed as TICKET_STUB
    secret: bytes

    @classmethod
    def issue(cls, token: str, group_id: str, deadline_unix_seconds: float) -> Self:
        """Return a ticket for `group_id`, signed with `token`, that expires at `deadline_unix_seconds`."""
        return cls.sign(token, TICKET_STUB.pack(derive_secret(group_id, "group")[:16], int(deadline_unix_seconds)))

    @classmethod
    def sign(cls, token: str, stub: bytes) -> Self:
        """Return the ticket whose secret is derived from `token` and `stub`."""
        return cls(stub, derive_secret(token, f"ticket {stub.hex()}"))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text` as STUB.SECRET in hexadecimal, or raise ConfigurationError."""
        with suppress(ValueError):
            stub, secret = map(bytes.fromhex, text.strip().split("."))
            if len(stub) == TICKET_STUB.size:
                return cls(stub, secret)
        raise ConfigurationError(f"${TICKET_VARIABLE} does not contain a valid ticket")

    def to_string(self) -> str:
        return f"{self.stub.hex()}.{self.secret.hex()}"


def _validate_token(token: str, source: str) -> str:
    """Return `token`, or raise ConfigurationError naming `source` if it is too weak."""
    if len(token) < MIN_TOKEN_LENGTH or len(set(token)) < MIN_DISTINCT_CHARACTERS:
        raise ConfigurationError(
            f"the token in {source} is too weak: use at least {MIN_TOKEN_LENGTH} random characters, "
            "such as the output of `openssl rand -hex 32`"
        )
    return token


def _locate_file(relative_path: str, initial_text: str | None) -> Path:
    """Return the path of `relative_path` in the user's configuration directory, or else in the fallback directory.

    A missing file is created with `initial_text`, unless that is None, in the first of the two that allows it.
    """
    with suppress(OSError, RuntimeError):  # the home directory is read-only, full or undefined
        path = user_config_path("scaler") / relative_path
        _create_if_missing(path, initial_text)
        if path.exists():
            return path
    if initial_text is None:
        return get_configuration_directory() / relative_path
    path = _make_fallback_directory() / relative_path
    try:
        _create_if_missing(path, initial_text)
    except OSError as error:
        raise ConfigurationError(f"cannot create {path}: {error}") from None
    return path


def _make_fallback_directory() -> Path:
    """Create and return the owner-only temporary directory that replaces an unwritable configuration directory."""
    try:
        directory = Path(tempfile.gettempdir(), f"scaler-configuration-{os.getuid()}")
        directory.mkdir(mode=0o700, exist_ok=True)
        metadata = directory.lstat()
        if metadata.st_uid != os.getuid() or metadata.st_mode & 0o077:
            raise PermissionError(f"other users have access to {directory}")
    except OSError as error:
        raise ConfigurationError(f"no writable configuration directory ({error}): set $XDG_CONFIG_HOME") from None
    return directory


def _create_if_missing(path: Path, text: str | None) -> None:
    """Atomically create `path` with the line `text`, unless `path` exists or `text` is None."""
    if text is not None and not path.exists():
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=path.parent) as temporary_file, suppress(FileExistsError):
            print(text, file=temporary_file, flush=True)
            os.link(temporary_file.name, path)


def _read_private_file(path: Path) -> str:
    """Return the stripped text of `path`. Raise ConfigurationError if other users have access to it."""
    try:
        if path.stat().st_mode & 0o077:
            raise ConfigurationError(f"other users have access to {path}: run `chmod 600 {path}`")
        return path.read_text(encoding="utf-8-sig").strip()
    except (OSError, UnicodeError) as error:
        raise ConfigurationError(f"cannot read {path}: {error}") from None

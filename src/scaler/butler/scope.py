"""The names, labels and files that identify the groups of one pool in one cluster."""

import hashlib
import re
import tempfile
import unicodedata
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_MAX_LABEL_LENGTH = 16
_SUFFIX_LENGTH = 12


def make_label(name: str) -> str:
    """Convert `name` to a collision-resistant label of lowercase letters and digits, which every provider accepts."""
    name = unicodedata.normalize("NFC", name)  # a change of Unicode normalization must not orphan the groups
    sanitized = re.sub("[^a-z0-9]", "", name.lower())
    if sanitized == name and len(name) <= _MAX_LABEL_LENGTH:
        return name
    return sanitized[: _MAX_LABEL_LENGTH - 6] + _hash_text(name)[:6]


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


@dataclass(frozen=True)
class Scope:
    """The namespace of one pool's groups.

    A group id is `scaler-CLUSTER-POOL-SUFFIX`, with at most 53 lowercase letters, digits and inner hyphens. It is
    therefore a valid name or label for a job, container, pod or VM.
    """

    cluster_label: str
    pool_label: str
    directory: Path  # local, mode 0700, shared by the cluster's pools; created before a group starts

    @property
    def labels(self) -> dict[str, str]:
        """The labels to set on every resource of a group, and to filter listings by."""
        return {"scaler-cluster": self.cluster_label, "scaler-pool": self.pool_label}

    @property
    def prefix(self) -> str:
        """The common prefix of the pool's group ids, for providers that have names but no labels."""
        return f"scaler-{self.cluster_label}-{self.pool_label}-"

    def make_group_id(self, seed: str) -> str:
        """Derive a group id deterministically from `seed`."""
        return self.prefix + _hash_text(seed)[:_SUFFIX_LENGTH]

    def owns_group(self, group_id: str) -> bool:
        """Return whether `group_id` has this pool's prefix and a valid suffix."""
        return re.fullmatch(f"{self.prefix}[0-9a-f]{{{_SUFFIX_LENGTH}}}", group_id) is not None

    def log_file(self, group_id: str) -> Path:
        """Return the log path for `group_id`. The Butler reads the file on failure, and deletes it after the stop."""
        return self.directory / f"{group_id}.log"

    def rotate_log(self, group_id: str, *, failed: bool) -> None:
        """Delete the log of `group_id`. If the group `failed`, keep it as the pool's last-failure log instead."""
        with suppress(OSError):
            if failed:
                self.log_file(group_id).replace(self.log_file(f"{self.pool_label}-last-failure"))
            else:
                self.log_file(group_id).unlink()

    @property
    def token_file(self) -> Path:
        return self.directory / "token"

    def create_directory(self) -> None:
        self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)

    def list_group_files(self, suffix: str) -> list[Path]:
        """Return the files in `directory` whose names are one of the pool's group ids plus `suffix`."""
        paths = self.directory.iterdir() if self.directory.exists() else ()
        return [path for path in paths if path.suffix == suffix and self.owns_group(path.stem)]


def write_atomically(path: Path, text: str) -> None:
    """Replace `path` with an owner-only file that contains `text`. Readers never see a partial write."""
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=path.parent, delete=False) as temporary_file:
        temporary_file.write(text)
    Path(temporary_file.name).replace(path)

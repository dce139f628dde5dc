"""The adapter for a local or shared directory, with one owner-only file per key."""

import builtins
import os
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from scaler.storage.adapters.names import DIRECTORY_SUFFIX, OBJECT_SUFFIX, encode_key_as_path, unescape_key
from scaler.storage.adapters.url import StoreUrl
from scaler.storage.interface import Bytes, Store

TEMPORARY_DIRECTORY = ".scaler-drafts"
TEMPORARY_FILE_TIMEOUT_SECONDS = 3600  # since the last write; long enough to tolerate clock skew
# Only one machine can mount these. On any other type, a write is flushed so that it survives the writer's crash.
LOCAL_FILE_SYSTEMS = frozenset({"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "tmpfs", "xfs", "zfs"})
MOUNT_TABLE = Path("/proc/self/mounts")
ERROR_TYPES = (OSError,)


def connect(url_text: str) -> Store:
    url = StoreUrl(url_text, "file:///ABSOLUTE/DIRECTORY")
    if url.host not in ("", "localhost") or not url.path or "\0" in url.path:
        raise url.create_error("an absolute path must follow file://, which makes three slashes")
    with url.translate_errors(ERROR_TYPES, "Specify a directory that you can write to."):
        return FileStore(url)


class FileStore(Store):
    """Writes each value to a temporary file and renames it, so that writes are atomic."""

    def __init__(self, url: StoreUrl) -> None:
        self._url = url
        self._directory = url.path
        self._temporary_directory = Path(url.path, TEMPORARY_DIRECTORY)
        os.makedirs(self._directory, mode=0o700, exist_ok=True)
        self._temporary_directory.mkdir(mode=0o700, exist_ok=True)
        if not os.access(self._directory, os.R_OK | os.W_OK | os.X_OK):
            raise PermissionError("the directory is not writable")
        self._should_flush = _get_file_system_type(self._directory) not in LOCAL_FILE_SYSTEMS
        for temporary_path in self._temporary_directory.iterdir():
            with suppress(FileNotFoundError):
                if temporary_path.stat().st_mtime < time.time() - TEMPORARY_FILE_TIMEOUT_SECONDS:
                    temporary_path.unlink()

    def put(self, key: str, value: Bytes) -> None:
        temporary_path = f"{self._temporary_directory}/{os.urandom(16).hex()}"
        relative_path = encode_key_as_path(key)
        with self._url.translate_errors(ERROR_TYPES):
            try:
                with open(os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                    file.write(value)
                    if self._should_flush:
                        file.flush()
                        os.fsync(file)
                if DIRECTORY_SUFFIX in relative_path:
                    for parent in reversed(Path(relative_path).parents):
                        Path(self._directory, parent).mkdir(mode=0o700, exist_ok=True)
                os.replace(temporary_path, f"{self._directory}/{relative_path}{OBJECT_SUFFIX}")
            except BaseException:
                with suppress(OSError):
                    os.unlink(temporary_path)
                raise

    def get(self, key: str) -> Bytes:
        path = self._get_path(key)
        with (
            self._url.translate_errors(ERROR_TYPES),
            suppress(FileNotFoundError),
            open(path, "rb", buffering=0) as file,
        ):
            return file.readall()
        raise KeyError(key)

    def delete(self, key: str) -> None:
        with self._url.translate_errors(ERROR_TYPES), suppress(FileNotFoundError):
            os.unlink(self._get_path(key))

    def list(self, prefix: str = "") -> builtins.list[str]:
        with self._url.translate_errors(ERROR_TYPES):
            return sorted(key for key in map(unescape_key, self._walk_objects("")) if key.startswith(prefix))

    def close(self) -> None:
        """Do nothing: no file stays open between calls."""

    def _get_path(self, key: str) -> str:
        return f"{self._directory}/{encode_key_as_path(key)}{OBJECT_SUFFIX}"

    def _walk_objects(self, subdirectory: str) -> Iterator[str]:
        """Yield the relative path, without its suffix, of each object under `subdirectory`."""
        for name in os.listdir(f"{self._directory}/{subdirectory}"):
            if name.endswith(OBJECT_SUFFIX):
                yield subdirectory + name.removesuffix(OBJECT_SUFFIX)
            elif f"{name}/".endswith(DIRECTORY_SUFFIX):
                yield from self._walk_objects(f"{subdirectory}{name}/")


def _get_file_system_type(path: str) -> str:
    """Return the type of the innermost file system that contains `path`."""
    real_path = Path(os.path.realpath(path).replace(" ", r"\040"))  # as the mount table escapes it
    types = dict(line.split()[1:3] for line in os.fsdecode(MOUNT_TABLE.read_bytes()).splitlines())
    return next((types[str(parent)] for parent in (real_path, *real_path.parents) if str(parent) in types), "")

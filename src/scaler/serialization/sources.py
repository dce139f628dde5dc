"""Collects the source of the user's modules on the client.

It follows imports and never lists a directory: from the modules that the program has imported, and those that its
functions import, to all that their text imports. So a file that nothing imports is not sent.
"""

import hashlib
import os
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec
from typing import NamedTuple

from msgspec.structs import replace
lazy import psutil

from scaler.serialization.bytecode import find_identifiers, list_imported_names
from scaler.serialization.context import Source, Sources
from scaler.serialization.import_effects import has_import_effects
from scaler.serialization.modules import (
    ModuleKind,
    get_loaded_spec,
    get_module_kind,
    get_namespace,
    get_spec_path,
    is_compiled,
    is_user_spec,
)

MAX_SOURCE_BYTES = 64 * 2**20  # about 1.5 million lines; past it, workers need their own copy of the largest files

# Checking the files that the client has not imported takes about a twentieth of these intervals.
CHECK_INTERVAL_SECONDS = 100e-6
CHECK_INTERVAL_SECONDS_PER_FILE = 40e-6
SEARCH_INTERVAL_SECONDS = 1.0  # for a module that is missing, and may be written at any moment
TIMESTAMP_RESOLUTION_SECONDS = 2.0  # a file this new can change again and keep its timestamp

# Searching the text is a hundred times faster than parsing it. A false match only names a module that is not needed.
_IMPORT = re.compile(
    r"(?:^|[;:])[ \t]*(?:lazy[ \t]+)?(?:from[ \t]+([\w.]+)[ \t]+)?import\b[ \t]*(\([^)]*\)|[^\n;]*)"
    r"""|(?:import_module|__import__)\(\s*["']([\w.]+)["']""",
    re.MULTILINE,
)
_LISTED_NAME = re.compile(r"(?:^|[,(])\s*([\w.]+)")
_COMMENT = re.compile(r"#.*")


class _ModuleFile(NamedTuple):
    """A module as it was read. One that the client has imported is read again only after a reload."""

    source: Source
    imports: list[str]
    loaded_spec: ModuleSpec | None
    signature: tuple[int, int, int] | None  # of the file's status; None if only its content can show a change


class SourceCollector:
    def __init__(self) -> None:
        self._script_imports: list[str] = []
        self._eager_imports: list[str] = []
        self._sources: Sources = {}
        self._files: dict[str, _ModuleFile] = {}
        self._unloaded_files: list[_ModuleFile] = []
        self._function_imports: set[str] = set()
        self._examined_names: set[str] = set()  # of `sys.modules`
        self._loaded_names: set[str] = set()  # the user's, among those
        self._module_count = 0
        self._check_at = self._search_at = 0.0  # 0 for never
        self._lock = threading.RLock()

    def get_sources(self, *, checks_reloads: bool = False) -> Sources:
        """Return the sources, as the same dictionary until they change. `checks_reloads` detects reloads."""
        if checks_reloads or self._module_count != len(sys.modules) or 0 < self._check_at < time.monotonic():
            with self._lock:
                files = self._files if checks_reloads else {}
                if (
                    self._module_count != len(sys.modules)
                    or 0 < self._search_at < time.monotonic()
                    or not all(get_loaded_spec(name) is file.loaded_spec for name, file in files.items())
                    or not all(map(_is_unchanged, self._unloaded_files))
                ):
                    self._collect()
                interval_seconds = CHECK_INTERVAL_SECONDS + CHECK_INTERVAL_SECONDS_PER_FILE * len(self._unloaded_files)
                self._check_at = time.monotonic() + interval_seconds if self._unloaded_files else self._search_at
        return self._sources

    def get_script_imports(self) -> tuple[list[str], list[str]]:
        return self._script_imports, self._eager_imports

    def trace_unloaded_module(self, module_name: str) -> tuple[list[str], set[str]]:
        """Include `module_name`, imported only in a function. Return the loaded modules it uses, and its names."""
        with self._lock:
            if module_name not in self._function_imports:
                self._function_imports.add(module_name)
                self._collect()
            self.get_sources()
            names = self._follow_imports([module_name], is_through_loaded=False)
            files = [self._files[name] for name in names]
        texts = [_decode(file.source.text or b"") for file in files if not file.loaded_spec]
        loaded_names = [name for name, file in zip(names, files, strict=True) if file.loaded_spec]
        return loaded_names, set().union(*map(find_identifiers, texts))

    def reinitialize_lock(self) -> None:
        self._lock = threading.RLock()

    def _collect(self) -> None:
        new_names = sys.modules.keys() - self._examined_names
        self._examined_names |= new_names
        self._loaded_names.update(name for name in new_names if (spec := get_loaded_spec(name)) and is_user_spec(spec))
        specs: dict[str, ModuleSpec | None] = {}
        files: dict[str, _ModuleFile] = {}
        pending_names = [*self._loaded_names, *self._function_imports]
        while pending_names:
            name = pending_names.pop()
            if name not in files and (spec := _locate_module(name, specs)) and (file := self._read_module(spec)):
                files[name] = file
                pending_names += [name.rpartition(".")[0], *file.imports]
        self._files = files
        self._unloaded_files = [file for file in files.values() if not file.loaded_spec and file.source.digest]
        is_missing = any(specs.get(name.partition(".")[0]) is None for name in self._function_imports)
        self._search_at = time.monotonic() + SEARCH_INTERVAL_SECONDS if is_missing else 0
        if (sources := _limit_size({name: files[name].source for name in sorted(files)})) != self._sources:
            self._sources = sources
        self._script_imports = self._follow_imports(_list_script_imports(), is_through_loaded=True)
        self._eager_imports = [
            name
            for name in self._script_imports
            if get_module_kind(name) is ModuleKind.SOURCE and has_import_effects(files[name].source.text or b"")
        ]
        self._module_count = len(sys.modules)

    def _follow_imports(self, names: Iterable[str], *, is_through_loaded: bool) -> list[str]:
        """Return the user's modules among `names`, and those that they import, in the order of their imports.

        It passes either through the modules that the client has imported, or through the others.
        """
        reached: dict[str, None] = {}
        pending_names = list(names)[::-1]
        while pending_names:
            name = pending_names.pop()
            if name not in reached and (file := self._files.get(name)) and (file.loaded_spec or not is_through_loaded):
                reached[name] = None
                if is_through_loaded or not file.loaded_spec:
                    pending_names += [*reversed(file.imports), name.rpartition(".")[0]]
        return list(reached)

    def _read_module(self, spec: ModuleSpec) -> _ModuleFile | None:
        path, loaded_spec = os.path.abspath(get_spec_path(spec)), get_loaded_spec(spec.name)
        previous = self._files.get(spec.name)
        is_same_module = previous and previous.source.path == path and previous.loaded_spec is loaded_spec
        if previous and is_same_module and (loaded_spec or _is_unchanged(previous)):
            return previous
        is_package, is_loaded = spec.submodule_search_locations is not None, loaded_spec is not None
        if not spec.has_location:
            return _ModuleFile(Source(path, "", None, is_package, is_loaded, True), [], loaded_spec, None)
        try:
            status = os.stat(path)
            digest, text = read_file(path)
        except OSError:
            return None
        is_verified = not is_loaded or _was_imported_from(spec, status)
        is_new = time.time() - status.st_ctime < TIMESTAMP_RESOLUTION_SECONDS
        imports = list(find_imports(_decode(text or b""), spec.parent or ""))
        source = Source(path, digest, text, is_package, is_loaded, is_verified)
        return _ModuleFile(source, imports, loaded_spec, None if is_new else _get_signature(status))


def read_file(path: str) -> tuple[str, bytes | None]:
    """Return the digest of the module file `path`, and its text unless it is compiled or too large to send."""
    with open(path, "rb") as file:
        if is_compiled(path) or os.fstat(file.fileno()).st_size > MAX_SOURCE_BYTES:
            return hashlib.file_digest(file, "sha256").hexdigest(), None
        text = file.read()
    return hashlib.sha256(text).hexdigest(), text


def find_imports(text: str, package: str) -> Iterator[str]:
    """Yield the names of the modules that `text`, which belongs to `package`, may import."""
    for module, listed, called in _IMPORT.findall(_COMMENT.sub("", text).replace("\\\n", " ")):
        names = _LISTED_NAME.findall(listed)
        yield from list_imported_names(module or called, names, package) if module or called else names


def _decode(text: bytes) -> str:
    return text.decode("utf-8-sig", "replace").replace("\r\n", "\n")


def _list_script_imports() -> list[str]:
    """A notebook has no file, so the modules among its globals count too."""
    namespace = get_namespace(sys.modules.get("__main__"))
    names: list[str] = []
    try:
        names += find_imports(_decode(read_file(namespace["__file__"])[1] or b""), namespace.get("__package__") or "")
    except KeyError, OSError, TypeError:
        for value in namespace.copy().values():
            if package_name := get_namespace(value).get("__name__"):
                names += [name for name in list(sys.modules) if f"{name}.".startswith(f"{package_name}.")]
            elif type(value).__name__ in ("function", "type"):
                names.append(str(value.__module__))
    return names


def _locate_module(name: str, specs: dict[str, ModuleSpec | None]) -> ModuleSpec | None:
    """Return the spec that importing `name` would find, if it is the user's.

    Nothing is imported. `specs` is a cache.
    """
    if name not in specs:
        parent_name = name.rpartition(".")[0]
        spec = get_loaded_spec(name)
        if spec is None and all(map(str.isidentifier, name.split("."))) and name not in sys.modules:
            spec = _find_submodule(_locate_module(parent_name, specs), name) if parent_name else find_spec(name)
        specs[name] = spec
    spec = specs[name]
    return spec if spec and is_user_spec(spec) else None


def _find_submodule(package: ModuleSpec | None, name: str) -> ModuleSpec | None:
    # It is searched as a top-level name, since a namespace package would look for its parent in `sys.modules`.
    directories = list((package and package.submodule_search_locations) or ())
    if spec := PathFinder.find_spec(name.rpartition(".")[2], directories):
        locations = spec.submodule_search_locations
        spec.submodule_search_locations = None if locations is None else list(locations)
        spec.name = name
    return spec


def _limit_size(sources: Sources) -> Sources:
    """Replace the largest texts in `sources` with their digests until the rest fit in `MAX_SOURCE_BYTES`."""
    excess_bytes = sum(len(source.text or b"") for source in sources.values()) - MAX_SOURCE_BYTES
    while excess_bytes > 0:
        name = max(sources, key=lambda name: len(sources[name].text or b""))
        excess_bytes -= len(sources[name].text or b"")
        sources[name] = replace(sources[name], text=None)
    return sources


def _was_imported_from(spec: ModuleSpec, status: os.stat_result) -> bool:
    """Return whether the file of `spec`, with `status`, is known not to have been edited since the client imported
    it.
    """
    try:
        with open(spec.cached or "", "rb") as file:
            header = file.read(16)
    except OSError:
        header = b""
    expected = [int(status.st_mtime) % 2**32, status.st_size % 2**32]
    if [int.from_bytes(header[8:12], "little"), int.from_bytes(header[12:], "little")] == expected:
        return True
    return status.st_ctime < psutil.Process().create_time()


def _is_unchanged(file: _ModuleFile) -> bool:
    try:
        if file.signature:
            return _get_signature(os.stat(file.source.path)) == file.signature
        return not file.source.digest or read_file(file.source.path)[0] == file.source.digest
    except OSError:
        return False


def _get_signature(status: os.stat_result) -> tuple[int, int, int]:
    return status.st_ctime_ns, status.st_size, status.st_ino


SOURCE_COLLECTOR = SourceCollector()
os.register_at_fork(after_in_child=SOURCE_COLLECTOR.reinitialize_lock)

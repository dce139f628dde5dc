"""Imports one client's modules in a worker process, from the source that the client sent.

Only one client's modules are in `sys.modules` at a time, which is enough, since a process runs one task at a time.
"""

import builtins
import linecache
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import decode_source, spec_from_file_location
from types import CodeType, ModuleType
from typing import NoReturn

from scaler.errors import ConfigurationError
from scaler.serialization.context import Source, Sources
from scaler.serialization.exceptions import describe_exception
from scaler.serialization.modules import (
    ClientModuleSpec,
    ModuleKind,
    get_module_kind,
    get_namespace,
    get_spec_path,
    is_compiled,
    is_user_spec,
)
from scaler.serialization.random_streams import preserve_global_generators
from scaler.serialization.sources import read_file

_library_names: set[str] = set()  # of `sys.modules`


class Importer:
    """A meta path finder. `on_executed` is called with each module that it has run, and that module's source.

    The modules of `preloaded`, which the worker imported from its own files, are shared by all clients.
    """

    def __init__(self, on_executed: Callable[[ModuleType, Source], None], preloaded: Importer | None = None) -> None:
        self.sources: Sources = {}
        self.executed: Sources = dict(preloaded.executed) if preloaded else {}  # in the order of completion
        self.errors: dict[str, BaseException] = {}  # of the modules whose import has failed here, unlike on the client
        self.executed_count = 0
        self.is_preloading = False  # it then also runs the user's modules from the worker's own files
        self.has_compiled_modules = False  # which cannot be unloaded
        self.modules: dict[str, ModuleType] = {}  # while it is inactive
        self._shared_modules: dict[str, ModuleType] = preloaded.modules if preloaded else {}
        self._hidden_modules: dict[str, ModuleType] = {}
        self._on_executed = on_executed

    def activate(self) -> None:
        """Install this client's modules in `sys.modules`, and this importer in `sys.meta_path`."""
        modules = {"__main__": _create_script_module("__main__")} | self._shared_modules | self.modules
        self.modules = {}
        self._hide_modules([*modules, *self.sources])
        sys.modules.update(modules)
        sys.meta_path.insert(0, self)

    def deactivate(self) -> None:
        sys.meta_path[:] = [finder for finder in sys.meta_path if finder is not self]
        for name in sys.modules.keys() - _library_names | sys.modules.keys() & self.sources.keys():
            is_sent = name in self.sources or name.partition(".")[0] in self.sources
            if is_sent or get_module_kind(name) is not ModuleKind.LIBRARY:
                self.modules[name] = sys.modules[name]
            else:
                _library_names.add(name)
        for name in self.modules:
            del sys.modules[name]
        sys.modules.update(self._hidden_modules)
        self._hidden_modules = {}

    def update_sources(self, sources: Sources) -> None:
        """Add `sources`, and reload each module whose source has changed."""
        self._hide_modules([name for name in sources.keys() - self.sources.keys() if name not in self.executed])
        self.sources = self.sources | sources
        changed_names = {name for name, old in self.executed.items() if sources.get(name, old).digest != old.digest}
        if changed_names:
            # No slot of a module that only workers import is ever sent, so it may hold parts of a changed one.
            for name in [name for name in self.executed if name in sources and name in sys.modules]:
                if name in changed_names or not sources[name].is_loaded:
                    self._reload(name)

    def get_script_module(self, name: str) -> ModuleType:
        """Return the module `name`, which is empty at first, since the client sends all of its slots."""
        spec = get_namespace(sys.modules.get(name)).get("__spec__")
        if not isinstance(spec, ClientModuleSpec) or spec.has_source:
            if name in sys.modules:
                self._hidden_modules.setdefault(name, sys.modules[name])
            _library_names.discard(name)
            sys.modules[name] = _create_script_module(name)
        return sys.modules[name]

    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
        source = self.sources.get(name) or (_read_own_source(name, path) if self.is_preloading else None)
        if source is None:
            is_parent = any(other.startswith(f"{name}.") for other in self.sources)  # as pytest makes up
            return (
                ClientModuleSpec(name, None, is_package=True) if is_parent and not any(_list_own_copies(name)) else None
            )
        if source.text is None and source.digest:
            self.has_compiled_modules |= is_compiled(source.path)
            return _find_own_copy(name, source)
        own_paths = [get_spec_path(spec) for spec in _list_own_copies(name)]
        # The path lets the module find the data files beside it, in the client's directory or in the worker's copy.
        paths = [source.path, *own_paths] if os.path.exists(source.path) else [*own_paths, source.path]
        if source.text is None:
            spec = ClientModuleSpec(name, None, is_package=True)
            spec.submodule_search_locations = list(dict.fromkeys(paths))
            return spec
        spec = ClientModuleSpec(name, _Loader(name, paths[0], source, self._execute), origin=paths[0])
        spec.has_location = True
        if source.is_package:
            spec.submodule_search_locations = list(dict.fromkeys(map(os.path.dirname, paths)))
        return spec

    def _hide_modules(self, names: list[str]) -> None:
        """Set aside the worker's own modules that have these `names`, with their submodules."""
        own_names = sys.modules.keys() & names
        if prefixes := tuple(f"{name}." for name in own_names if "__path__" in get_namespace(sys.modules[name])):
            own_names.update(name for name in list(sys.modules) if name.startswith(prefixes))
        for name in own_names:
            if not isinstance(get_namespace(sys.modules[name]).get("__spec__"), ClientModuleSpec):
                self._hidden_modules.setdefault(name, sys.modules.pop(name))
                _library_names.discard(name)

    def _reload(self, name: str) -> None:
        spec = self.find_spec(name, None)
        assert spec
        module = sys.modules[name]
        vars(module).update(__spec__=spec, __loader__=spec.loader)
        try:
            if spec.loader:
                spec.loader.exec_module(module)
        except Exception:  # the next import of it raises this again, in a task that needs it
            del sys.modules[name], self.executed[name]

    def _execute(self, module: ModuleType, source: Source) -> None:
        name, namespace = module.__spec__.name, vars(module)  # type: ignore[union-attr]
        assert source.text is not None
        if self.errors.pop(name, None):
            namespace.pop("__getattr__", None)
        try:
            linecache.cache[source.path] = (partial(decode_source, source.text),)
            with preserve_global_generators():
                exec(_compile(source.text, source.path), namespace)
        except (Exception, SystemExit) as error:
            if not source.is_loaded or isinstance(error, ConfigurationError):
                raise
            # It may need a file or a package that only the client has. Its slots come from the client anyway.
            self.errors[name] = error
            namespace.setdefault("__getattr__", partial(_raise_missing_attribute, name, describe_exception(error)))
        self.executed.pop(name, None)
        self.executed[name] = source
        self.executed_count += 1
        self._on_executed(module, source)


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: Source, execute: Callable[[ModuleType, Source], None]) -> None:
        super().__init__(name, path)
        self._source = source
        self._execute = execute

    def get_data(self, path: str) -> bytes:
        return self._source.text or b"" if path == self.path else super().get_data(path)

    def get_code(self, _name: str) -> CodeType:
        """Never read cached bytecode, which may be another version's."""
        return _compile(self._source.text, self._source.path)

    def exec_module(self, module: ModuleType) -> None:
        self._execute(module, self._source)


@lru_cache(64)
def _compile(text: bytes, path: str) -> CodeType:
    return compile(text, path, "exec", dont_inherit=True)


def _create_script_module(name: str) -> ModuleType:
    module = ModuleType(name)
    module.__spec__ = spec = ClientModuleSpec(name, None)
    spec.has_source = False
    vars(module)["__builtins__"] = builtins
    return module


def _raise_missing_attribute(module_name: str, reason: str, name: str) -> NoReturn:
    raise AttributeError(f"module {module_name!r} has no attribute {name!r}, since importing it here raised {reason}")


def _read_own_source(name: str, path: Sequence[str] | None) -> Source | None:
    spec = None if name in sys.stdlib_module_names else PathFinder.find_spec(name, path)
    if not (spec and spec.origin and is_user_spec(spec)) or is_compiled(spec.origin):
        return None
    return Source(spec.origin, *read_file(spec.origin), spec.submodule_search_locations is not None, False, True)


def _list_own_copies(name: str) -> Iterator[ModuleSpec]:
    """Yield the specs of the module `name` on the worker's own search path."""
    *parent_names, last_name = name.split(".")
    for directory in sys.path:
        if spec := PathFinder.find_spec(last_name, [os.path.join(directory, *parent_names)]):
            yield spec


def _find_own_copy(name: str, source: Source) -> ModuleSpec:
    """Return the spec of this worker's module `name` if it is identical to `source`, which cannot be sent."""
    paths = dict.fromkeys([source.path, *map(get_spec_path, _list_own_copies(name))])
    digests = {path: read_file(path)[0] for path in paths if os.path.isfile(path)}
    for path, digest in digests.items():
        if digest == source.digest and (spec := spec_from_file_location(name, path)):
            return spec
    own = next((f"{path} (SHA-256 {digest[:12]})" for path, digest in digests.items()), "no copy")
    raise ConfigurationError(
        f"the module {name!r} cannot be sent, and the worker's version differs: the client runs {source.path} "
        f"(SHA-256 {source.digest[:12]}), and the worker host {os.uname().nodename!r} has {own}"
    )


def add_host_to_error(error: BaseException) -> None:
    """Add the worker's host to `error` if it is a `ModuleNotFoundError`, since the client may have the module."""
    if isinstance(error, ModuleNotFoundError) and " on the worker host " not in str(error):
        error.msg = f"{error} on the worker host {os.uname().nodename!r}: install it for {sys.executable} there"
        error.args = (error.msg,)

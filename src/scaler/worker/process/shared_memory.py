"""Keeps a worker process from unlinking shared memory that its tasks only attached to.

`multiprocessing` registers every `SharedMemory` with the process's resource tracker, which unlinks it when the process
exits. That is right for a block that a task created, but would destroy a block that belongs to the client.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

MODULE_NAME = "multiprocessing.shared_memory"


def track_only_created_shared_memory() -> None:
    """Make the `track` argument of `SharedMemory` default to `create`, without importing its module early."""
    if module := sys.modules.get(MODULE_NAME):
        _patch_module(module)
    else:
        sys.meta_path.insert(0, _PatchingFinder())


class _PatchingFinder:
    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == MODULE_NAME else None
        if spec and spec.origin:
            spec.loader = _PatchingLoader(name, spec.origin)
        return spec


class _PatchingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _patch_module(module)


def _patch_module(module: ModuleType) -> None:
    initialize = module.SharedMemory.__init__

    def initialize_with_default(
        self: Any, name: str | None = None, create: bool = False, size: int = 0, **options: Any
    ) -> None:
        initialize(self, name, create, size, **{"track": create} | options)

    module.SharedMemory.__init__ = initialize_with_default

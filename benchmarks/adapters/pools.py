"""Adapters for single-machine process pools: `ProcessPoolExecutor`, and loky, which is joblib's default backend."""

import functools
from collections.abc import Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from typing import Any

import cloudpickle

from benchmarks.adapters import WORKER_COUNT, Adapter, Function


def _call_pickled(pickled_function: bytes, item: Any) -> Any:
    return cloudpickle.loads(pickled_function)(item)


class ProcessPoolAdapter(Adapter):
    def __init__(self) -> None:
        self._executor = self._create_executor()

    def _create_executor(self) -> Executor:
        return ProcessPoolExecutor(WORKER_COUNT)

    def submit(self, function: Function, *arguments: Any, **keywords: Any) -> Any:
        return self._executor.submit(function, *arguments, **keywords)

    def map(self, function: Function, items: Sequence[Any]) -> list[Any]:
        """Map `function` over `items` with cloudpickle.

        Only the warm-up calls this, with a function that `pickle` rejects.
        """
        return super().map(functools.partial(_call_pickled, cloudpickle.dumps(function)), items)

    def get_executor(self) -> Executor:
        return self._executor

    def create_parfun_backend(self, allow_nested_tasks: bool) -> Any:
        """Return parfun's own `ProcessPoolExecutor` backend, which cannot support `allow_nested_tasks`."""
        from parfun.backend.local_multiprocessing import LocalMultiprocessingBackend

        return LocalMultiprocessingBackend(WORKER_COUNT)

    def close(self) -> None:
        self._executor.shutdown()


class LokyAdapter(ProcessPoolAdapter):
    def _create_executor(self) -> Executor:
        from joblib.externals import loky

        return loky.ProcessPoolExecutor(WORKER_COUNT)

    def get_joblib_backend(self) -> Any:
        return "loky"

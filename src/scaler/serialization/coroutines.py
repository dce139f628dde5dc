"""An async function's result is what its coroutine returns."""

from types import CoroutineType
from typing import Any
lazy import asyncio


def await_if_coroutine(result: Any) -> Any:
    """Return `result`, or run it if it is a coroutine. Its own event loop ends whatever it leaves running."""
    if type(result) is not CoroutineType:
        return result
    return asyncio.run(result)

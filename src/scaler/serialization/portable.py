"""Sends the user's code to a process without going through the store: for a preload hook, or a task's child."""

import os
import sys
from collections.abc import Callable
from typing import Any

from scaler.serialization import scope
from scaler.serialization.capture import Capturer
from scaler.serialization.client_code import ClientCode
from scaler.serialization.context import Key, decode_context, decode_sources, encode
from scaler.serialization.loaded_context import LoadedContext
from scaler.serialization.payloads import copy_to_writable, join_chunks, load
from scaler.serialization.pickler import Pickler


def dump_portable(obj: object) -> tuple[bytes, bytes]:
    """Return the encoded context of `obj`, and its payload."""
    pickler = Pickler()
    payload = join_chunks(pickler.dump_payload(obj))
    return encode(Capturer().capture(pickler.dependencies).context), payload


def load_portable(encoded_context: bytes, payload: bytes, code: ClientCode) -> Any:
    """Return the object in `payload`, with `encoded_context` installed in `code`, which is active."""
    _enter_context(encoded_context, code)
    return load(copy_to_writable(payload))


def pass_code_to_child_processes() -> None:
    """Let the processes that tasks start with `multiprocessing` or loky unpickle the user's functions and classes."""
    sys.argv = _CommandLine(sys.argv)


class _CommandLine(list[str]):
    """Both libraries pickle `sys.argv` for a new interpreter, which loads it before anything else."""

    def __reduce_ex__(self, _protocol: Any) -> tuple[Callable[..., Any], tuple[Any, ...]]:
        get_spawning_popen = getattr(sys.modules.get("multiprocessing.context"), "get_spawning_popen", None)
        code = scope.active
        if not (get_spawning_popen and get_spawning_popen() and isinstance(code, ClientCode)):
            return list, (list(self),)
        roots = code.list_installed_slots()
        capturer = Capturer(is_optional=True)
        return _start_child, (encode(capturer.capture(roots).context), list(roots), list(self))


def _start_child(encoded_context: bytes, keys: list[Key], arguments: list[str]) -> list[str]:
    code = ClientCode()
    code.activate()
    _enter_context(encoded_context, code)
    code.require(keys)
    code.submission_index = int.from_bytes(os.urandom(8))  # or else all children would draw the same numbers
    code.start_task()
    return _CommandLine(arguments)


def _enter_context(encoded_context: bytes, code: ClientCode) -> None:
    context = decode_context(encoded_context)
    assert isinstance(context.sources, bytes)
    code.enter(LoadedContext(context), decode_sources(context.sources) if context.sources else None)

"""Futures and references within a payload are pickled as ids, and resolved by the process that loads it.

This goes through `__reduce__` and a thread-local context, so it also works inside a custom serializer that pickles.
"""

import threading
from collections.abc import Callable
from enum import IntEnum
from typing import Any, Self

from scaler.errors import SerializationError
from scaler.protocol.values import Id

type Resolver = Callable[[Id, int], Any]
"""Returns what an id with a `ReferenceKind` stands for."""


class ReferenceKind(IntEnum):
    FUTURE = 0
    OBJECT = 1


class HandleCollector:
    """Within its `with` block, collects the handles of the futures and references that this thread pickles.

    `adopt` returns the handle to use in place of a given one, which may belong to another client.
    """

    __slots__ = ("_adopt", "_outer", "handles")

    def __init__(self, adopt: Callable[[Any], Any]) -> None:
        self.handles: dict[Id, Any] = {}
        self._adopt = adopt

    def __enter__(self) -> Self:
        self._outer, reference_context.collector = reference_context.collector, self
        return self

    def __exit__(self, *_: object) -> None:
        reference_context.collector = self._outer

    def add(self, handle: Any) -> Id:
        handle = self._adopt(handle)
        self.handles[handle.id] = handle
        return handle.id  # type: ignore[no-any-return]

    def take_handles(self) -> tuple[Any, ...]:
        handles = tuple(self.handles.values())
        self.handles.clear()
        return handles


class _ReferenceContext(threading.local):
    collector: HandleCollector | None = None
    resolver: Resolver | None = None


reference_context = _ReferenceContext()


class Referable:
    """The base of the objects that are proxies for another value, and are unpickled as that value."""

    __slots__ = ()


def reduce_reference(handle: Any, kind: ReferenceKind) -> tuple[Any, ...]:
    if reference_context.collector is None:
        raise SerializationError("a future or an object reference can be pickled only as part of a task or its result")
    return resolve_reference, (reference_context.collector.add(handle), int(kind))


def resolve_reference(id: Id, kind: int) -> Any:
    assert reference_context.resolver
    return reference_context.resolver(id, kind)


def load_with_resolver[P, T](resolver: Resolver, load: Callable[[P], T], payload: P) -> T:
    outer_resolver, reference_context.resolver = reference_context.resolver, resolver
    try:
        return load(payload)
    finally:
        reference_context.resolver = outer_resolver


def refuse_reference(_handle: object) -> None:
    """An `adopt` function for payloads that must not refer to anything in the cluster."""
    raise SerializationError("it contains a future or an object reference")

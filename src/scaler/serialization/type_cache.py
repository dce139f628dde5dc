"""Caches a function of a class, without keeping the class alive."""

import weakref
from collections.abc import Callable
from functools import partial, wraps


def cache_by_type[T](function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache the results of `function` by the id of the class, since a `WeakKeyDictionary` is slow to query."""
    results: dict[int, tuple[T, weakref.ref[type]]] = {}

    @wraps(function)
    def get_result(cls: type) -> T:
        if (entry := results.get(id(cls))) is None:
            entry = results[id(cls)] = function(cls), weakref.ref(cls, partial(results.pop, id(cls)))
        return entry[0]

    return get_result

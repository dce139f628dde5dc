"""A least-recently-used cache whose limit is a total size."""

from collections import OrderedDict
from collections.abc import Callable, Iterator


class LruCache[K, V]:
    """Keeps values until `evict` is called while their sizes exceed `size_limit`."""

    def __init__(self, size_limit: int) -> None:
        self.size_limit = size_limit
        self.total_size = 0
        self._entries: OrderedDict[K, tuple[V, int]] = OrderedDict()

    def __iter__(self) -> Iterator[K]:
        return iter(list(self._entries))

    def get(self, key: K) -> V | None:
        """Return the value of `key`, and mark it as the most recently used."""
        if (entry := self._entries.get(key)) is None:
            return None
        self._entries.move_to_end(key)
        return entry[0]

    def peek(self, key: K) -> V:
        """Return the value of `key` without marking it as used."""
        return self._entries[key][0]

    def put(self, key: K, value: V, size: int = 1) -> V:
        """Store `value` under `key` with a cost of `size`, and return it."""
        self.pop(key)
        self._entries[key] = value, size
        self.total_size += size
        return value

    def pop(self, key: K) -> V | None:
        if (entry := self._entries.pop(key, None)) is None:
            return None
        self.total_size -= entry[1]
        return entry[0]

    def list_excess(self, is_pinned: Callable[[K], bool] = lambda _: False) -> list[K]:
        """Return the least recently used keys that exceed the limit, except where `is_pinned(key)`."""
        excess_size = self.total_size - self.size_limit
        keys = []
        for key, (_, size) in self._entries.items():
            if excess_size <= 0:
                break
            if not is_pinned(key):
                keys.append(key)
                excess_size -= size
        return keys

    def evict(self) -> list[V]:
        """Remove and return the least recently used values that exceed the limit."""
        keys = self.list_excess()
        evicted = [self.peek(key) for key in keys]
        for key in keys:
            self.pop(key)
        return evicted

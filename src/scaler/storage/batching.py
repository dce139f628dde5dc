"""Splitting a sequence into batches of bounded length and total size."""

from collections.abc import Callable, Iterable, Iterator


def split_into_batches[T](
    items: Iterable[T], get_size: Callable[[T], int], max_bytes: int, max_count: int
) -> Iterator[list[T]]:
    """Yield `items` in order, in lists of at most `max_count` whose `get_size` sums to at most `max_bytes`.

    An item larger than `max_bytes` is a batch by itself.
    """
    batch: list[T] = []
    batch_bytes = 0
    for item in items:
        size = get_size(item)
        if batch and (batch_bytes + size > max_bytes or len(batch) == max_count):
            yield batch
            batch, batch_bytes = [], 0
        batch.append(item)
        batch_bytes += size
    if batch:
        yield batch

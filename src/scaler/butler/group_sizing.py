"""Matches demands to pools, and computes a group's worker count and tags from the pool's memory and GPUs."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from scaler.butler.provisioner import Provisioner
from scaler.protocol.webhooks import Demand
from scaler.spelling import find_closest_name
from scaler.tags import expand_tag_prefixes, format_memory_tag, parse_memory_tags

# Keeps a worker below `MAX_TAGS`, however many distinct `memory:` tags the queued tasks require.
_MAX_MEMORY_TAGS = 64


class GroupShape(NamedTuple):
    """The worker count and the worker tags of one group."""

    worker_count: int
    tags: tuple[str, ...]


def get_mismatch_reason(provisioner: Provisioner, demand: Demand) -> str | None:
    """Return the reason that `provisioner`'s pool can never serve `demand`, or None if it can."""
    pool = provisioner.pool
    if provisioner.max_groups == 0:
        return "has max_groups = 0"
    if pool.reserved_for and set(pool.reserved_for).isdisjoint(demand.tags):
        return f"is reserved for {', '.join(pool.reserved_for)}"
    for tag in demand.tags:
        if reason := _get_tag_mismatch(provisioner, tag):
            return reason
    return _get_runtime_mismatch(provisioner, demand.runtime) if demand.runtime else None


def match_preferred_tags(provisioner: Provisioner, demand: Demand) -> list[bool]:
    """Return one flag per tag in `demand.prefer`: whether `provisioner`'s pool satisfies it.

    The tags are in priority order, so comparing two results lexicographically ranks the pools.
    """
    return [_get_tag_mismatch(provisioner, tag) is None for tag in demand.prefer]


def get_max_workers(provisioner: Provisioner, tags: Collection[str]) -> int:
    """Return the maximum worker count of a group from `provisioner` if each worker must satisfy `tags`."""
    pool = provisioner.pool
    worker_count = pool.workers
    if pool.memory_bytes and (memory_bytes := parse_memory_tags(tags)):
        worker_count = min(worker_count, pool.memory_bytes // memory_bytes)
    if pool.gpus and any(tag.partition(":")[0] == "gpu" for tag in tags):
        worker_count = min(worker_count, pool.gpus)
    return worker_count


def make_shape(provisioner: Provisioner, worker_count: int, requested_tags: Sequence[str] = ()) -> GroupShape:
    """Return the shape of a group from `provisioner` whose memory is divided equally among `worker_count` workers.

    The workers also get each `memory:` tag in `requested_tags` that their share of memory covers.
    """
    pool = provisioner.pool
    if not pool.memory_bytes:
        return GroupShape(worker_count, tuple(pool.tags))
    bytes_per_worker = pool.memory_bytes // worker_count
    other_tags = [tag for tag in pool.tags if not parse_memory_tags([tag])]
    covered_tags = [tag for tag in requested_tags if 0 < (parse_memory_tags([tag]) or 0) <= bytes_per_worker]
    return GroupShape(
        worker_count,
        tuple(dict.fromkeys([*other_tags, format_memory_tag(bytes_per_worker), *covered_tags[:_MAX_MEMORY_TAGS]])),
    )


def get_worker_tags(provisioner: Provisioner, shape: GroupShape) -> list[str]:
    """Return all tags that the workers of a group from `provisioner` with `shape` are known to have."""
    return list(dict.fromkeys([*shape.tags, *provisioner.pool.reserved_for, *provisioner.detected_tags]))


def can_serve(provisioner: Provisioner, shape: GroupShape, demand: Demand) -> bool:
    """Return whether every worker of a group from `provisioner` with `shape` also satisfies `demand`."""
    satisfied_tags = expand_tag_prefixes(get_worker_tags(provisioner, shape))
    return satisfied_tags.issuperset(demand.tags) and shape.worker_count <= get_max_workers(provisioner, demand.tags)


def _get_tag_mismatch(provisioner: Provisioner, tag: str) -> str | None:
    """Return the reason that `provisioner`'s pool cannot satisfy `tag`, or None if it can."""
    pool = provisioner.pool
    if memory_bytes := parse_memory_tags([tag]):
        if pool.memory_bytes is None:
            return f"does not set `memory`, so cannot guarantee {tag}"
        return f"has too little memory for {tag}" if memory_bytes > pool.memory_bytes else None
    satisfied_tags = expand_tag_prefixes(get_worker_tags(provisioner, make_shape(provisioner, pool.workers)))
    if tag in satisfied_tags:
        return None
    suggestion = find_closest_name(tag, satisfied_tags)
    return f"lacks the tag {tag}" + (f" (it has {suggestion})" if suggestion else "")


def _get_runtime_mismatch(provisioner: Provisioner, runtime: str) -> str | None:
    """Return the reason that `provisioner`'s pool does not support `runtime`, or None if it does."""
    runtimes = provisioner.pool.runtimes if provisioner.pool.runtimes is not None else ["python"]
    if not runtime.startswith("python:"):
        return None if runtime in runtimes else f"does not list {runtime} in `runtimes`"
    if "python" not in expand_tag_prefixes(runtimes):
        return "runs no Python tasks"
    # A pool with no known Python version is assumed to be compatible.
    for tags in provisioner.detected_tags, runtimes, provisioner.pool.tags:
        if versions := [tag for tag in tags if tag.startswith("python:") and "." in tag]:
            return (
                None if runtime in expand_tag_prefixes(versions) else f"has {versions[0]}, and the tasks need {runtime}"
            )
    return None

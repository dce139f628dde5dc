"""Formats a cluster's status as plain text, for `scaler status`."""

from collections.abc import Iterator

import msgspec

from scaler.protocol.status import Status

MAX_FAILURE_LINES = 5


def format_status(status: Status) -> str:
    """Return the summary of `status`, followed by one line per queue, Butler, group and recent failure."""
    lines = list(format_summary(status))
    lines += [f"queue    {queue.queued:,} for [{', '.join(queue.tags)}]: {queue.reason}" for queue in status.queues]
    lines += [f"butler   {butler.url} {butler.problem}".rstrip() for butler in status.butlers]
    for group in status.groups:
        if group.workers:
            load = f"{group.busy_workers} of {len(group.workers)} busy"
            lines.append(f"group    {group.id} on {group.host}: {group.state}, {load} [{', '.join(group.tags)}]")
        else:
            lines.append(f"group    {group.id}: {group.state} {group.reason}".rstrip())
    for failure in status.failures[:MAX_FAILURE_LINES]:
        lines.append(f"failure  {failure.count:,} of {failure.function}: {failure.message}")
    return "\n".join(map(escape_unprintable, lines))


def format_summary(status: Status) -> Iterator[str]:
    """Yield one line each for the client, worker, task and object counts of `status`."""
    task_counts = ", ".join(f"{count:,} {state}" for state, count in msgspec.structs.asdict(status.tasks).items())
    group_count = sum(bool(group.workers) for group in status.groups)
    yield f"clients  {status.clients:,}"
    yield f"workers  {status.workers:,} in {group_count:,} {'group' if group_count == 1 else 'groups'}"
    yield f"tasks    {task_counts}"
    yield f"objects  {status.objects:,}, with {status.stored_bytes / 2**20:,.1f} MB in the store"


def escape_unprintable(text: str) -> str:
    """Escape the unprintable characters in `text`, so that user data cannot inject terminal control sequences."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)

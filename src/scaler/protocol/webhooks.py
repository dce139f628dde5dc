"""The JSON bodies of the scheduler's calls to a Butler. Fields with defaults are optional."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

MAX_BODY_BYTES = 8 * 2**20
IDEMPOTENCY_HEADER = "Idempotency-Key"

Id = Annotated[str, Meta(min_length=1, max_length=1024)]
Count = Annotated[int, Meta(ge=0)]


class Demand(Struct, omit_defaults=True):
    """Runnable queued tasks with identical requirements, excluding those that starting workers will run."""

    tags: list[str]
    count: Count
    workers: Count | None = None  # the number of additional workers that the scaling policy requests
    prefer: list[str] = []
    runtime: str | None = None  # "python:3.15" for pickled tasks, "function:NAME" for named ones


class WorkerRequest(Struct):
    tasks: list[Demand]


class WorkerGroup(Struct, omit_defaults=True):
    worker_group_id: Id
    worker_ids: list[Id]
    tags: list[str] | None = None  # the tags of its workers
    startup_deadline_seconds: Annotated[float, Meta(gt=0)] | None = None  # the timeout for the group to connect


class Refusal(Struct, omit_defaults=True):
    """The reason, shown to users, that no group was started for one demand."""

    tags: list[str]
    reason: str
    never: bool = False
    runtime: str | None = None


class WorkerResponse(Struct, omit_defaults=True):
    worker_groups: list[WorkerGroup]
    refusals: list[Refusal] = []


class ReleaseRequest(Struct):
    worker_group_ids: list[Id]


class GroupState(Struct, omit_defaults=True):
    worker_group_id: Id
    state: Literal["starting", "running", "failed", "ended"]
    reason: str = ""  # the provider's message and the log tail
    keep: bool = False  # do not release the group while idle: it counts toward `min_groups`
    workers: Count | None = None  # with `tags`, gives a restarted scheduler the capacity of a starting group
    tags: list[str] | None = None


class GroupListing(Struct):
    """The response to `GET /groups`."""

    worker_groups: list[GroupState]

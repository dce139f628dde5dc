"""Size limits on message fields. The decoder enforces the annotated types, so validation needs no separate pass."""

from typing import Annotated

from msgspec import Meta

from scaler.tags import MAX_TAG_LENGTH, MAX_TAGS

MAX_NAME_LENGTH = 1024  # fits the longest cloud resource ids
MAX_TRACEBACK_LENGTH = 4000  # about 30 frames with their source lines
MAX_WORKERS = 4096  # per group; exceeds the core count of the largest machines
MAX_WORKER_TAGS = 4 * MAX_TAGS  # configured tags, detected tags and reservations
MAX_NESTING_DEPTH = 128  # each level occupies a process, so recursion must be bounded

Name = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]
Tag = Annotated[str, Meta(max_length=MAX_TAG_LENGTH)]
Tags = Annotated[tuple[Tag, ...], Meta(max_length=MAX_TAGS)]
WorkerTags = Annotated[tuple[Tag, ...], Meta(max_length=MAX_WORKER_TAGS)]
Runtimes = Annotated[tuple[Name, ...], Meta(max_length=MAX_WORKER_TAGS)]
Depth = Annotated[int, Meta(ge=0, lt=MAX_NESTING_DEPTH)]

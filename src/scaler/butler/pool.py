"""The `[[pool]]` settings that are common to all back ends."""

import math
import re
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from scaler.protocol.limits import MAX_WORKERS
from scaler.sizes import parse_size
from scaler.tags import parse_memory_tags, parse_tags
from scaler.transport.address import Address
from scaler.transport.credentials import TICKET_VARIABLE, TOKEN_VARIABLE

Text = Annotated[str, Meta(min_length=1)]
Table = dict[str, Any]  # provider-specific fields
Seconds = Annotated[float, Meta(gt=0, le=10**9)]


def validate_size(key: str, text: str | None) -> None:
    """Raise `ValueError`, naming the TOML `key`, unless `text` is None or a size with a unit."""
    if text is not None and not parse_size(text):
        raise ValueError(f'`{key}` must be a size with a unit, such as "16gb", not {text!r}')


class Pool(Struct, kw_only=True, forbid_unknown_fields=True):
    """The settings of one type of worker group. A back end subclasses this to add keys to the `[[pool]]` table.

    Raise `ValueError` from `__post_init__` to reject a value. The message is shown with the file and pool names.
    """

    name: Text
    backend: Text
    tags: list[str] = []
    reserved_for: list[str] = []
    runtimes: list[Text] | None = None  # such as "function:price"; the default is pickled Python tasks

    workers: Annotated[int, Meta(ge=1, le=MAX_WORKERS)] = 1
    memory: Text | None = None  # per group; parsed by `memory_bytes`
    gpus: Annotated[int, Meta(ge=1)] | None = None  # per group
    min_groups: Annotated[int, Meta(ge=0)] = 0
    max_groups: Annotated[int, Meta(ge=0, le=100_000)] | None = None

    time_limit_seconds: Annotated[int, Meta(ge=1, le=10**9)] | None = None
    drain_seconds: Seconds | None = None  # the time between the start of draining and the time limit
    startup_deadline_seconds: Seconds | None = None
    listing_interval_seconds: Seconds | None = None
    reconnect_seconds: Seconds | None = None

    scheduler_address: Text | None = None
    credential: Literal["file", "ticket"] | None = None
    setup: list[str] = []  # the only setting that is executed as shell code
    shell: Text | None = None
    environment: dict[str, str] = {}
    python: Text | None = None
    command: Annotated[list[Text], Meta(min_length=1)] | None = None  # replaces `python -m scaler worker`
    worker_arguments: list[str] = []

    def __post_init__(self) -> None:
        self.tags = list(parse_tags(self.tags))
        self.reserved_for = list(parse_tags(self.reserved_for))
        validate_size("memory", self.memory)
        if self.max_groups is not None and self.min_groups > self.max_groups:
            raise ValueError(f"`min_groups` is {self.min_groups}, but can be at most `max_groups`, {self.max_groups}")
        if self.drain_seconds is not None and self.drain_seconds >= (self.time_limit_seconds or 0):
            raise ValueError("`drain_seconds` needs a `time_limit_seconds` that is longer")
        if self.python and self.command:
            raise ValueError("set `python` or `command`, not both")
        if self.scheduler_address:
            Address.parse(self.scheduler_address)
        for runtime in self.runtimes or ():
            if not re.fullmatch(r"python(:\d+\.\d+)?|function:.+", runtime):
                raise ValueError(f'`runtimes` accepts "python", "python:3.15" or "function:NAME", not {runtime!r}')
        for variable in self.environment:
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", variable):
                raise ValueError(f"`environment` contains {variable!r}, which is not a valid variable name")
            if variable.startswith((TOKEN_VARIABLE, TICKET_VARIABLE)):
                raise ValueError(f"`environment` may not set {variable}: the Butler sets the credential variables")

    @property
    def memory_bytes(self) -> int | None:
        """The memory per group, from `memory` or else from a `memory:` tag."""
        return parse_size(self.memory) if self.memory else parse_memory_tags(self.tags)

    @property
    def seconds_until_drain(self) -> float:
        """The approximate time for which a group accepts tasks: `time_limit_seconds` minus `drain_seconds`."""
        return (self.time_limit_seconds or math.inf) - (self.drain_seconds or 0)


class VirtualMachinePool(Pool, kw_only=True):
    """The settings of a pool whose VMs can be preemptible (spot) instances."""

    spot: bool = False
    metadata_url: Text | None = None  # overrides the default URL of the provider's instance metadata service

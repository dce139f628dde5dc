"""The settings that are common to Podman, Docker, LXC and Kubernetes."""

import re
from typing import Annotated, Literal, NamedTuple, Self

from msgspec import Meta, field

from scaler.butler.pool import Pool, Text, validate_size
from scaler.sizes import parse_size

PullPolicy = Literal["missing", "always", "never"]

# A released group is idle and exits immediately. This timeout applies to a busy or unresponsive one.
STOP_TIMEOUT_SECONDS = 5
LOG_TAIL_LINES = 50
# The engines' default of 64 MB would spill most arrays to disk. This is a limit: pages are allocated on write.
_DEFAULT_SHARED_MEMORY_BYTES = 2 * 2**30


class Mount(NamedTuple):
    source: str
    target: str
    read_only: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        """Parse `text`, of the form SOURCE:TARGET[:ro|:rw]."""
        if match := re.fullmatch(r"(/[^:\r\n]*|[A-Za-z0-9][\w.-]*):(/[^:\r\n]+)(?::(ro|rw))?", text):
            return cls(match[1], match[2], match[3] == "ro")
        raise ValueError(
            f'`mounts` contains {text!r}, which is not "SOURCE:TARGET" or "SOURCE:TARGET:ro". '
            "TARGET is an absolute path, and SOURCE is one too, or the name of a volume"
        )

    @property
    def is_volume(self) -> bool:
        return not self.source.startswith("/")


class ContainerPool(Pool, kw_only=True):
    image: Text
    mounts: list[str] = field(default_factory=list)
    cpus: Annotated[float, Meta(ge=0.01, le=4096)] | None = None  # the CPU limit per group
    shared_memory: Text | None = None  # the size of /dev/shm; parsed by `shared_memory_bytes`

    def __post_init__(self) -> None:
        super().__post_init__()
        for mount in self.mounts:
            Mount.parse(mount)
        validate_size("shared_memory", self.shared_memory)
        if self.credential == "file":
            raise ValueError("containers cannot read the Butler's token file: omit `credential` to use a ticket")

    @property
    def parsed_mounts(self) -> list[Mount]:
        return [Mount.parse(mount) for mount in self.mounts]

    @property
    def shared_memory_bytes(self) -> int:
        """The size of /dev/shm. It counts toward the container's memory limit, so the default is half of that limit."""
        if configured_bytes := parse_size(self.shared_memory or ""):
            return configured_bytes
        return self.memory_bytes // 2 if self.memory_bytes else _DEFAULT_SHARED_MEMORY_BYTES


class SingleHostPool(ContainerPool, kw_only=True):
    """The settings of a pool whose containers all run on one host, with no GPU allocator."""

    options: list[Text] = field(default_factory=list)  # passed to the engine unchanged

    def __post_init__(self) -> None:
        if self.gpus and self.max_groups is None:
            self.max_groups = 1
        if self.gpus and (self.max_groups or 0) > 1:
            raise ValueError(
                f"{self.backend} would give every group the same GPUs: with `gpus`, set `max_groups = 1` and put "
                "the machine's GPUs in that group"
            )
        super().__post_init__()


def describe_exit(exit_status: int) -> str:
    cause = " (killed, possibly out of memory)" if exit_status == 137 else ""
    return f"the container exited with status {exit_status}{cause}"

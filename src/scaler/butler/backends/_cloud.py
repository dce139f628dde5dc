"""The base classes for EC2, Compute Engine and Azure: one VM per group, its settings, and Scaler's installation."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from typing import Annotated, Any, ClassVar

import msgspec
from msgspec import Meta, field

from scaler.butler.backend import Backend, BackendError
from scaler.butler.backends._boot_script import VIRTUALENV_DIRECTORY, build_boot_script
from scaler.butler.launch import Launch, quote
from scaler.butler.pool import Table, Text, VirtualMachinePool
from scaler.butler.scope import Scope

METADATA_URL = "http://169.254.169.254"
REQUEST_TIMEOUT_SECONDS = 30
DELETION_TIMEOUT_SECONDS = 600


class CloudPool(VirtualMachinePool, kw_only=True):
    instance_type: Text
    image: Text
    disk_gb: Annotated[int, Meta(ge=1)] | None = None
    disk_type: Text | None = None
    public_address: bool = False
    labels: dict[str, str] = field(default_factory=dict)
    endpoint: Text | None = None

    scaler_wheel: Text | None = None  # a URL, or a path on the VM
    packages: list[Text] = field(default_factory=list)

    # Provider-specific fields for the request, its boot disk and its network interface.
    extra: Table = field(default_factory=dict)
    extra_disk: Table = field(default_factory=dict)
    extra_network: Table = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        for key, url in ("endpoint", self.endpoint), ("metadata_url", self.metadata_url):
            if url and not url.startswith(("https://", "http://")):
                raise ValueError(f"`{key}` must begin with https:// or http://, not {url!r}")
        for label in self.labels:
            if label.lower().startswith("scaler-"):
                raise ValueError(f"`labels` may not set {label}: the prefix scaler- is reserved for the Butler")
        if self.packages and not self.scaler_wheel:
            raise ValueError("`packages` needs `scaler_wheel`. To add to an image that has Scaler, use `setup`")
        wheel_name = f"scaler_engine-{version('scaler-engine')}-py3-none-any.whl"
        if self.scaler_wheel and wheel_name not in self.scaler_wheel:
            raise ValueError(f"`scaler_wheel` must be the URL or path of {wheel_name}, the Butler's own version")


class CloudBackend[CloudPoolT: CloudPool](Backend[CloudPoolT]):
    max_script_bytes: ClassVar[int]
    on_boot: ClassVar[str] = ""  # shell code that runs first

    shell = "/bin/bash"
    listing_lag_seconds = 60
    listing_interval_seconds = 15

    def __init__(self, pool: CloudPoolT, scope: Scope) -> None:
        super().__init__(pool, scope)
        self.validate_request(self.build_request(scope.make_group_id("example"), "script"))

    @abstractmethod
    def build_request(self, group_id: str, script: str) -> Table:
        """Return the request that creates the VM `group_id` with the boot `script`. This makes no network call."""

    def validate_request(self, request: Table) -> None:
        """Raise `ValueError` if `request` does not match the SDK's schema."""

    def build_shutdown_script(self, group_id: str) -> str:
        """Return the shell code that deletes the VM `group_id`, for providers where a power-off does not."""
        return ""

    def render(self, launch: Launch) -> str:
        request = msgspec.json.format(msgspec.json.encode(self.build_request(launch.group_id, "the script below")))
        return f"{request.decode()}\n\n{self.build_script(launch)}"

    def build_script(self, launch: Launch) -> str:
        """Return the boot script for `launch`. Raise `BackendError` if it exceeds `max_script_bytes`."""
        script = build_boot_script(
            self._add_installation_steps(launch),
            deadline_seconds=self.startup_deadline_seconds,
            limit_seconds=self.pool.time_limit_seconds,
            on_boot=self.on_boot,
            shutdown_script=self.build_shutdown_script(launch.group_id),
        )
        if (size := len(script.encode())) > self.max_script_bytes:
            raise BackendError(
                f"the boot script is {size} bytes, and the {self.pool.backend} limit is {self.max_script_bytes}: "
                "move `setup` into the image, or into a file that it fetches"
            )
        return script

    def get_labels(self, group_id: str) -> dict[str, str]:
        return self.pool.labels | self.scope.labels | {"scaler-group": group_id}

    @property
    def metadata_url(self) -> str:
        return (self.pool.metadata_url or METADATA_URL).rstrip("/")

    def _add_installation_steps(self, launch: Launch) -> Launch:
        """Return `launch` with setup lines that install `scaler_wheel` and `packages` in a virtual environment."""
        pool = self.pool
        if not pool.scaler_wheel:
            return launch
        python = f"{VIRTUALENV_DIRECTORY}/bin/python"
        requirements = " ".join(map(quote, [pool.scaler_wheel, *pool.packages]))
        installation = [
            f"{quote(pool.python or 'python3')} -m venv {VIRTUALENV_DIRECTORY}",
            f"{python} -m pip install --quiet --no-input --disable-pip-version-check -- {requirements}",
            f'export PATH="{VIRTUALENV_DIRECTORY}/bin:$PATH"',
        ]
        command = launch.worker_command if pool.command else [python, *launch.worker_command[1:]]
        return replace(launch, setup=[*launch.setup, *installation], worker_command=command)


def merge_extra(base: Mapping[str, Any], extra: Mapping[str, Any], key: str) -> Table:
    """Merge `extra`, the pass-through table at the TOML `key`, into `base`, and drop the None values of `base`.

    Overriding a value raises `ValueError`: the Butler depends on its labels, script and deletion flags.
    """
    merged = _drop_none_values(base)
    for name, value in extra.items():
        match merged.get(name), value:
            case None, _:
                merged[name] = value
            case dict(table), dict():
                merged[name] = merge_extra(table, value, f"{key}.{name}")
            case list(items), list():
                merged[name] = items + value
            case _:
                raise ValueError(f"`{key}.{name}` is already set, by the back end or by another key of the pool")
    return merged


def _drop_none_values(table: Mapping[str, Any]) -> Table:
    return {
        name: _drop_none_values(value) if isinstance(value, dict) else value
        for name, value in table.items()
        if value is not None
    }

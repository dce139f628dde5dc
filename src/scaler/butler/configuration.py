"""Loads the TOML configuration file of `scaler butler` and `scaler up`."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field

from scaler.butler.backends import load_backend
from scaler.butler.pool import Pool, Text
from scaler.butler.provisioner import Provisioner
from scaler.butler.scope import Scope, make_label
from scaler.butler.toml_decoding import decode_table, parse_toml
from scaler.errors import ConfigurationError
from scaler.transport.address import Address
from scaler.transport.credentials import get_configuration_directory, load_cluster_id

logger = logging.getLogger(__name__)

_LOOPBACK_BY_WILDCARD = {"0.0.0.0": "127.0.0.1", "::": "::1"}


class SchedulerSettings(Struct):
    """The `[scheduler]` table."""

    address: Text
    advertise: Text | None = None  # the address that groups connect to, if it differs from `address`
    responsiveness: Annotated[float, Meta(ge=0, le=1)] | None = None
    storage: Text | None = None
    compression: Literal["auto", "off", "zstd"] | None = None
    dashboard: Text | None = None
    butlers: list[Text] = []  # URLs of additional Butlers, called after this one

    def __post_init__(self) -> None:
        for key, address in ("address", self.address), ("advertise", self.advertise):
            if address and Address.parse(address).port == 0:
                raise ValueError(f"`{key}` needs a fixed port for groups to connect to, not 0")


class ButlerSettings(Struct):
    """The `[butler]` table."""

    address: Text | None = None
    cluster: Text | None = None  # the cluster label; defaults to a random id that is stored on this host

    def __post_init__(self) -> None:
        if self.address:
            parse_butler_address(self.address)


class _ConfigurationFile(Struct):
    scheduler: SchedulerSettings
    butler: ButlerSettings = field(default_factory=ButlerSettings)
    pool: list[dict[str, Any]] = []


@dataclass(frozen=True)
class Configuration:
    scheduler: SchedulerSettings
    butler: ButlerSettings
    provisioners: list[Provisioner]  # one per pool, in file order
    file_label: str  # identifies the file, because several Butlers may share a state directory


def load_configuration(path: Path) -> Configuration:
    """Parse and validate the file at `path`. Raise `ConfigurationError`, naming `path`, if it is invalid."""
    try:
        document = decode_table(parse_toml(path.read_text(encoding="utf-8-sig")), _ConfigurationFile)
        file_label = make_label(str(path.resolve()))
        return Configuration(document.scheduler, document.butler, _build_provisioners(document, file_label), file_label)
    except OSError as error:
        raise ConfigurationError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise ConfigurationError(f"{path}: a TOML file must be saved as UTF-8 ({error})") from None
    except ValueError as error:
        raise ConfigurationError(f"{path}: {error}") from None


def load_all_provisioners(configuration: Configuration) -> list[Provisioner]:
    """Return the provisioners of `configuration`, then those of its removed pools that may still have groups.

    A removed pool gets `max_groups = 0`, so its groups are listed and stopped, and no more are started.
    """
    provisioners = list(configuration.provisioners)
    scope, file_label = provisioners[0].scope, configuration.file_label
    current_files = {provisioner.settings_file for provisioner in provisioners}
    for path in sorted(set(scope.directory.glob(f"*.{file_label}.pool")) - current_files):
        try:
            table = msgspec.json.decode(path.read_bytes()) | {"min_groups": 0, "max_groups": 0}
            provisioners.append(_build_provisioner(table, scope.cluster_label, configuration.scheduler, file_label))
        except (OSError, ValueError, msgspec.DecodeError) as error:
            logger.warning("cannot load the removed pool in %s, which may still have groups: %s", path, error)
    return provisioners


def parse_butler_address(url: str) -> Address:
    """Parse `url`, of the form http://HOST:PORT, into a listen address."""
    try:
        return Address.parse("tcp://" + url.strip().removeprefix("http://"))
    except ConfigurationError:
        raise ConfigurationError(f"{url!r} is not a Butler's address of the form http://HOST:PORT") from None


def format_butler_url(address: Address) -> str:
    """Return the URL at which local processes reach a Butler that listens on `address`."""
    return str(_replace_wildcard_host(address)).replace("tcp://", "http://", 1)


def _replace_wildcard_host(address: Address) -> Address:
    return Address(_LOOPBACK_BY_WILDCARD.get(address.host, address.host), address.port)


def _build_provisioners(document: _ConfigurationFile, file_label: str) -> list[Provisioner]:
    if not document.pool:
        raise ConfigurationError("there is no [[pool]] table, so no worker could be started")
    cluster = make_label(document.butler.cluster or load_cluster_id(str(Address.parse(document.scheduler.address))))
    provisioners: dict[str, Provisioner] = {}
    for index, table in enumerate(document.pool, start=1):
        try:
            provisioner = _build_provisioner(table, cluster, document.scheduler, file_label)
            if provisioners.setdefault(provisioner.pool.name, provisioner) is not provisioner:
                raise ValueError("another pool has the same `name`")
        except ValueError as error:
            raise ConfigurationError(f"pool {table.get('name', index)!r}: {error}") from None
    return list(provisioners.values())


def _build_provisioner(
    table: dict[str, Any], cluster: str, scheduler: SchedulerSettings, file_label: str
) -> Provisioner:
    """Validate the `[[pool]]` `table` of the file `file_label`, and build its provisioner.

    `cluster` is the cluster label, and `scheduler` supplies the default address that groups connect to.
    """
    name = table.get("backend")
    # If `backend` is missing or not a string, decoding the common keys raises the appropriate error.
    backend_type = load_backend(name if isinstance(name, str) else decode_table(table, Pool).backend)
    pool = decode_table(table, backend_type.settings)
    scope = Scope(cluster, make_label(pool.name), get_configuration_directory() / "butler" / cluster)
    backend = backend_type(pool, scope)
    if backend.costs_money and pool.max_groups is None:
        raise ValueError(f"{pool.backend} groups can cost money, so the pool must set `max_groups`")

    address = _replace_wildcard_host(Address.parse(pool.scheduler_address or scheduler.advertise or scheduler.address))
    # An explicit `scheduler_address` may be a loopback address, such as the local end of a tunnel.
    if address.is_loopback and not backend.reaches_loopback and not pool.scheduler_address:
        raise ValueError(
            f"its {pool.backend} groups could not reach the scheduler at {address}. In [scheduler], set `address` to "
            "an interface that they can reach, and `advertise` to the address that they should connect to"
        )
    settings_file = scope.directory / f"{scope.pool_label}.{make_label(pool.backend)}.{file_label}.pool"
    return Provisioner(pool, scope, backend, address, settings_file)

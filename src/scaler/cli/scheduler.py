"""`scaler scheduler`: run a scheduler and, unless `--storage` is given, the built-in store."""

import logging
import os
from argparse import BooleanOptionalAction
from urllib.parse import urlsplit

from scaler.cli.options import STORAGE_VARIABLE, parse_size_option
from scaler.cli.parser import Parser
from scaler.errors import ConfigurationError
from scaler.scheduler.core.autoscaling.policy import DEFAULT_RESPONSIVENESS
from scaler.transport.address import Address
from scaler.transport.credentials import load_cluster_id, load_token
lazy from scaler.cluster.store_process import DetachedStoreProcess
lazy from scaler.monitor.access import DashboardEndpoint
lazy from scaler.scheduler.server import SchedulerSettings, run_scheduler
lazy from scaler.storage.local.directory import PERSISTENT_PREFIX

logger = logging.getLogger(__name__)

_HELP = """\
Run a scheduler and the built-in object store. Ctrl-C shuts the cluster down.
SIGTERM preserves tasks, objects and groups for a restart.

Example: scaler scheduler tcp://127.0.0.1:2345 --dashboard 8787

Example, reachable from other machines:
         scaler scheduler tcp://0.0.0.0:2345 --butler http://127.0.0.1:2346
"""


def main(arguments: list[str]) -> None:
    parser = Parser("scaler scheduler", "ADDRESS [OPTIONS]", _HELP)
    add_argument = parser.add_argument
    add_argument("address", metavar="ADDRESS", help="The address to listen on, as tcp://HOST:PORT. Port 0 selects one.")
    add_argument(
        "--butler",
        action="append",
        default=[],
        metavar="URL",
        help="The URL of a Butler, which starts and stops worker groups. If repeated, the Butlers are tried in order.",
    )
    add_argument(
        "--responsiveness",
        type=float,
        default=DEFAULT_RESPONSIVENESS,
        metavar="R",
        help="From 0, the fewest workers, to 1, a worker for every queued task. It has no effect without a Butler. "
        "Default: %(default)g.",
    )
    add_argument(
        "--dashboard",
        metavar="HOST:PORT",
        help="The address for the dashboard, /metrics and /health: HOST:PORT, or a PORT on loopback. The dashboard's "
        "URL is logged.",
    )
    add_argument(
        "--storage",
        default=os.environ.get(STORAGE_VARIABLE),
        metavar="URL",
        help="The URL of an external store: tcp://, file://, redis://, rediss://, memcached:// or s3://. Default: "
        f"${STORAGE_VARIABLE}. Use the variable for a URL with a password, because other users can read command lines.",
    )
    add_argument(
        "--compression",
        choices=("auto", "off", "zstd"),
        default="auto",
        help="Compression of objects transferred to and from the store. The default, auto, compresses only if that is "
        "faster.",
    )
    add_argument(
        "--store-memory",
        metavar="SIZE",
        help="The built-in store's shared memory limit, such as 8GB. Further objects spill to disk.",
    )
    add_argument(
        "--protected", action=BooleanOptionalAction, default=True, help="Reject a client's shutdown(). Default: on."
    )
    start_scheduler(**parser.parse_arguments(arguments))


def start_scheduler(
    address: str,
    butler: list[str],
    responsiveness: float,
    dashboard: str | None,
    storage: str | None,
    compression: str,
    store_memory: str | None,
    protected: bool,
) -> None:
    """Run a scheduler on `address` until it is stopped. The other parameters are the options of the same names."""
    if not 0 <= responsiveness <= 1:
        raise ConfigurationError(f"--responsiveness must be from 0 to 1, not {responsiveness:g}")
    butler_urls = tuple(dict.fromkeys(map(_parse_butler_url, butler)))
    if storage and store_memory:
        raise ConfigurationError("--store-memory applies to the built-in store, and cannot be combined with --storage")
    requested_address, token = Address.parse(address), load_token()
    limit_bytes = parse_size_option("--store-memory", store_memory)
    listener = requested_address.listen()
    bound_address = requested_address.with_bound_port(listener)
    endpoint = None if dashboard is None else DashboardEndpoint.listen(dashboard)
    current_cluster_id = load_cluster_id(str(bound_address))
    settings = SchedulerSettings(
        cluster_id=current_cluster_id,
        token=token,
        store_name=PERSISTENT_PREFIX + current_cluster_id,
        store_process=DetachedStoreProcess(PERSISTENT_PREFIX + current_cluster_id, token, limit_bytes),
        storage=storage,
        compression=compression,
        protected=protected,
        butler_urls=butler_urls,
        responsiveness=responsiveness,
    )

    def log_addresses() -> None:
        logger.info("the scheduler listens on %s", bound_address)
        if endpoint:
            logger.info("the dashboard is at %s", endpoint.get_url(token))
            if not endpoint.address.is_loopback:
                logger.warning("the dashboard is not encrypted: on a shared network, use loopback and a tunnel")

    run_scheduler(listener, settings, log_addresses, endpoint)


def _parse_butler_url(url: str) -> str:
    """Return `url` without a trailing slash, or raise ConfigurationError if it is not an HTTP base URL."""
    try:
        parts = urlsplit(url.strip())
        (parts.hostname or "").encode("idna")
        is_base_url = parts.port != 0 and not (parts.query or parts.fragment)
    except ValueError as error:
        raise ConfigurationError(f"--butler {url!r} is not a URL: {error}") from None
    if "@" in parts.netloc:
        raise ConfigurationError("a --butler URL cannot contain a user or password: the token provides the credential")
    if parts.scheme not in ("http", "https") or not parts.hostname or not is_base_url:
        raise ConfigurationError(f"--butler {url!r} is not of the form http://HOST:PORT or https://HOST/PATH")
    return parts.geturl().rstrip("/")

"""The `scaler store` command."""

import logging
import signal
import sys

from scaler.cli.options import parse_size_option
from scaler.cli.parser import Parser
from scaler.transport.address import Address
lazy from scaler.storage.keys import parse_cluster_id, parse_session_number
lazy from scaler.storage.local.directory import PERSISTENT_PREFIX
lazy from scaler.storage.server.store_server import StoreServer
lazy from scaler.system.processes import raise_open_file_limit
lazy from scaler.transport.credentials import load_cluster_id, load_token

logger = logging.getLogger(__name__)

_HELP = """\
Run the built-in object store as a separate service. Ctrl-C deletes its objects.
After SIGTERM or a crash, a running cluster's objects are kept for a restart.

Example: scaler store tcp://127.0.0.1:2347 --memory 8GB
"""


def main(arguments: list[str]) -> None:
    parser = Parser("scaler store", "ADDRESS [OPTIONS]", _HELP)
    parser.add_argument("address", metavar="ADDRESS", help="The address to listen on, as tcp://HOST:PORT.")
    parser.add_argument(
        "--memory", metavar="SIZE", help="The shared memory limit, such as 8GB. Further objects spill to disk."
    )
    run_store(**parser.parse_arguments(arguments))


def run_store(address: str, memory: str | None) -> None:
    """Serve objects at `address`, with at most `memory` of shared memory, until SIGINT or SIGTERM."""
    requested_address, memory_limit_bytes = Address.parse(address), parse_size_option("--memory", memory)
    listener = requested_address.listen()
    bound_address = requested_address.with_bound_port(listener)

    # The socket listens before the lazy imports load, so a peer started at the same time is queued and not refused.
    token = load_token()
    raise_open_file_limit()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    server = StoreServer(PERSISTENT_PREFIX + load_cluster_id(str(bound_address)), token, memory_limit_bytes)
    try:
        logger.info("the store listens on %s", bound_address)
        server.serve_forever(listener)
    except SystemExit:
        # A cluster deletes its objects when it shuts down, so any that remain may still be needed.
        if any(parse_cluster_id(key) and parse_session_number(key) is not None for key in server.list_keys()):
            return logger.info("keeping the objects of a running cluster for a restart")
    except KeyboardInterrupt:
        pass
    return server.remove_directory()

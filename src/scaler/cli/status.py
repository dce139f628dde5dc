"""`scaler status`: print a cluster's status once."""

import sys
from contextlib import closing

import msgspec

from scaler.cli.parser import Parser
from scaler.errors import DisconnectedError
from scaler.monitor.text import format_status
from scaler.protocol.messages import ClientHello, CloseSession, GetStatus, StatusReport, ToClient
from scaler.protocol.status import Status
from scaler.transport.address import Address
from scaler.transport.credentials import load_token
from scaler.transport.registration import get_process_origin, register_with_scheduler

RESPONSE_TIMEOUT_SECONDS = 10.0

_HELP = """\
Show a cluster's workers and tasks, and why queued tasks have not started.

Example: scaler status tcp://127.0.0.1:2345 --json
"""


def main(arguments: list[str]) -> None:
    parser = Parser("scaler status", "ADDRESS [OPTIONS]", _HELP)
    parser.add_argument("address", metavar="ADDRESS", help="The scheduler's address, as tcp://HOST:PORT.")
    parser.add_argument("--json", action="store_true", help="Print JSON instead of text.")
    print_status(**parser.parse_arguments(arguments))


def print_status(address: str, json: bool) -> None:
    """Print the status of the scheduler at `address`, as JSON if `json` is true."""
    status = fetch_status(Address.parse(address))
    if json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(status)) + b"\n")  # UTF-8 in every locale
        sys.stdout.flush()
    else:
        print(format_status(status))


def fetch_status(address: Address) -> Status:
    """Request the status from the scheduler at `address` over a new connection."""
    connection, _ = register_with_scheduler(
        address, load_token(), ClientHello(get_process_origin(), nested=True), ToClient
    )
    with closing(connection):
        try:
            connection.socket.settimeout(RESPONSE_TIMEOUT_SECONDS)
            connection.send([GetStatus(), CloseSession()])
            while not isinstance(message := connection.receive(), StatusReport):
                pass
        except OSError as error:
            raise DisconnectedError(f"the scheduler at {address} did not respond: {error}") from None
    return message.status

"""A worker group's agent. `run_group` starts it, and removes the group's processes and files when it exits."""

import os
from collections.abc import Callable
from contextlib import closing

import uvloop

from scaler.protocol.messages import Token
from scaler.storage.local.directory import remove_abandoned_directories
from scaler.system.processes import become_subreaper, raise_open_file_limit
from scaler.transport.address import Address
from scaler.transport.connection import Connection
from scaler.transport.credentials import TICKET_VARIABLE, TOKEN_FILE_VARIABLE, TOKEN_VARIABLE, Ticket, load_token
from scaler.transport.handshake import Service
from scaler.transport.retry import retry_until_timeout
from scaler.worker.group.agent import Agent
from scaler.worker.runtimes.fork_server import ForkServerClient, kill_descendants
from scaler.worker.settings import GroupSettings


def run_group(settings: GroupSettings, token: str, on_joined: Callable[[], object] = lambda: None) -> None:
    """Run a group with `settings` until it has drained, is shut down, or times out reconnecting.

    `token` authenticates it, and `on_joined` is called when it first joins the scheduler.
    """
    become_subreaper()
    fork_server = ForkServerClient(settings, token)
    raise_open_file_limit()

    async def serve() -> None:
        await Agent(settings, token, fork_server, on_joined).serve()

    try:
        uvloop.run(serve())
    finally:
        fork_server.close()
        kill_descendants()  # there are some only if the fork server was killed
        remove_abandoned_directories()


def obtain_token(scheduler: Address, timeout_seconds: float) -> str:
    """Load the cluster's token. With only a Butler's ticket, request it from `scheduler` within `timeout_seconds`."""
    ticket_text = os.environ.pop(TICKET_VARIABLE, None)
    if not ticket_text or os.environ.get(TOKEN_VARIABLE) or os.environ.get(TOKEN_FILE_VARIABLE):
        return load_token(create=False)
    ticket = Ticket.parse(ticket_text)

    def exchange_ticket() -> str:
        with closing(Connection.connect(scheduler, Service.SCHEDULER, ticket, Token)) as connection:
            token: str = connection.receive().token
            return token

    return retry_until_timeout(exchange_ticket, timeout_seconds)

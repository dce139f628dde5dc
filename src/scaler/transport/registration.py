"""Registration of a client or a worker group with the scheduler."""

import os
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from scaler import system
from scaler.errors import DisconnectedError, ProtocolError, ScalerError
from scaler.protocol.messages import PING_INTERVAL_SECONDS, CloseSession, Message, Refused, Welcome
from scaler.protocol.values import Origin
from scaler.transport.address import Address
from scaler.transport.connection import Connection
from scaler.transport.handshake import Service

# After this time without a ping, the scheduler is considered frozen or unreachable.
PING_TIMEOUT_SECONDS = 10 * PING_INTERVAL_SECONDS


def get_process_origin() -> Origin:
    return Origin(os.uname().nodename, system.get_pid_namespace_id(), os.getpid())


def register_with_scheduler(
    address: Address,
    token: str,
    hello: Message,
    message_types: Any,
    validate_welcome: Callable[[Welcome], None] = lambda _: None,
) -> tuple[Connection, Welcome]:
    """Send `hello` to the scheduler at `address`, authenticating with `token`. Return the connection and the reply.

    The connection decodes `message_types`. `validate_welcome` may raise ScalerError to cancel the registration.
    """
    connection = Connection.connect(address, Service.SCHEDULER, token, message_types)
    connection.frames.skips_unknown_messages = True  # the scheduler may be of a later release
    try:
        try:
            connection.send([hello])
            reply = connection.receive()
        except OSError as error:
            raise DisconnectedError(f"the scheduler at {address} did not respond: {error}") from None
        if not isinstance(reply, Welcome):
            reason = reply.reason if isinstance(reply, Refused) else f"expected Welcome, got {type(reply).__name__}"
            raise ProtocolError(f"the scheduler at {address} refused the connection: {reason}")
        validate_welcome(reply)
    except ScalerError:
        with suppress(OSError):
            connection.send([CloseSession()])
        connection.close()
        raise
    connection.socket.settimeout(None)
    return connection, reply

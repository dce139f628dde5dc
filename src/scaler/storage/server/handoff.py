"""The Unix socket over which a scheduler passes store connections from its own port to the embedded store.

The scheduler first sends its credential. Each later packet is `STOP_MESSAGE`, or the bytes already read from a
connection together with its descriptor.
"""

import os
import socket
from contextlib import suppress

from scaler.storage.local.directory import get_directory_path
from scaler.transport.credentials import derive_secret

STOP_MESSAGE = b"stop"  # the cluster is shutting down: delete all objects and exit
MAX_PACKET_BYTES = 2**16


def get_handoff_path(directory_name: str) -> str:
    return f"{get_directory_path(directory_name)}/socket"


def derive_handoff_credential(token: str) -> bytes:
    return derive_secret(token, "store")


def create_handoff_listener(directory_name: str) -> socket.socket:
    """Listen on the handoff socket in the store directory `directory_name`, replacing any existing one."""
    with suppress(FileNotFoundError):
        os.unlink(get_handoff_path(directory_name))
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(get_handoff_path(directory_name))
    listener.listen()
    return listener

"""The embedded store: the built-in store as a companion process of a scheduler.

Usage: python -m scaler.storage.server.embedded LISTENER_DESCRIPTOR DIRECTORY_NAME [MEMORY_LIMIT_BYTES]
"""

import os
import signal
import socket
import sys
import time
from contextlib import suppress

from scaler.storage.local.directory import read_retention_seconds
from scaler.storage.server.handoff import (
    MAX_PACKET_BYTES,
    STOP_MESSAGE,
    create_handoff_listener,
    derive_handoff_credential,
    get_handoff_path,
)
from scaler.storage.server.store_server import StoreServer
from scaler.transport.credentials import load_token

POLL_INTERVAL_SECONDS = 0.25  # while no scheduler is connected


def run_embedded_store(server: StoreServer, listener: socket.socket, timeout_seconds: float = 0) -> None:
    """Run `serve_schedulers(server, listener, timeout_seconds)`, then remove the objects unless superseded."""
    # A service manager sends SIGTERM to every process at once, and the objects must survive the scheduler's restart.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if serve_schedulers(server, listener, timeout_seconds):
        server.remove_directory()


def serve_schedulers(server: StoreServer, listener: socket.socket, timeout_seconds: float) -> bool:
    """Pass the connections that successive schedulers hand off on `listener` to `server`.

    Return True after `STOP_MESSAGE`, or when no scheduler has connected for `timeout_seconds` or the directory's
    retention period, whichever is longer. Return False if another store process supersedes this one.
    """
    name, socket_inode, disconnect_time = server.directory_name, None, time.monotonic()
    while True:
        try:
            current_inode = os.stat(get_handoff_path(name)).st_ino
        except FileNotFoundError:  # shared memory was cleared, and the next scheduler must find this process
            server.restore_directory()
            listener.close()
            listener, socket_inode = create_handoff_listener(name), None
            continue
        if current_inode != (socket_inode := socket_inode or current_inode):
            return False
        listener.settimeout(POLL_INTERVAL_SECONDS)
        try:
            scheduler_socket, _ = listener.accept()
        except TimeoutError:
            if time.monotonic() - disconnect_time > max(timeout_seconds, read_retention_seconds(name)):
                return True
            continue
        with scheduler_socket, suppress(ConnectionError):
            if scheduler_socket.recv(MAX_PACKET_BYTES) not in (derive_handoff_credential(server.token), b""):
                return False  # a scheduler with a different token starts its own store process
            while (packet := socket.recv_fds(scheduler_socket, MAX_PACKET_BYTES, 1))[0]:
                initial_data, descriptors, *_ = packet
                if initial_data == STOP_MESSAGE:
                    return True
                for descriptor in descriptors:
                    server.add_connection(socket.socket(fileno=descriptor), initial_data)
        disconnect_time = time.monotonic()


def main() -> None:
    descriptor, directory_name, *memory_limit_bytes = sys.argv[1:]
    server = StoreServer(directory_name, load_token(), *map(int, memory_limit_bytes))
    run_embedded_store(server, socket.socket(fileno=int(descriptor)))


if __name__ == "__main__":
    main()

"""A TCP proxy to a loopback port that delays all data in each direction.

It emulates a high-latency link, because not every kernel has netem. Delays overlap, so bandwidth is not limited.
"""

import socket
import sys
import time
from contextlib import suppress
from queue import SimpleQueue
from threading import Thread

from benchmarks.adapters import LOOPBACK_HOST

CHUNK_BYTES = 256 * 1024

ChunkQueue = SimpleQueue[tuple[float, bytes]]


def run_proxy(listener: socket.socket, port: int, delay_seconds: float) -> None:
    """Forward each connection on `listener` to the loopback `port`, adding `delay_seconds` in each direction."""
    while True:
        client, _ = listener.accept()
        try:
            server = socket.create_connection((LOOPBACK_HOST, port))
        except OSError:
            client.close()
            continue
        for source, destination in (client, server), (server, client):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            chunks: ChunkQueue = SimpleQueue()
            Thread(target=_receive_chunks, args=(source, chunks, delay_seconds), daemon=True).start()
            Thread(target=_send_chunks, args=(destination, chunks), daemon=True).start()


def _receive_chunks(source: socket.socket, chunks: ChunkQueue, delay_seconds: float) -> None:
    """Append the data from `source` to `chunks`, each chunk with a send time `delay_seconds` after its arrival."""
    with suppress(OSError):
        while chunk := source.recv(CHUNK_BYTES):
            chunks.put((time.monotonic() + delay_seconds, chunk))
    chunks.put((0, b""))


def _send_chunks(destination: socket.socket, chunks: ChunkQueue) -> None:
    """Write each of `chunks` to `destination` at its send time, until the end-of-stream marker."""
    with suppress(OSError):
        for send_time, chunk in iter(chunks.get, (0, b"")):
            time.sleep(max(0, send_time - time.monotonic()))
            destination.sendall(chunk)
        destination.shutdown(socket.SHUT_WR)


if __name__ == "__main__":
    listener_descriptor, port, delay_seconds = sys.argv[1:]
    run_proxy(socket.socket(fileno=int(listener_descriptor)), int(port), float(delay_seconds))

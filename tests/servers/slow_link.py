"""A TCP proxy on loopback that limits bandwidth, adds latency, or stalls after a number of bytes."""

import math
import socket
import threading
import time
from contextlib import suppress

BLOCK_BYTES = 64 * 1024


class SlowLink:
    """Forwards `port` to `server_port`. After `upload_limit_bytes` it stalls, and sets `upload_limit_reached`."""

    def __init__(
        self, server_port, bytes_per_second=math.inf, upload_limit_bytes=math.inf, latency_seconds=0, host="127.0.0.1"
    ):
        self._server_port = server_port
        self._bytes_per_second = bytes_per_second
        self._upload_limit_bytes = upload_limit_bytes
        self._latency_seconds = latency_seconds
        self._listener = socket.create_server((host, 0))
        self._sockets = []
        self._lock = threading.Lock()
        self._busy_until = 0
        self._was_last_block_upload = False
        self.port = self._listener.getsockname()[1]
        self.upload_limit_reached = threading.Event()
        self.uploaded_bytes = self.downloaded_bytes = 0
        self.round_trip_count = 0

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        for connection in [self._listener, *self._sockets]:
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
            connection.close()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                server = socket.create_connection(("127.0.0.1", self._server_port))
                self._sockets += [client, server]
                request_in_flight = threading.Event()
                for source, target in [(client, server), (server, client)]:
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    arguments = source, target, source is client, request_in_flight
                    threading.Thread(target=self._forward_stream, args=arguments, daemon=True).start()

    def _forward_stream(self, source, target, is_upload, request_in_flight):
        with suppress(OSError):
            while block := source.recv(BLOCK_BYTES):
                if not is_upload:
                    request_in_flight.clear()
                elif self._latency_seconds and not request_in_flight.is_set():
                    request_in_flight.set()
                    time.sleep(self._latency_seconds)  # once per round trip
                with self._lock:
                    self.round_trip_count += is_upload and not self._was_last_block_upload
                    self._was_last_block_upload = is_upload
                    self.uploaded_bytes += len(block) * is_upload
                    self.downloaded_bytes += len(block) * (not is_upload)
                    # The 1 ms credit compensates for sleeps that overshoot.
                    start_time = max(self._busy_until, time.monotonic() - 0.001)
                    self._busy_until = start_time + len(block) / self._bytes_per_second
                    wait_seconds = self._busy_until - time.monotonic()
                if self.uploaded_bytes > self._upload_limit_bytes:
                    self.upload_limit_reached.set()
                    return
                if wait_seconds > 0:
                    time.sleep(wait_seconds)
                target.sendall(block)
            target.shutdown(socket.SHUT_WR)

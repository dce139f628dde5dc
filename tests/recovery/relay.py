"""A forwarded port, whose connections can be closed, stalled and recorded."""

import socket
import threading
from contextlib import suppress

from scaler.transport.address import Address


class Relay:
    """With `recording`, `sent` and `received` hold the bytes that each connection's client sent and received."""

    def __init__(self, target, *, recording=False):
        self._target = Address.parse(target)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._recording = recording
        self._streams = set()
        self._refusing = False
        self._is_forwarding = threading.Event()
        self._is_forwarding.set()
        self.address = f"tcp://127.0.0.1:{self._listener.getsockname()[1]}"
        self.sent, self.received = [], []
        self.refusal_count = 0

    def __enter__(self):
        threading.Thread(target=self._accept_connections, daemon=True).start()
        return self

    def __exit__(self, *_):
        self.disconnect()
        self._is_forwarding.set()
        _shut_down_socket(self._listener)
        self._listener.close()

    def disconnect(self):
        """Close every connection, and refuse new ones until `restore`."""
        self._refusing = True
        for stream in list(self._streams):
            _shut_down_socket(stream)

    def stall(self):
        """Stop forwarding data, but keep connections open, until `restore`."""
        self._is_forwarding.clear()

    def restore(self):
        self._refusing = False
        self._is_forwarding.set()

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                threading.Thread(
                    target=self._forward_connection, args=(self._listener.accept()[0],), daemon=True
                ).start()

    def _forward_connection(self, client_socket):
        with suppress(OSError), client_socket, socket.create_connection(self._target) as listener:
            self._streams |= {client_socket, listener}
            try:
                if self._refusing:
                    self.refusal_count += 1
                    return
                sent, received = bytearray(), bytearray()
                if self._recording:
                    self.sent.append(sent)
                    self.received.append(received)
                reverse_thread = threading.Thread(
                    target=self._copy_stream, args=(listener, client_socket, received), daemon=True
                )
                reverse_thread.start()
                self._copy_stream(client_socket, listener, sent)
                reverse_thread.join()
            finally:
                self._streams -= {client_socket, listener}

    def _copy_stream(self, source, target, record):
        with suppress(OSError):
            target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            buffer = memoryview(bytearray(2**16))  # `recv` would fragment the heap of a process that is being measured
            while block := buffer[: source.recv_into(buffer)]:
                self._is_forwarding.wait()
                if self._recording:
                    record += block
                target.sendall(block)
        self._is_forwarding.wait()
        _shut_down_socket(target)


def _shut_down_socket(stream):
    with suppress(OSError):
        stream.shutdown(socket.SHUT_RDWR)

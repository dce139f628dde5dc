"""TCP liveness detection, and waiting on one socket from several threads."""

import select
import socket
from contextlib import suppress

# The retransmission timeout doubles from 0.2 s, so these take 25 s on a local network. The kernel retries for 15 min.
MAX_RETRANSMISSIONS = 7
_RETRANSMISSIONS_OFFSET = 2  # of tcpi_retransmits in struct tcp_info


def enable_keepalive(stream: socket.socket) -> None:
    """Make `stream` detect an unreachable host within a minute. The peer's kernel replies even if its GIL is held."""
    stream.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in ((socket.TCP_KEEPIDLE, 20), (socket.TCP_KEEPINTVL, 10), (socket.TCP_KEEPCNT, 4)):
        stream.setsockopt(socket.IPPROTO_TCP, option, value)


def is_peer_unreachable(stream: socket.socket) -> bool:
    """Return whether the remote host of `stream` has stopped acknowledging. A process that stops reading does not."""
    with suppress(OSError):
        tcp_info = stream.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _RETRANSMISSIONS_OFFSET + 1)
        return tcp_info[_RETRANSMISSIONS_OFFSET] >= MAX_RETRANSMISSIONS
    return False


class SharedPoller:
    """An edge-triggered poller that threads share. Incoming data wakes only the thread that began waiting last."""

    _EDGE_TRIGGERED_EVENTS = select.EPOLLIN | select.EPOLLRDHUP | select.EPOLLET

    def __init__(self) -> None:
        self._epoll = select.epoll()

    def register(self, stream: socket.socket) -> None:
        self._epoll.register(stream, self._EDGE_TRIGGERED_EVENTS)

    def wait(self, timeout_seconds: float) -> bool:
        """Wait up to `timeout_seconds` for an event. Return whether the connection has closed, even if data remains."""
        events = self._epoll.poll(timeout_seconds, 1)
        return bool(events) and events[0][1] != select.EPOLLIN

    def rearm(self, stream: socket.socket) -> None:
        """Rearm `stream`, so that a thread wakes if unread data remains."""
        self._epoll.modify(stream, self._EDGE_TRIGGERED_EVENTS)

    def wake_all(self, stream: socket.socket) -> None:
        """Make `stream`, which must already be shut down, level-triggered, so that every `wait` returns immediately."""
        self._epoll.modify(stream, select.EPOLLIN)

    def close(self) -> None:
        self._epoll.close()

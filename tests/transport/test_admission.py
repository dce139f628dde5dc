"""Eviction of unauthenticated connections."""

from scaler.transport import admission
from scaler.transport.admission import HANDSHAKE_TIMEOUT_SECONDS, UnauthenticatedConnections


def test_oldest_connection_is_evicted_at_the_limit(monkeypatch):
    monkeypatch.setattr(admission, "get_open_file_limit", lambda: 8)
    aborted = []
    connections = UnauthenticatedConnections(aborted.append)
    for name in "abc":
        connections.add(name, now=0)
    assert aborted == ["a"]
    assert len(connections) == 2


def test_only_expired_unauthenticated_connections_are_evicted():
    aborted = []
    connections = UnauthenticatedConnections(aborted.append)
    for name, now in ("authenticated", 0), ("expired", 0), ("recent", 2):
        connections.add(name, now)
    connections.discard("authenticated")
    connections.evict_expired(HANDSHAKE_TIMEOUT_SECONDS + 1)
    assert aborted == ["expired"]
    assert "recent" in connections

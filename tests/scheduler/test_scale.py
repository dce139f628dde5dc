"""Many groups connecting at once, and the fake groups of the scale benchmark, at a small size."""

import asyncio
import socket
from contextlib import ExitStack

import uvloop

from benchmarks.internals.fake_groups import RESULT
from benchmarks.suites import scale
from scaler.scheduler import listener as listener_module


def test_pending_connections_are_accepted_in_one_event_loop_iteration(monkeypatch):
    connection_count, connections = 50, []
    monkeypatch.setattr(
        listener_module, "PeerConnection", lambda _: connections.append(asyncio.Protocol()) or connections[-1]
    )

    async def collect_connection_counts(listener):
        listener_module.PeerListener("token", print, None).start(listener)
        counts = set()
        while len(connections) < connection_count:
            await asyncio.sleep(0)
            counts.add(len(connections))
        return counts - {0}

    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as peers:
        for _ in range(connection_count):
            peers.enter_context(socket.create_connection(listener.getsockname()))
        assert uvloop.run(collect_connection_counts(listener)) == {connection_count}


def test_fake_groups_connect_concurrently_over_tls_and_serve_a_real_client():
    with scale.Cluster() as cluster:
        cluster.start(30, scale.UNBATCHED)
        with cluster.connect_client() as client:
            assert scale.run_map(client, 1000) == [RESULT] * 1000
        assert cluster.fetch_status().tasks.done == 1000

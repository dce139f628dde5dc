"""The base class of simulated clients and groups: connecting and reconnecting to the scheduler."""

from scaler.protocol.messages import Refused, Welcome
from scaler.protocol.values import Origin
from scaler.transport.retry import RETRY_INTERVAL_SECONDS
from tests.simulation.network import Endpoint, link_endpoints


class Peer:
    message_types = None

    def __init__(self, world):
        self.world = world
        self.clock = world.clock
        self.number = 0
        self.is_alive = True
        self.is_registered = False
        self.endpoint = None
        self.unreachable_until = 0
        self.was_partitioned = False
        # The scheduler detects a peer's death immediately only on its own machine.
        self.origin = Origin("host", self.clock.random.choice(("local", "remote")), world.register_peer(self))
        self.clock.call_later(self.clock.sample_latency(), self._connect)

    def partition(self, seconds):
        self.unreachable_until = self.clock.now + seconds
        self.was_partitioned = True
        if self.endpoint:
            self.endpoint.reset()

    def kill(self):
        self.is_alive = self.is_registered = False
        if self.endpoint:
            self.endpoint.close()

    def _connect(self):
        if not self.is_alive:
            return
        if not self.world.server or self.clock.now < self.unreachable_until:
            self.clock.call_later(RETRY_INTERVAL_SECONDS, self._connect)
            return
        self.endpoint = Endpoint(self.clock, self.message_types, self._receive, self._on_closed)
        link_endpoints(self.endpoint, self.world.server.accept_connection())
        self.endpoint.send([self.create_hello()])

    def _receive(self, message):
        self.clock.trace(f"{type(self).__name__} {self.number} <-", message)
        assert not isinstance(message, Refused), message
        if isinstance(message, Welcome):
            self.number, self.is_registered = message.session, True
            self.on_registered()
        else:
            self.on_message(message)

    def _on_closed(self):
        self.is_registered = False
        self.clock.call_later(self.clock.sample_latency(), self._connect)

"""A virtual clock, and connections that delay real frames and can be reset."""

import heapq
import itertools
import random

from scaler.protocol.frames import FrameReader, encode_frames


class Clock:
    def __init__(self, seed, trace):
        self._print_trace = trace
        self.random = random.Random(seed)
        self.now = 1000.0
        self._events = []
        self._order = itertools.count()

    def call_later(self, seconds, callback, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), callback, arguments))

    def run_for(self, seconds):
        deadline = self.now + seconds
        while self._events and self._events[0][0] <= deadline:
            self.now, _, callback, arguments = heapq.heappop(self._events)
            callback(*arguments)
        self.now = deadline

    def trace(self, *fields):
        if self._print_trace:
            self._print_trace(f"{self.now:.4f}", *fields)

    def sample_latency(self):
        """Return a random one-way latency in seconds: usually small, occasionally large."""
        return self.random.choice((0.0001, 0.0001, 0.001, 0.005, 0.05)) * self.random.random()


class Endpoint:
    """One end of a connection. Frames arrive in order, until the connection is reset."""

    def __init__(self, clock, message_types, on_message, on_closed):
        self.other = None
        self.is_open = True
        self._clock = clock
        self._reader = FrameReader(message_types)
        self._on_message = on_message
        self._on_closed = on_closed
        self._last_arrival = 0

    def send(self, messages):
        if self.is_open and messages:
            self._deliver_in_order(self.other._receive, bytes(encode_frames(messages)))

    def close(self):
        """Close gracefully: frames in flight are still delivered."""
        if self.is_open:
            self.is_open = False
            self._deliver_in_order(self.other.handle_close)

    def reset(self):
        """Drop the frames in flight. Each endpoint detects the loss after a random delay."""
        for endpoint in (self, self.other):
            endpoint._reader = None
            self._clock.call_later(self._clock.random.choice((0, 0.01, 1, 3)), endpoint.handle_close)

    def handle_close(self):
        if self.is_open:
            self.is_open = False
            self._on_closed()

    def _deliver_in_order(self, callback, *arguments):
        self._last_arrival = max(self._last_arrival + 1e-9, self._clock.now + self._clock.sample_latency())
        self._clock.call_later(self._last_arrival - self._clock.now, callback, *arguments)

    def _receive(self, data):
        for message in self._reader.feed(data) if self._reader else ():
            if self.is_open:
                self._on_message(message)


def link_endpoints(first, other):
    first.other, other.other = other, first

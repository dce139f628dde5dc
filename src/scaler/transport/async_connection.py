"""Connections on an event loop, used by the scheduler and the group agent."""

import asyncio
from collections.abc import Iterable
from typing import Any, cast

from scaler.errors import DisconnectedError
from scaler.protocol.frames import FrameReader, encode_frames
from scaler.transport.handshake import Channel


class AsyncConnection(asyncio.Protocol):
    """A message stream that decodes `message_types`. `channel` authenticates the peer; a socket pair needs none."""

    transport: asyncio.Transport

    def __init__(self, message_types: Any, channel: Channel | None = None) -> None:
        self.channel = channel
        self.frames = FrameReader(message_types)

    def messages_received(self, messages: list[Any]) -> None:
        """Handle decoded `messages`. During the handshake this is called after every read, with an empty list."""
        raise NotImplementedError

    def error_received(self, error: DisconnectedError) -> None:
        """Handle `error`, a failed handshake or an invalid frame. The connection closes when this returns."""

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        channel = self.channel
        is_in_handshake = channel and not channel.is_established
        try:
            messages = self.frames.feed(channel.receive(data) if channel else data)
        except DisconnectedError as error:
            self.error_received(error)
            self.send(())
            self.transport.close()
            return
        if is_in_handshake:
            self.send(())
        if messages or is_in_handshake:
            self.messages_received(messages)

    def send(self, messages: Iterable[object]) -> None:
        """Write pending handshake output and `messages`, unless the transport is closing."""
        if not self.transport.is_closing():
            frames = encode_frames(messages)
            self.transport.write(self.channel.send(frames) if self.channel else frames)

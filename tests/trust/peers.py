"""Low-level peers that send only what a test specifies."""

import socket
from contextlib import closing, suppress

from scaler.protocol.messages import ClientHello, ToClient
from scaler.transport.address import Address
from scaler.transport.credentials import load_token
from scaler.transport.registration import get_process_origin, register_with_scheduler


def register_client(address):
    hello = ClientHello(get_process_origin())
    return closing(register_with_scheduler(Address.parse(address), load_token(), hello, ToClient)[0])


def connect(address):
    return socket.create_connection(Address.parse(address), timeout=30)


def read_until_closed(stream):
    received = b""
    with suppress(ConnectionError):
        while block := stream.recv(2**16):
            received += block
    return received


def run_handshake(client, server, to_server=bytes, to_client=bytes):
    """Exchange bytes between `client` and `server` in memory. `to_server` and `to_client` transform them in transit."""
    while data := client.send():
        server.receive(to_server(data))
        client.receive(to_client(server.send()))

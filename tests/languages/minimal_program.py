"""A minimal worker program, written from docs/protocol.md without importing Scaler."""

import os
import socket
import struct
import time

import named_functions
from msgspec import msgpack

channel = socket.socket(fileno=3).makefile("rwb")


def send_message(*message):
    body = msgpack.encode(message)
    channel.write(struct.pack(">I", len(body)) + body)
    channel.flush()


def write_word(index, value):
    os.pwrite(4, struct.pack("=Q", value), 8 * index)


send_message("Offer", 2, ["add", "echo", "fail", "sleep", "crash", "language"])
while header := channel.read(4):
    message_type, *fields = msgpack.decode(channel.read(*struct.unpack(">I", header)))
    if message_type != "Calls":
        continue
    first, name, payloads, timeouts, *_ = fields
    for number, (payload, timeout) in enumerate(zip(payloads, timeouts, strict=True), first):
        write_word(0, number)
        if struct.unpack("=Q", os.pread(4, 8, 8))[0] > number:
            send_message("Skipped", number, first + len(payloads) - number)
            break
        started_at = time.monotonic()
        write_word(2, int((started_at + timeout) * 1e9) if timeout else 0)
        try:
            result = msgpack.encode(getattr(named_functions, name)(*msgpack.decode(payload))) if payload else [""]
        except Exception as error:
            result = [f"{type(error).__name__}: {error}"]
        write_word(2, 0)
        send_message("Results", number, [result], time.monotonic() - started_at)

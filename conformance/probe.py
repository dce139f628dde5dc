"""Checks that a worker program starts and exits correctly, by acting as its agent."""

import shlex
import socket
import subprocess
import tempfile

from conformance.programs import FUNCTION_NAMES
from scaler.errors import ProtocolError
from scaler.protocol.frames import FrameReader
from scaler.protocol.process import CHANNEL_DESCRIPTOR, CONTROL_BLOCK_DESCRIPTOR, Offer
from scaler.worker.control_block import CONTROL_BLOCK_BYTES
from scaler.worker.runtimes.external import find_offer_error

TIMEOUT_SECONDS = 30


def find_program_error(command: str) -> str:
    """Run `command`. Return an error message unless it offers FUNCTION_NAMES and exits when its socket closes."""
    agent_socket, program_socket = socket.socketpair()
    with agent_socket, tempfile.NamedTemporaryFile() as control_block:
        control_block.truncate(CONTROL_BLOCK_BYTES)
        path = shlex.quote(control_block.name)
        script = f'exec "$@" {CHANNEL_DESCRIPTOR}<&0 {CONTROL_BLOCK_DESCRIPTOR}<>{path} </dev/null'
        with program_socket:
            program = subprocess.Popen(["sh", "-c", script, "sh", *shlex.split(command)], stdin=program_socket)
        try:
            error_message = _receive_offer_error(agent_socket)
            agent_socket.close()
            if not error_message:
                program.wait(TIMEOUT_SECONDS)
            return error_message
        except subprocess.TimeoutExpired:
            return "the program does not exit when its socket closes"
        finally:
            program.kill()
            program.wait()


def _receive_offer_error(channel: socket.socket) -> str:
    channel.settimeout(TIMEOUT_SECONDS)
    frames = FrameReader(Offer)
    try:
        while received := channel.recv(2**16):
            for offer in frames.feed(received):
                missing_names = ", ".join(name for name in FUNCTION_NAMES if name not in offer.names)
                return find_offer_error(offer) or (missing_names and f"the program does not offer {missing_names}")
    except (OSError, ProtocolError) as error:
        return f"the program sent no Offer: {error}"
    return "the program exited before it sent an Offer"

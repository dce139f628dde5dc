"""Shared memory through which the agent observes a worker process, even one that holds the GIL or has crashed.

Revocation: before each call the process writes the call's number to CURRENT_CALL and then reads REVOKED_BELOW, and
skips the call if its number is lower. The agent writes REVOKED_BELOW and reads CURRENT_CALL a millisecond later. No
revoked call after the one that it reads can start.

Journal: results are sent once per batch. Until then the process also appends them here, so that a slow call does not
delay the results before it and a crash does not lose them. Each entry has a CRC-32 that is seeded with its call number.
A stale or partly visible entry therefore fails validation, in whatever order the processor makes stores visible.
"""

import mmap
import signal
import struct
from collections.abc import Callable
from zlib import crc32

import msgspec

from scaler.protocol.process import Progress
from scaler.protocol.values import Value

CONTROL_BLOCK_BYTES = 2**18
HEADER_BYTES = 64

# Indexes of the header's 64-bit words. Each word has one writer.
CURRENT_CALL = 0
REVOKED_BELOW = 1  # written by the agent
DEADLINE_NS = 2  # of the current call, on the monotonic clock; 0 for none
JOURNAL_FIRST_CALL = 3
INTERRUPTED_CALL = 4  # written by the agent before it signals the process

# Ignored by default and rarely handled, so it is harmless before the handler is installed and tasks leave it alone.
INTERRUPT_SIGNAL = signal.SIGURG

_ENTRY_HEADER = struct.Struct(">II")  # the size and the checksum of the encoded result that follows
_pack_entry_header = _ENTRY_HEADER.pack
_decode_value = msgspec.msgpack.Decoder(Value).decode


class ControlBlock:
    def __init__(self, descriptor: int = -1, decode_result: Callable[[bytes], Value] = _decode_value) -> None:
        """Map the file `descriptor`, or anonymous memory for -1. `decode_result` decodes one journal entry."""
        self._decode_result = decode_result
        self._memory = mmap.mmap(descriptor, CONTROL_BLOCK_BYTES)
        self.words = memoryview(self._memory)[:HEADER_BYTES].cast("Q")

    # Called by the worker process.

    def reset_journal(self, first_call: int) -> None:
        """Start an empty journal whose first entry will belong to the call numbered `first_call`."""
        self.words[JOURNAL_FIRST_CALL] = first_call
        self._memory.seek(HEADER_BYTES)

    def append_to_journal(self, call_number: int, result: bytes) -> bool:
        """Append the encoded `result` of the call `call_number`. Return False if the journal is full."""
        try:
            self._memory.write(_pack_entry_header(len(result), crc32(result, call_number & 0xFFFFFFFF)) + result)
        except ValueError:
            return False
        return True

    # Called by the agent.

    def revoke_calls(self, below_call_number: int) -> None:
        """Forbid the process to start calls with numbers lower than `below_call_number`."""
        self.words[REVOKED_BELOW] = below_call_number

    def mark_interrupted(self, call_number: int) -> None:
        self.words[INTERRUPTED_CALL] = call_number

    def read_deadline(self) -> tuple[int, float]:
        """Return the current call's number, and its deadline in seconds of the monotonic clock or 0."""
        return self.words[CURRENT_CALL], self.words[DEADLINE_NS] / 1e9

    def read_progress(self) -> Progress:
        """Return the current call, its deadline, and the journal's results up to the first invalid entry."""
        progress = Progress(*self.read_deadline(), self.words[JOURNAL_FIRST_CALL], [])
        offset = HEADER_BYTES
        while (start := offset + _ENTRY_HEADER.size) < CONTROL_BLOCK_BYTES:
            size, checksum = _ENTRY_HEADER.unpack_from(self._memory, offset)
            offset = start + size
            result = self._memory[start:offset]
            call_number = progress.journal_first_call + len(progress.journal_values)
            if not result or crc32(result, call_number & 0xFFFFFFFF) != checksum:
                break
            try:
                progress.journal_values.append(self._decode_result(result))
            except ValueError:  # an external program wrote a malformed result
                break
        return progress

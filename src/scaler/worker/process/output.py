"""Gives each task working standard streams, and sends what it prints to its client, a line at a time."""

import io
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TextIO
from weakref import WeakKeyDictionary

from scaler.protocol.messages import Output

MAX_MESSAGE_LENGTH = 2**16  # an unfinished line is sent at this length, and a longer text in pieces


class StandardStreams:
    """`send` delivers `Output` messages to the agent."""

    def __init__(self, send: Callable[[list[Output]], object]) -> None:
        self._send = send
        self._owner = 0  # the session that receives the running task's output; 0 for the worker's own streams
        self._saved_descriptors = [os.dup(descriptor) for descriptor in (1, 2)]
        self._stdin, self._stdout, self._stderr = sys.stdin, sys.stdout, sys.stderr
        self._writers: list[_OutputWriter] = []
        self._process_id = os.getpid()
        self._thread_owners: WeakKeyDictionary[threading.Thread, int] = WeakKeyDictionary()

    def redirect_to(self, owner: int) -> None:
        """Send further output to the session `owner`. The streams stay replaced, since log handlers keep them."""
        if owner and not self._writers:
            self.flush()
            self._writers = [_OutputWriter(self, descriptor) for descriptor in (1, 2)]
            sys.stdout, sys.stderr = self._stdout, self._stderr = tuple(map(_wrap_writer, self._writers))
        if owner != self._owner:
            self.flush()
            # A thread that a task left running must not print to the next task's client.
            for thread in threading.enumerate():
                if thread is not threading.current_thread():
                    self._thread_owners.setdefault(thread, self._owner)
            self._owner = owner

    def restore(self) -> None:
        """Undo the closing, detaching or replacing of a stream by the last task."""
        try:
            is_in_place = sys.stdout is self._stdout and sys.stderr is self._stderr and sys.stdin is self._stdin
            if is_in_place and not (self._stdout.closed or self._stderr.closed or self._stdin.closed):
                return
        except ValueError, AttributeError:  # it was detached or deleted
            pass
        for name in ("stdout", "stderr"):
            with suppress(Exception):
                getattr(sys, name).flush()
            setattr(sys, name, None)  # a wrapper that the task put there closes the shared buffer when it is freed
        self.restore_descriptors()
        sys.stdin = self._stdin = self._stdin if _is_open(self._stdin) else open(os.devnull)  # noqa: SIM115
        sys.stdout = self._stdout = self._stdout if _is_open(self._stdout) else self._reopen(1)
        sys.stderr = self._stderr = self._stderr if _is_open(self._stderr) else self._reopen(2)

    def restore_descriptors(self) -> None:
        """Undo the closing or redirecting of the descriptors 1 and 2."""
        for descriptor, saved_descriptor in enumerate(self._saved_descriptors, 1):
            os.dup2(saved_descriptor, descriptor)

    def flush(self) -> None:
        try:
            self._stdout.flush()
            self._stderr.flush()
        except OSError, ValueError:  # a task has closed it, or nothing reads it any more
            pass

    def get_thread_owner(self) -> int:
        """Return the session that receives the output of the calling thread, or 0."""
        if os.getpid() != self._process_id:  # a task's forked child has no connection
            return 0
        return self._thread_owners.get(threading.current_thread(), self._owner)

    def send_output(self, owner: int, data: bytes, is_error: bool) -> None:
        text = data.decode(errors="replace")
        for start in range(0, len(text), MAX_MESSAGE_LENGTH):
            with suppress(OSError):  # the agent has exited
                self._send([Output(owner, text[start : start + MAX_MESSAGE_LENGTH], is_error)])

    def _reopen(self, descriptor: int) -> TextIO:
        if self._writers:
            return _wrap_writer(self._writers[descriptor - 1])
        stream = _open_descriptor(descriptor)
        setattr(sys, "__stdout__" if descriptor == 1 else "__stderr__", stream)
        return stream


class _OutputWriter(io.BufferedIOBase):
    """Writes to the session that owns the calling thread, or else to `descriptor`."""

    def __init__(self, streams: StandardStreams, descriptor: int) -> None:
        self._streams = streams
        self._descriptor = descriptor
        self._own_stream = _open_descriptor(descriptor)
        self._unsent: dict[int, bytearray] = {}  # by owner
        self._lock = threading.RLock()

    def write(self, data: Any) -> int:
        data = bytes(data)
        if not (owner := self._streams.get_thread_owner()):
            self._own_stream.buffer.write(data)
            if b"\n" in data:
                self._own_stream.flush()
            return len(data)
        with self._lock:
            unsent = self._unsent.setdefault(owner, bytearray())
            unsent += data
            if b"\n" in data or b"\r" in data or len(unsent) >= MAX_MESSAGE_LENGTH:
                self._streams.send_output(owner, bytes(self._unsent.pop(owner, b"")), self._descriptor == 2)
        return len(data)

    def flush(self) -> None:
        with self._lock:
            while self._unsent:
                owner, unsent = self._unsent.popitem()
                self._streams.send_output(owner, bytes(unsent), self._descriptor == 2)
        with suppress(OSError):  # a task has closed the descriptor
            self._own_stream.flush()

    def close(self) -> None:
        """Stay open for later tasks."""

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor


def _wrap_writer(writer: Any) -> TextIO:
    return io.TextIOWrapper(writer, "utf-8", "backslashreplace", write_through=True)


def _open_descriptor(descriptor: int) -> TextIO:
    return open(descriptor, "w", 1, errors="backslashreplace", closefd=False)


def _is_open(stream: TextIO | None) -> bool:
    try:
        return stream is not None and not stream.closed
    except ValueError:
        return False

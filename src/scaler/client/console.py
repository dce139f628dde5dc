"""Writes the tasks' output and the scheduler's warnings to the program's console."""

import sys
import warnings
from contextlib import suppress

from scaler.errors import TaskWaitingWarning
from scaler.protocol import messages


def print_output(output: messages.Output) -> None:
    """Write a task's `output` to this process's standard output or standard error."""
    stream = sys.stderr if output.is_error else sys.stdout
    with suppress(Exception):  # a closed or broken stream must not end the session
        encoding = getattr(stream, "encoding", None) or "utf-8"
        stream.write(output.text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()


def warn_task_waiting(reason: str) -> None:
    """Issue a `TaskWaitingWarning` with `reason`. It has no source line, because no single line causes it."""
    warnings.warn_explicit(reason, TaskWaitingWarning, "scaler", 0)

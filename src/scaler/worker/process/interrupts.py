"""Raises an exception in the running task when the agent interrupts it, for a cancellation or a timeout."""

import _thread
import asyncio
import gc
import os
import signal
import sys
import time
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from types import CoroutineType, FrameType
from typing import NoReturn

from scaler.worker.control_block import INTERRUPT_SIGNAL, INTERRUPTED_CALL, ControlBlock

RETRY_INTERVAL_SECONDS = 0.01


class TaskInterrupted(KeyboardInterrupt):
    """As a KeyboardInterrupt it passes `except Exception`, and makes `asyncio.run` cancel and await its tasks."""


class InterruptHandler:
    """Handles INTERRUPT_SIGNAL. The agent revokes all later calls first, so only the interrupted one can be running."""

    def __init__(self, control_block: ControlBlock) -> None:
        self.is_task_running = False  # set by the executor around the call of the task's function
        self.is_interrupted = False
        self._has_raised = False
        self._words = control_block.words
        self._process_id = os.getpid()
        self._thread_id = _thread.get_ident()
        signal.signal(INTERRUPT_SIGNAL, self._handle_signal)

    def call_uninterrupted[T](self, function: Callable[[T], None], argument: T) -> None:
        """Call `function(argument)` on a task's behalf, and raise an interrupt only after it has returned."""
        if _thread.get_ident() != self._thread_id:
            function(argument)
            return
        was_task_running, self.is_task_running = self.is_task_running, False
        try:
            function(argument)
        finally:
            self.is_task_running = was_task_running
        if self.is_interrupted:
            self._raise_if_safe()

    def _handle_signal(self, _signal_number: int, _frame: FrameType | None) -> None:
        """Raise TaskInterrupted once. Until that is safe, have the signal repeated."""
        if self._has_raised or not self._words[INTERRUPTED_CALL] or os.getpid() != self._process_id:
            return
        self.is_interrupted = True
        self._raise_if_safe()
        with suppress(RuntimeError):  # at the thread limit
            # `threading` takes locks that the interrupted code may hold.
            _thread.start_new_thread(_repeat_signal, (self._thread_id,))

    def _raise_if_safe(self) -> None:
        if self.is_task_running and not self._has_raised and not _is_handling_cancellation():
            self._has_raised = True
            raise TaskInterrupted("the task was cancelled or has timed out")


def _is_handling_cancellation() -> bool:
    """Whether the task is already cleaning up, because its nested tasks were cancelled along with it."""
    error = sys.exception()
    candidates: list[object] = [error, error and error.__context__]
    with suppress(RuntimeError):  # no event loop is running
        for task in asyncio.all_tasks():
            coroutine = task.get_coro()
            while isinstance(coroutine, CoroutineType):
                candidates += gc.get_referents(coroutine)  # includes the exception that it is handling
                coroutine = coroutine.cr_await
    return any(isinstance(candidate, CancelledError | asyncio.CancelledError) for candidate in candidates)


def _repeat_signal(thread_id: int) -> None:
    time.sleep(RETRY_INTERVAL_SECONDS)
    signal.pthread_kill(thread_id, INTERRUPT_SIGNAL)


def exit_after_subprocesses() -> NoReturn:
    """Exit once all subprocesses have, since the fork server would kill those that are still cleaning up."""
    with suppress(ChildProcessError):
        while True:
            os.wait()
    os._exit(0)

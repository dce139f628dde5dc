"""Runs services as child processes, restarts them with backoff, and stops them."""

import logging
import math
import os
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from scaler.system.processes import (
    HasFileno,
    SignalPipe,
    describe_exit,
    fork_process,
    reap_children,
    set_parent_death_signal,
    wait_until_readable,
)
from scaler.transport.backoff import Backoff

logger = logging.getLogger(__name__)

INITIAL_RESTART_DELAY_SECONDS = 0.05


class Service(NamedTuple):
    name: str
    main: Callable[[], object]  # runs in the forked child
    # Sent to stop the service, and by the kernel when the parent dies. With None the service outlives its parent.
    stop_signal: signal.Signals | None
    is_final_exit: Callable[[int], bool] = lambda _: False  # whether an exit code ends supervision


class SupervisedProcess:
    """The process that runs `service`, and the schedule of its restarts.

    The restart delay doubles up to `max_restart_delay_seconds`, and resets after a run of that length.
    """

    def __init__(self, service: Service, max_restart_delay_seconds: float) -> None:
        self.service = service
        self.backoff = Backoff(INITIAL_RESTART_DELAY_SECONDS, max_restart_delay_seconds)
        self.process_id: int | None = None  # None while the service is not running
        self.exit_code: int | None = None
        self._max_restart_delay_seconds = max_restart_delay_seconds
        self._started_at = 0.0

    @property
    def is_start_due(self) -> bool:
        return self.process_id is None and time.monotonic() >= self.backoff.retry_at

    def start(self, after_fork: Callable[[], object] = lambda: None) -> None:
        """Fork the service. The child calls `after_fork` before it can receive a signal."""
        service = self.service

        def run_service() -> None:
            after_fork()
            if service.stop_signal:
                set_parent_death_signal(service.stop_signal)
            signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)
            service.main()

        if self.exit_code is not None:
            logger.info("restarting the %s, which %s", service.name, describe_exit(self.exit_code))
        # The child inherits the parent's handlers, which would report the child's signals to the parent.
        original_mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.process_id = fork_process(f"scaler-{service.name.lower()}", run_service)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, original_mask)
        self.exit_code, self._started_at = None, time.monotonic()

    def send_signal(self, signal_number: int | None) -> None:
        """Send `signal_number`, unless it is None or the service is not running."""
        if self.process_id and signal_number:
            os.kill(self.process_id, signal_number)

    def record_exit(self, exit_code: int) -> None:
        """Record that the process was reaped with `exit_code`, and schedule its restart."""
        now = time.monotonic()
        self.process_id, self.exit_code = None, exit_code
        if now - self._started_at > self._max_restart_delay_seconds:
            self.backoff.reset()
        self.backoff.record_failure(now)


class Supervisor:
    """An event loop for the main thread of a process that only supervises. It handles signals until `close`.

    Restart delays grow up to `max_restart_delay_seconds`. A service that needs more than `max_restart_count`
    consecutive restarts ends supervision.
    """

    def __init__(self, max_restart_delay_seconds: float, max_restart_count: float = math.inf) -> None:
        self.is_stopping = False
        self._max_restart_delay_seconds = max_restart_delay_seconds
        self._max_restart_count = max_restart_count
        self._children: list[SupervisedProcess] = []
        is_hangup_ignored = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN  # as under nohup
        self._signal_pipe = SignalPipe() if is_hangup_ignored else SignalPipe(signal.SIGHUP)
        self._has_received_stop_signal = False

    def start(self, service: Service) -> SupervisedProcess:
        child = SupervisedProcess(service, self._max_restart_delay_seconds)
        self._children.append(child)
        child.start(after_fork=self.close)
        return child

    def run(self, *control_files: HasFileno) -> None:
        """Restart children that exit, until a stop signal, a final exit, or one of `control_files` becomes readable."""
        while not self.is_stopping:
            for child in self._children:
                if child.is_start_due:
                    child.start(after_fork=self.close)
            restart_times = [child.backoff.retry_at for child in self._children if child.process_id is None]
            self.handle_events(min(restart_times, default=math.inf) - time.monotonic(), *control_files)

    def stop(self, child: SupervisedProcess, timeout_seconds: float = math.inf) -> None:
        """Send `child` its stop signal, and wait up to `timeout_seconds` for it to exit."""
        deadline = time.monotonic() + timeout_seconds
        child.send_signal(child.service.stop_signal)
        while child.process_id and time.monotonic() < deadline:
            self.handle_events(deadline - time.monotonic())

    def handle_events(self, timeout_seconds: float, *control_files: HasFileno) -> None:
        """Wait up to `timeout_seconds` for a signal or for one of `control_files`, and reap exited children."""
        files = [self._signal_pipe, *control_files]
        for file in wait_until_readable(files, None if timeout_seconds == math.inf else timeout_seconds):
            if file is self._signal_pipe:
                for signal_number in self._signal_pipe.read_signals() - {signal.SIGCHLD}:
                    self._on_stop_signal(signal_number)
            else:
                self.is_stopping = True
        exit_codes = dict(reap_children())
        for child in self._children:
            if child.process_id in exit_codes:
                child.record_exit(exit_code := exit_codes[child.process_id])
                if child.service.is_final_exit(exit_code) or child.backoff.failure_count > self._max_restart_count:
                    self.is_stopping = True

    def close(self) -> None:
        self._signal_pipe.close()

    def _on_stop_signal(self, signal_number: int) -> None:
        """Begin stopping. If `signal_number` is a SIGINT or SIGTERM after an earlier signal, kill the children."""
        # A closing terminal delivers SIGHUP twice: from the shell and from the kernel.
        if self._has_received_stop_signal and signal_number != signal.SIGHUP:
            for child in self._children:
                child.send_signal(signal.SIGKILL)
        self.is_stopping = self._has_received_stop_signal = True

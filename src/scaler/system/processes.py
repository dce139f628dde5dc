"""Forking, signalling, reaping and killing processes."""

import ctypes
import os
import resource
import select
import signal
import sys
import traceback
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from scaler.errors import ScalerError

_PR_SET_PDEATHSIG = 1
_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36

_prctl = ctypes.CDLL(None).prctl


def fork_process(name: str, main: Callable[[], object], *, close: Iterable[Callable[[], object]] = ()) -> int:
    """Fork a process named `name` that calls each function in `close` and then `main`. Return its process id."""
    if process_id := os.fork():
        return process_id
    exit_code = 1
    try:
        _prctl(_PR_SET_NAME, name.encode(), 0, 0, 0)
        for close_resource in close:
            close_resource()
        main()
        exit_code = 0
    except ScalerError as error:
        print(f"{name}: {error}", file=sys.stderr)
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(exit_code)


def exec_in_new_session(command: list[str], variables: dict[str, str], inherited_descriptors: Collection[int]) -> None:
    """Replace this forked process with `command` in a new session, adding `variables` to its environment.

    Only `inherited_descriptors` stay open. A standard stream that is not among them is redirected to /dev/null.
    """
    os.setsid()
    null_descriptor = os.open(os.devnull, os.O_RDWR)
    for descriptor in {0, 1, 2}.difference(inherited_descriptors):
        os.dup2(null_descriptor, descriptor)
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):  # the listing includes its own descriptor
            os.set_inheritable(descriptor, descriptor <= 2 or descriptor in inherited_descriptors)
    os.execve(command[0], command, os.environ | variables)


class SignalPipe:
    """A pollable pipe that receives SIGCHLD, SIGINT, SIGTERM and `extra_signals`, which have no other effect."""

    def __init__(self, *extra_signals: signal.Signals) -> None:
        self.signals = (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, *extra_signals)
        self._reader, self._writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(self._writer, warn_on_full_buffer=False)
        for signal_number in self.signals:
            signal.signal(signal_number, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)  # the mask is inherited from the parent

    def fileno(self) -> int:
        return self._reader

    def read_signals(self) -> set[int]:
        """Return the signal numbers received since the last call. The pipe must be readable."""
        return set(os.read(self._reader, 4096))

    def close(self) -> None:
        """Restore the default signal handlers and close the pipe."""
        signal.set_wakeup_fd(-1)
        for signal_number in self.signals:
            handler = signal.default_int_handler if signal_number == signal.SIGINT else signal.SIG_DFL
            signal.signal(signal_number, handler)
        os.close(self._reader)
        os.close(self._writer)


class HasFileno(Protocol):
    def fileno(self) -> int: ...


def wait_until_readable[T: HasFileno](files: Collection[T], timeout_seconds: float | None = None) -> list[T]:
    """Return those of `files` that are readable or closed by the peer, waiting up to `timeout_seconds` for one.

    Unlike `select.select`, this accepts descriptors above 1023.
    """
    poller = select.poll()
    for file in files:
        poller.register(file, select.POLLIN)
    ready = dict(poller.poll(None if timeout_seconds is None else max(0, timeout_seconds) * 1000))
    return [file for file in files if file.fileno() in ready]


def reap_children() -> list[tuple[int, int]]:
    """Reap the child processes that have exited, and return their process ids and exit codes."""
    exits = []
    with suppress(ChildProcessError):
        while (reaped := os.waitpid(-1, os.WNOHANG))[0]:
            exits.append((reaped[0], os.waitstatus_to_exitcode(reaped[1])))
    return exits


def set_parent_death_signal(death_signal: signal.Signals = signal.SIGKILL) -> None:
    """Make the kernel send `death_signal` to this process when its parent exits."""
    _prctl(_PR_SET_PDEATHSIG, int(death_signal), 0, 0, 0)


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files, typically 1,024, to the hard limit. A server needs one for each peer."""
    hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))


def become_subreaper() -> None:
    """Become a child subreaper, so that orphaned descendants are reparented to this process and can be killed."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def kill_children(excluded_ids: Collection[int] = (), is_excluded: Callable[[int], bool] = lambda _: False) -> None:
    """Kill and reap all children and adopted orphans, except those in `excluded_ids` or matching `is_excluded`."""
    while target_ids := [child for child in _list_children() if child not in excluded_ids and not is_excluded(child)]:
        for child in target_ids:
            with suppress(ProcessLookupError):
                os.kill(child, signal.SIGKILL)
        for child in target_ids:
            with suppress(ChildProcessError):
                os.waitpid(child, 0)


def _list_children() -> list[int]:
    return [pid for pid in _list_process_ids() if _has_child(os.P_PID, pid)] if _has_child(os.P_ALL, 0) else []


def _has_child(id_type: int, process_id: int) -> bool:
    """Return whether a child matches `id_type` and `process_id`. `waitid` is ten times faster than reading /proc."""
    try:
        os.waitid(id_type, process_id, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def read_initial_variable(process_id: int, variable: str) -> str:
    """Return the value of `variable` in the initial environment of `process_id`, or an empty string."""
    with suppress(OSError):
        environment = b"\0" + Path(f"/proc/{process_id}/environ").read_bytes()
        return environment.partition(f"\0{variable}=".encode())[2].partition(b"\0")[0].decode(errors="replace")
    return ""


def kill_by_variable(variable: str, value: str) -> None:
    """Kill every other process whose initial environment sets `variable` to `value`, regardless of its parent."""
    killed = {os.getpid()}
    while target_ids := [pid for pid in _list_process_ids() - killed if read_initial_variable(pid, variable) == value]:
        killed.update(target_ids)
        for process_id in target_ids:
            with suppress(ProcessLookupError, PermissionError):
                os.kill(process_id, signal.SIGKILL)


def _list_process_ids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdecimal()}


def is_alive(process_id: int) -> bool:
    """Return whether `process_id` exists and is neither a zombie nor exiting, which is when its sockets close."""
    exiting_flag = 0x4  # PF_EXITING
    try:
        state, *fields = Path(f"/proc/{process_id}/stat").read_bytes().rpartition(b")")[2].split()
    except OSError:
        return False
    return state not in b"ZX" and not int(fields[5]) & exiting_flag


def describe_exit(code: int) -> str:
    """Return a phrase that describes the exit `code`, which is a negated signal number if negative."""
    if code >= 0:
        return f"exited with status {code}"
    names = {member.value: member.name for member in signal.Signals}
    hint = ", perhaps for lack of memory" if -code == signal.SIGKILL else ""
    return f"was killed by {names.get(-code, f'signal {-code}')}{hint}"

"""Reads and writes the process-wide state that one client's tasks must not change for another's."""

import _locale
import ctypes
import gc
import logging
import os
import resource
import signal
import socket
import sys
import time
import warnings
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

from scaler.serialization.library_settings import read_settings, replace_settings
from scaler.worker.process import pandas_adapter

type ProcessState = list[Any]

_SIGNAL_NUMBERS = sorted(map(int, signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}))
_RESOURCES = sorted({value for name, value in vars(resource).items() if name.startswith("RLIMIT_")})
_SYS_ATTRIBUTES = "argv", "excepthook", "unraisablehook", "displayhook", "breakpointhook"


class _StateAccessor(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def read_process_state() -> ProcessState:
    return [aspect.read() for aspect in _ASPECTS]


def write_process_state(present: ProcessState, state: ProcessState) -> None:
    """Change each aspect in which `state` differs from `present`. Raise an exception if one cannot be changed."""
    for aspect, present_value, value in zip(_ASPECTS, present, state, strict=True):
        if present_value != value:
            aspect.write(value)


def _write_environment(variables: dict[bytes, bytes]) -> None:
    os.environb.clear()
    os.environb.update(variables)
    time.tzset()


def _read_directory() -> str | None:
    try:
        return os.getcwd()
    except FileNotFoundError:
        return None


def _read_umask() -> int:
    os.umask(mask := os.umask(0o077))
    return mask


def _write_signal_handlers(handlers: list[Any]) -> None:
    for number, handler in zip(_SIGNAL_NUMBERS, handlers, strict=True):
        if signal.getsignal(number) != handler:
            signal.signal(number, handler)


def _write_limits(limits: list[tuple[int, int]]) -> None:
    for number, limit in zip(_RESOURCES, limits, strict=True):
        resource.setrlimit(number, limit)


def _write_sys_attributes(values: tuple[Any, ...]) -> None:
    vars(sys).update(zip(_SYS_ATTRIBUTES, values, strict=True))


def _write_search_path(directories: list[str]) -> None:
    sys.path[:] = directories


def _write_warning_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def _write_logging(configuration: tuple[int, int, list[logging.Handler]]) -> None:
    level, disabled_level, logging.root.handlers[:] = configuration
    logging.root.setLevel(level)
    logging.disable(disabled_level)


def _describe_module_attribute(module_name: str, name: str) -> _StateAccessor:
    """Return the accessor of the attribute `name` of `module_name`, which is None until it is set."""
    return _StateAccessor(
        lambda: getattr(sys.modules.get(module_name), name, None),
        lambda value: setattr(sys.modules[module_name], name, value),
    )


def _describe_options(
    module_name: str,
    read_options: Callable[[Any], dict[str, Any]],
    read_defaults: Callable[[Any], dict[str, Any]],
    write_option: Callable[[Any, str, Any], object],
) -> _StateAccessor:
    """Return an accessor for the options of `module_name` where `read_options` differs from `read_defaults`.

    `write_option` sets one option.
    """

    def read_changes() -> dict[str, Any]:
        if (module := sys.modules.get(module_name)) is None:
            return {}
        defaults = read_defaults(module)
        return {name: value for name, value in read_options(module).items() if value != defaults.get(name, value)}

    def write_changes(changes: dict[str, Any]) -> None:
        defaults = read_defaults(module := sys.modules[module_name])
        for name in read_changes().keys() | changes.keys():
            write_option(module, name, changes.get(name, defaults[name]))

    return _StateAccessor(read_changes, write_changes)


def _read_torch_options(torch: Any) -> dict[str, Any]:
    return {
        "set_num_threads": torch.get_num_threads(),
        "set_default_device": None if torch.get_default_device().type == "cpu" else torch.get_default_device(),
        "use_deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "set_float32_matmul_precision": torch.get_float32_matmul_precision(),
        "set_anomaly_enabled": torch.is_anomaly_enabled(),
    }


def _read_torch_defaults(_torch: Any) -> dict[str, Any]:
    thread_count = os.environ.get("OMP_NUM_THREADS", "")
    return {
        "set_num_threads": int(thread_count) if thread_count.isdecimal() else os.process_cpu_count(),
        "set_default_device": None,
        "use_deterministic_algorithms": False,
        "set_float32_matmul_precision": "highest",
        "set_anomaly_enabled": False,
    }


_math_library = ctypes.CDLL(None)

_ASPECTS = (
    _StateAccessor(lambda: dict(os.environb), _write_environment),
    _StateAccessor(_read_directory, os.chdir),
    _StateAccessor(_read_umask, os.umask),
    _StateAccessor(lambda: list(map(signal.getsignal, _SIGNAL_NUMBERS)), _write_signal_handlers),
    _StateAccessor(
        lambda: signal.pthread_sigmask(signal.SIG_BLOCK, ()),
        lambda mask: signal.pthread_sigmask(signal.SIG_SETMASK, mask),
    ),
    _StateAccessor(lambda: list(map(resource.getrlimit, _RESOURCES)), _write_limits),
    _StateAccessor(lambda: os.sched_getaffinity(0), lambda cpus: os.sched_setaffinity(0, cpus)),
    _StateAccessor(lambda: _locale.setlocale(_locale.LC_ALL), lambda name: _locale.setlocale(_locale.LC_ALL, name)),
    _StateAccessor(_math_library.fegetround, _math_library.fesetround),
    _StateAccessor(lambda: attrgetter(*_SYS_ATTRIBUTES)(sys), _write_sys_attributes),
    _StateAccessor(lambda: list(sys.path), _write_search_path),
    _StateAccessor(sys.get_int_max_str_digits, sys.set_int_max_str_digits),
    _StateAccessor(sys.getswitchinterval, sys.setswitchinterval),
    _StateAccessor(sys.gettrace, sys.settrace),
    _StateAccessor(sys.getprofile, sys.setprofile),
    _StateAccessor(gc.isenabled, lambda is_enabled: gc.enable() if is_enabled else gc.disable()),
    _StateAccessor(socket.getdefaulttimeout, socket.setdefaulttimeout),
    _StateAccessor(lambda: list(warnings.filters), _write_warning_filters),
    _StateAccessor(
        lambda: (logging.root.level, logging.root.manager.disable, list(logging.root.handlers)), _write_logging
    ),
    _describe_module_attribute("tempfile", "tempdir"),
    _StateAccessor(
        lambda: (module := sys.modules.get("multiprocessing")) and module.get_start_method(allow_none=True),
        lambda method: sys.modules["multiprocessing"].set_start_method(method, force=True),
    ),
    _StateAccessor(read_settings, lambda settings: replace_settings(read_settings(), settings)),
    _describe_options(
        pandas_adapter.CONFIG_MODULE,
        pandas_adapter.read_options,
        pandas_adapter.read_defaults,
        lambda config, name, value: config.set_option(name, value),
    ),
    _describe_options(
        "matplotlib",
        lambda matplotlib: {name: value for name, value in dict.items(matplotlib.rcParams) if name != "backend"},
        lambda matplotlib: dict(dict.items(matplotlib.rcParamsOrig)),
        lambda matplotlib, name, value: matplotlib.rcParams.update({name: value}),
    ),
    _describe_options(
        "torch", _read_torch_options, _read_torch_defaults, lambda torch, name, value: getattr(torch, name)(value)
    ),
)

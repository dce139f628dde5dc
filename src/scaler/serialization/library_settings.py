"""The process-wide settings of libraries that change what a computation returns."""

import importlib
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

from scaler.serialization.library_adapter import get_scikit_learn_defaults

type Settings = dict[str, Any]
"""The settings that differ from their defaults, by module name."""


class _Setting(NamedTuple):
    read: Callable[[Any], Any]  # takes the module
    write: Callable[[Any, Any], object]
    default: Any
    watch: Callable[[Any], Callable[[], bool]] | None = None  # returns a check that is faster than reading again


def _read_decimal(decimal: Any) -> tuple[Any, ...]:
    context = decimal.getcontext()
    return context.prec, context.rounding, sorted(signal.__name__ for signal in context.traps if context.traps[signal])


def _write_decimal(decimal: Any, values: tuple[Any, ...]) -> None:
    context = decimal.getcontext()
    context.prec, context.rounding, trap_names = values
    context.traps = {signal: signal.__name__ in trap_names for signal in context.traps}


def _watch_decimal(decimal: Any) -> Callable[[], bool]:
    get_context, saved = decimal.getcontext, decimal.getcontext().copy()
    precision, rounding = saved.prec, saved.rounding
    return lambda: (now := get_context()).prec == precision and now.rounding == rounding and now.traps == saved.traps


def _read_scikit_learn(config: Any) -> dict[str, Any]:
    return dict(config.get_config().items() - get_scikit_learn_defaults(config).items())


def _write_scikit_learn(config: Any, options: dict[str, Any]) -> None:
    config.set_config(**get_scikit_learn_defaults(config) | options)


def _read_torch(torch: Any) -> tuple[Any, ...]:
    return torch.get_default_dtype() is torch.float32 or torch.get_default_dtype(), torch.is_grad_enabled()


def _write_torch(torch: Any, values: tuple[Any, ...]) -> None:
    torch.set_default_dtype(torch.float32 if values[0] is True else values[0])
    torch.set_grad_enabled(values[1])


_SETTINGS = {
    "decimal": _Setting(
        _read_decimal,
        _write_decimal,
        (28, "ROUND_HALF_EVEN", ["DivisionByZero", "InvalidOperation", "Overflow"]),
        _watch_decimal,
    ),
    "numpy": _Setting(
        lambda numpy: numpy.geterr(),
        lambda numpy, modes: numpy.seterr(**modes),
        {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"},
    ),
    "sys": _Setting(lambda _: sys.getrecursionlimit(), lambda _, limit: sys.setrecursionlimit(limit), 1000),
    "torch": _Setting(_read_torch, _write_torch, (True, True)),
    "sklearn._config": _Setting(_read_scikit_learn, _write_scikit_learn, {}),
    "mpmath": _Setting(attrgetter("mp.prec"), lambda mpmath, bit_count: setattr(mpmath.mp, "prec", bit_count), 53),
}


def read_settings() -> Settings:
    """Return this thread's settings that differ from their defaults. No library is imported."""
    settings = {}
    for module_name in _SETTINGS.keys() & sys.modules.keys():
        setting = _SETTINGS[module_name]
        try:
            if (value := setting.read(sys.modules[module_name])) != setting.default:
                settings[module_name] = value
        except AttributeError:  # it is being imported
            pass
    return settings


def watch_settings() -> list[Callable[[], bool]]:
    """Return checks that stay true while this thread's settings are unchanged, for the imported libraries."""
    checks = []
    for module_name in (_SETTINGS.keys() - {"sys"}) & sys.modules.keys():  # a snapshot watches the recursion limit
        setting, module = _SETTINGS[module_name], sys.modules[module_name]
        with suppress(AttributeError):  # it is being imported
            checks.append(
                setting.watch(module) if setting.watch else partial(_is_equal, setting, module, setting.read(module))
            )
    return checks


def _is_equal(setting: _Setting, module: Any, value: object) -> bool:
    return setting.read(module) == value  # type: ignore[no-any-return]


def encode_settings(settings: Settings) -> bytes:
    """Pickle each of `settings` separately, since loading one may import a library that a worker lacks."""
    return pickle.dumps({name: pickle.dumps(settings[name]) for name in sorted(settings)}) if settings else b""


def decode_settings(encoded: bytes) -> Settings:
    settings = {}
    for module_name, pickled in (pickle.loads(encoded) if encoded else {}).items():
        with suppress(ImportError):
            importlib.import_module(module_name)
            settings[module_name] = pickle.loads(pickled)
    return settings


def replace_settings(previous: Settings, settings: Settings) -> None:
    """Apply `settings`, and reset the others of `previous` to their defaults."""
    for module_name in previous.keys() | settings.keys():
        setting = _SETTINGS[module_name]
        setting.write(sys.modules[module_name], settings.get(module_name, setting.default))

"""Runs the worker's own code before the first task: its preload hook, and the modules of its named functions."""

import importlib
import pkgutil
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from scaler.errors import ConfigurationError
from scaler.preload import Preload, parse_hook
from scaler.serialization.client_code import ClientCode
from scaler.serialization.coroutines import await_if_coroutine
from scaler.serialization.exceptions import describe_exception
from scaler.serialization.portable import load_portable

type NamedFunctions = dict[str, Callable[..., Any]]


def run_startup_code(code: ClientCode, preload: Preload | None, function_modules: Iterable[str]) -> NamedFunctions:
    """Run `preload` and import `function_modules` within `code`, and return the functions to offer.

    A failure is a `ConfigurationError`.
    """
    code.importer.is_preloading = True
    code.activate()
    try:
        if preload:
            _run_hook(preload, code)
        return import_named_functions(function_modules)
    finally:
        code.deactivate()
        code.importer.is_preloading = False


def import_named_functions(module_names: Iterable[str]) -> NamedFunctions:
    """Import `module_names`. Return each one's `__all__`, or else the public functions that it defines itself."""
    functions: NamedFunctions = {}
    for module_name in module_names:
        try:
            module = importlib.import_module(module_name)
            own_names = [
                name for name, value in vars(module).items() if getattr(value, "__module__", "") == module_name
            ]
            public_names = [
                name for name in own_names if name[0] != "_" and not isinstance(getattr(module, name), type)
            ]
            exported = {name: getattr(module, name) for name in getattr(module, "__all__", public_names)}
        except BaseException as error:
            message = f"cannot import the functions of {module_name!r}: {describe_exception(error)}"
            raise ConfigurationError(message) from None
        if not (offered := {name: value for name, value in exported.items() if callable(value)}):
            raise ConfigurationError(f"the module {module_name!r} has no public function to offer")
        if duplicate_names := sorted(offered.keys() & functions.keys()):
            raise ConfigurationError(f"{duplicate_names[0]!r} is offered by {module_name!r} and by an earlier module")
        functions |= offered
    return functions


def _run_hook(preload: Preload, code: ClientCode) -> None:
    try:
        if preload.payload:
            await_if_coroutine(load_portable(preload.context, preload.payload, code)())
        else:
            module_name, function_name, arguments, keywords = parse_hook(preload.name)
            hook = pkgutil.resolve_name(f"{module_name}:{function_name}")
            if function_name:
                await_if_coroutine(hook(*arguments, **keywords))
    except BaseException as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        is_in_hook = frame.filename not in (__file__, pkgutil.__file__) and not frame.filename.startswith("<")
        location = f" ({frame.filename}, line {frame.lineno})" if is_in_hook else ""
        message = f"the preload hook {preload.name!r} failed with {describe_exception(error)}{location}"
        raise ConfigurationError(message) from None

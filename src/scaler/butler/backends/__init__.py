"""The built-in back ends. A pool's `backend` key names a module here, which exports its class as `BACKEND`.

Modules with a leading underscore contain shared code.
"""

import pkgutil
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from scaler.butler.backend import Backend
from scaler.errors import ConfigurationError
from scaler.spelling import format_unknown_name

ENTRY_POINT_GROUP = "scaler.butler.backends"


def load_backend(name: str) -> type[Backend[Any]]:
    """Import and return the back-end class registered as `name`. This also imports the provider's SDK."""
    available = {entry_point.name: entry_point for entry_point in entry_points(group=ENTRY_POINT_GROUP)}
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            available[module.name] = EntryPoint(module.name, f"{__name__}.{module.name}:BACKEND", ENTRY_POINT_GROUP)
    if name not in available:
        raise ConfigurationError(format_unknown_name("backend", name, available))
    try:
        backend: type[Backend[Any]] = available[name].load()
    except ImportError as error:
        hint = f": run `pip install 'scaler-engine[{name}]'`" if available[name].dist is None else ""
        raise ConfigurationError(f"the {name} back end cannot be loaded ({error}){hint}") from None
    return backend

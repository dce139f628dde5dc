"""Finds what programs and plug-ins have added to the classes of libraries, such as a pandas accessor."""

import sys
from typing import Any

from scaler.serialization.modules import get_namespace

_EXTENSIBLE_CLASS_NAMES = {
    "pandas": ("DataFrame", "Series", "Index"),
    "xarray": ("DataArray", "Dataset"),
    "torch": ("Tensor",),
}

# The attribute dictionaries of those classes that are imported. A snapshot watches their sizes.
class_dictionaries: list[Any] = []


class _ExtensionIndex:
    def __init__(self) -> None:
        self._version: list[int] = []
        self._extensions: dict[str, list[tuple[str, type]]] = {}

    def get_extensions(self) -> dict[str, list[tuple[str, type]]]:
        """Map the name of each added attribute to the classes that have it, with their tokens."""
        if self._version != [len(sys.modules), *map(len, class_dictionaries)]:
            classes = {
                f"{module_name}:{name}": cls
                for module_name, names in _EXTENSIBLE_CLASS_NAMES.items()
                for name in names
                if isinstance(cls := get_namespace(sys.modules.get(module_name)).get(name), type)
            }
            extensions: dict[str, list[tuple[str, type]]] = {}
            for token, cls in classes.items():
                for name, value in list(vars(cls).items()):
                    if not name.startswith("__") and _is_from_other_package(value, token.partition(":")[0]):
                        extensions.setdefault(name, []).append((token, cls))
            class_dictionaries[:] = map(vars, classes.values())
            self._version, self._extensions = [len(sys.modules), *map(len, class_dictionaries)], extensions
        return self._extensions


get_extensions = _ExtensionIndex().get_extensions


def is_extensible_class_token(token: str) -> bool:
    module_name, _, name = token.partition(":")
    return name in _EXTENSIBLE_CLASS_NAMES.get(module_name, ())


def _is_from_other_package(attribute: Any, package_name: str) -> bool:
    """Return whether `attribute` is a function, property or accessor that `package_name` did not define."""
    if type(attribute).__name__.endswith("Accessor"):
        attribute = vars(attribute).get("_accessor")
    elif type(attribute) is property:
        attribute = attribute.fget
    is_definition = isinstance(attribute, type) or type(attribute).__name__ == "function"
    own_package_name = str(attribute.__module__).partition(".")[0] if is_definition else package_name
    return own_package_name != package_name and own_package_name not in sys.stdlib_module_names

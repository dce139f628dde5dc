"""The private names of `abc`, torch and scikit-learn that serialization uses."""

import abc
from typing import Any


def initialize_abstract_class(cls: abc.ABCMeta) -> None:
    """Create the subclass registry and caches of `cls`, which was built without calling `ABCMeta.__new__`."""
    abc._abc_init(cls)  # type: ignore[attr-defined]


def list_virtual_subclasses(cls: type) -> list[type]:
    """Return the classes that were passed to `cls.register`, in a deterministic order."""
    references = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
    return sorted(filter(None, (reference() for reference in references)), key=type.__repr__)


def list_backward_hooks(tensor: Any) -> list[Any]:
    """Return the hooks that were passed to `tensor.register_hook`."""
    return list((tensor._backward_hooks or {}).values())


def get_scikit_learn_defaults(config: Any) -> Any:
    """Return the options that a new thread starts with. `config` is the module `sklearn._config`."""
    return config._global_config

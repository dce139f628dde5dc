"""Every private name of pandas that a worker process uses. `config` is the module CONFIG_MODULE."""

from typing import Any

CONFIG_MODULE = "pandas._config.config"


def read_options(config: Any) -> dict[str, Any]:
    """Return the value of every option in `config`, without the deprecation warnings of `get_option`."""
    return {name: config._get_root(name)[0][name.rpartition(".")[2]] for name in config._registered_options}


def read_defaults(config: Any) -> dict[str, Any]:
    return {name: option.defval for name, option in config._registered_options.items()}

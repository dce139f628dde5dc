"""The hook that sets up each worker process before its first task."""

import re
from collections.abc import Callable
from typing import Any, Self
lazy import ast

from msgspec import Struct

from scaler.errors import ConfigurationError
lazy from scaler.serialization.portable import dump_portable

_HOOK_SYNTAX = re.compile(r"([\w.]+)(?::([\w.]+)(\(.*\))?)?", re.DOTALL)


class Preload(Struct, frozen=True):
    name: str
    # These are set for a function that was given as an object.
    context: bytes = b""
    payload: bytes = b""

    @classmethod
    def from_hook(cls, hook: str | Callable[[], object]) -> Self:
        """Validate or serialize `hook`. Nothing is imported, since only the worker may have its module."""
        if not callable(hook):
            parse_hook(hook)
            return cls(hook)
        name = getattr(hook, "__qualname__", repr(hook))
        try:
            return cls(name, *dump_portable(hook))
        except Exception as error:
            raise ConfigurationError(f"the preload hook {name} cannot be serialized: {error}") from error


def parse_hook(text: str) -> tuple[str, str, list[Any], dict[Any, Any]]:
    """Return the module name, the function name, the arguments and the keyword arguments in `text`."""
    try:
        if not (match := _HOOK_SYNTAX.fullmatch(text)) or match[1].endswith(".py"):
            raise ValueError
        call: Any = ast.parse(f"hook{match[3] or '()'}", mode="eval").body
        keywords = {keyword.arg: ast.literal_eval(keyword.value) for keyword in call.keywords}
        return match[1], match[2] or "", [ast.literal_eval(argument) for argument in call.args], keywords
    except AttributeError, SyntaxError, TypeError, ValueError:
        raise ConfigurationError(
            f"a preload hook is MODULE, MODULE:FUNCTION or MODULE:FUNCTION(LITERAL, ...), not {text!r}"
        ) from None

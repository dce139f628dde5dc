"""The user's code that is active in this process. Unpickling resolves tokens through it."""

from collections.abc import Iterable
from typing import Any, Protocol

from scaler.serialization.context import Key, Sources, Token
from scaler.serialization.registry import Registry

type Alias = tuple[Key | None, int]
"""An object in the pickle of a slot's entry, or of the task's callable (None), by its index in the pickle's memo."""


class SourceProvider(Protocol):
    def get_sources(self, *, checks_reloads: bool = False) -> Sources:
        """Return the user's sources, as the same dictionary until they change. `checks_reloads` detects reloads."""

    def get_script_imports(self) -> tuple[list[str], list[str]]:
        """Return the user's modules that the script imports, and those of them that change a library's state."""


class CodeScope(Protocol):
    """A client process has one scope. A worker process has one for each client, and activates one at a time."""

    registry: Registry
    source_provider: SourceProvider

    def resolve(self, token: Token) -> Any:
        """Return the definition of `token`, with the slots that it can reach installed."""

    def require(self, keys: Iterable[Key]) -> None:
        """Install the slots of `keys`, and those that they can reach."""

    def resolve_alias(self, alias: Alias) -> Any:
        """Return the object of `alias`, which a task's arguments share with its callable or with a slot."""

    def install_embedded(self, encoded_context: bytes, keys: Iterable[Key]) -> object:
        """Create the missing definitions among `keys` from `encoded_context`. The returned object keeps them alive."""

    def is_in_context(self, token: Token) -> bool:
        """Return whether the running task's context has the definition of `token`."""


active: CodeScope

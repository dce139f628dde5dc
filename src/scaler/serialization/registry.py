"""Maps tokens to definitions and back, without keeping the definitions alive."""

import sys
import threading
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

from scaler.serialization.context import Token

MIN_STRONG_REFERENCES = 256  # with fewer, looking for unused ones is not worth a pass
MAX_USED_NAMES = 100_000

_ANCHOR_NAME = "__scaler_anchor__"
_WORKER_MARK = "~"


class _Anchor:
    """A dictionary has no weak references, so an anonymous namespace holds this object, which does."""

    def __init__(self, namespace: dict[str, Any]) -> None:
        self.namespace = namespace


class _StrongReference:
    """Has the interface of `weakref.ref`, for an object that does not support weak references."""

    def __init__(self, obj: object) -> None:
        self.obj = obj

    def __call__(self) -> object:
        return self.obj

    def is_last_reference(self) -> bool:
        return sys.getrefcount(self.obj) <= 2  # the attribute, and the argument


class Registry:
    """The definitions of one program. `worker_id` makes the tokens that a worker process creates unique."""

    def __init__(self, worker_id: str = "") -> None:
        self.is_in_worker = bool(worker_id)
        # What a client last sent, or a worker last installed, for each slot of a definition.
        self.slot_states: dict[Token, dict[str, Any]] = {}
        self._suffix = worker_id and _WORKER_MARK + worker_id
        self._references: dict[Token, Callable[[], Any]] = {}
        self._tokens: dict[int, Token] = {}  # by the id of the definition
        self._used_names: set[str] = set()
        self._token_count = 0
        self._strong_tokens: set[Token] = set()
        self._strong_limit = MIN_STRONG_REFERENCES
        self._lock = threading.RLock()

    def get_token(self, definition: object) -> Token | None:
        return self._tokens.get(id(definition))

    def get_definition(self, token: Token) -> Any:
        """Return the definition of `token`, or None."""
        definition = (reference := self._references.get(token)) and reference()
        return definition.namespace if type(definition) is _Anchor else definition

    def register(self, definition: object, name: str) -> Token:
        """Return the token of `definition`. A new token is `name`, with a number if `name` has been used before."""
        if token := self._tokens.get(id(definition)):
            return token
        with self._lock:
            if token := self._tokens.get(id(definition)):
                return token
            self._token_count += 1
            is_first = name not in self._used_names and len(self._used_names) < MAX_USED_NAMES
            if is_first:
                self._used_names.add(name)
            token = (name if is_first else f"{name}#{self._token_count}") + self._suffix
            self.bind(token, definition)
            return token

    def bind(self, token: Token, definition: Any) -> None:
        """Make `token` name `definition`. Of several tokens of one definition, the client's is its canonical one."""
        with self._lock:
            if (previous := self.get_definition(token)) is not None and previous is not definition:
                self.unbind_token(token, id(previous))
            self._references[token] = self._create_reference(token, definition)
            if is_client_token(token) or id(definition) not in self._tokens:
                self._tokens[id(definition)] = token
            if len(self._strong_tokens) > self._strong_limit:
                self._drop_unused()

    def inherit(self, parent: Registry) -> None:
        """Copy the definitions and the slot states of `parent`."""
        for token in parent.list_tokens():
            if (definition := parent.get_definition(token)) is not None:
                self.bind(token, definition)
        self.slot_states = {token: dict(states) for token, states in parent.slot_states.items()}

    def list_tokens(self) -> list[Token]:
        return list(self._references)

    def _create_reference(self, token: Token, definition: Any) -> Callable[[], Any]:
        target = definition
        if type(definition) is dict:
            target = definition.get(_ANCHOR_NAME)
            if target is None or target.namespace is not definition:
                target = definition[_ANCHOR_NAME] = _Anchor(definition)
        try:
            return weakref.ref(target, partial(_on_collected, weakref.ref(self), token, id(definition)))
        except TypeError:
            self._strong_tokens.add(token)
            return _StrongReference(definition)

    def _drop_unused(self) -> None:
        for token in list(self._strong_tokens):
            reference = self._references[token]
            if isinstance(reference, _StrongReference) and reference.is_last_reference():
                self.unbind_token(token, id(reference()))
        self._strong_limit = MIN_STRONG_REFERENCES + 2 * len(self._strong_tokens)

    def unbind_token(self, token: Token, definition_id: int) -> None:
        self._references.pop(token, None)
        self._strong_tokens.discard(token)
        self.slot_states.pop(token, None)
        if self._tokens.get(definition_id) == token:
            del self._tokens[definition_id]


def is_client_token(token: Token) -> bool:
    """Return whether the program's own process created `token`, rather than a worker process."""
    return _WORKER_MARK not in token


def _on_collected(reference: weakref.ref[Registry], token: Token, definition_id: int, _: object) -> None:
    if registry := reference():
        registry.unbind_token(token, definition_id)

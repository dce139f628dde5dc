"""Checks whether the client's value of a slot is the one that importing its module creates.

A worker then keeps its own object, which libraries may refer to, and which a preload hook may have filled.
"""

from types import ModuleType
from typing import Any, NamedTuple

from scaler.serialization import slots
from scaler.serialization.paths import list_definitions
from scaler.serialization.payloads import compute_digest
from scaler.serialization.pickler import SlotPickler
from scaler.serialization.random_streams import find_generators


class Baseline(NamedTuple):
    digest: bytes  # empty if the value cannot be pickled
    generators: list[Any]


class PreloadedBaselines:
    """The slots of preloaded modules as they were right after the import, before the hook changed them."""

    def __init__(self) -> None:
        self._owners: dict[int, tuple[object, dict[str, Baseline]]] = {}  # by id

    def record_module(self, module: ModuleType) -> None:
        for owner in [vars(module), *list_definitions(vars(module), module.__name__)]:
            names = [name for name in slots.list_slot_names(owner) if name != "__builtins__"]
            self._owners[id(owner)] = owner, {name: compute_baseline(owner, name) for name in names}

    def get_baseline(self, owner: object, name: str) -> Baseline | None:
        if id(owner) not in self._owners:
            return None
        return self._owners[id(owner)][1].get(name) or compute_baseline({}, name)


def compute_baseline(owner: object, name: str) -> Baseline:
    """Return the digest and generators of the slot `name` of `owner`, pickled as the client pickles it."""
    pickler = SlotPickler(is_read_only=True)
    try:
        digest = compute_digest(pickler.dump_slots([(owner, name)]))
    except Exception:
        return Baseline(b"", [])
    return Baseline(digest, find_generators(pickler.list_mutable_objects()))

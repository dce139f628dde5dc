"""Tracks a session's pinned objects through weak references, and collects what their release frees."""

from collections import deque
from collections.abc import Callable, Container
from typing import Any
from weakref import KeyedRef, ref

from scaler.client.core.records import ObjectPin
from scaler.protocol.values import Id, Stored, Value

type _PinReference = KeyedRef[tuple[Id, ref[ObjectPin]], ObjectPin]
"""Its key has the object's id, and keeps alive the reference that calls `on_collected`."""


class PinTable:
    def __init__(self, on_collected: Callable[[Any], object]) -> None:
        """`on_collected` is the callback of a weak reference to each pin, and so runs on any thread and at any point.

        It must be written in C, since an exception that a signal handler raises within such a callback is lost.
        """
        self.unannounced_values: dict[Id, Value] = {}  # the stored arguments of tasks that have not been sent
        self.stored_keys: dict[Id, str] = {}
        # The stored results by key, oldest first. Other threads may remove entries, without the session's lock.
        self.prefetch_candidates: dict[str, Stored] = {}
        self.dropped_ids: list[Id] = []
        self._references: dict[Id, _PinReference] = {}
        self._collected_references: deque[_PinReference] = deque()
        self._on_collected = on_collected
        self._discarded_objects: list[Stored] = []
        self._released_keys: list[str] = []

    def add_pin(self, id: Id, pin: ObjectPin) -> ObjectPin:
        """Track `pin` as the pin of the object `id`, and return it."""
        # Callbacks run newest first, so the collection is recorded before `on_collected` is called.
        self._references[id] = KeyedRef(pin, self._collected_references.append, (id, ref(pin, self._on_collected)))
        if isinstance(stored := pin.value.data, Stored):
            self.stored_keys[id] = stored.key
            if pin.is_result:
                self.prefetch_candidates[stored.key] = stored
        return pin

    def get_pin(self, id: Id) -> ObjectPin | None:
        reference = self._references.get(id)
        return reference() if reference else None

    def get_live_pins(self) -> dict[Id, ObjectPin]:
        return {id: pin for id, reference in self._references.items() if (pin := reference())}

    def release_pin(self, id: Id) -> None:
        """Stop keeping the object `id`: drop it in the scheduler, or discard it if it was never announced."""
        if key := self.stored_keys.pop(id, None):
            self._released_keys.append(key)
            self.prefetch_candidates.pop(key, None)
        self._references.pop(id, None)
        if (value := self.unannounced_values.pop(id, None)) is None:
            self.dropped_ids.append(id)
        elif isinstance(value.data, Stored):
            self._discarded_objects.append(value.data)

    def release_collected_pins(self) -> None:
        while self._collected_references:
            id, _ = self._collected_references.popleft().key
            if id in self._references and self.get_pin(id) is None:
                self.release_pin(id)

    def release_all_pins(self) -> None:
        for id in list(self._references):
            self.release_pin(id)

    def take_dropped_ids(self, pending_ids: Container[Id]) -> list[Id]:
        """Return the ids to send in a `ReleaseObjects`, omitting those that are pinned or in `pending_ids`."""
        dropped_ids, self.dropped_ids = self.dropped_ids, []
        return [id for id in dropped_ids if id not in self._references and id not in pending_ids]

    def take_garbage(self) -> tuple[list[Stored], list[str]]:
        """Return the unannounced objects that the client must delete, and the keys of its unneeded cached copies."""
        garbage = self._discarded_objects, self._released_keys
        self._discarded_objects, self._released_keys = [], []
        return garbage

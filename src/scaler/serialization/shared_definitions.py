"""Gives each client its own slots in the modules that a worker has preloaded, although the modules exist once."""

from collections.abc import Iterable
from typing import Any

from scaler.serialization import slots

type _Slots = dict[str, Any]


class SharedDefinitions:
    """One client's values of the slots of `definitions`. Objects that are modified in place stay shared."""

    def __init__(self, module_names: Iterable[str] = (), definitions: Iterable[object] = ()) -> None:
        self.module_names = frozenset(module_names)
        # By id: the definition, with the worker's values while the client is active, and else with the client's.
        self._inactive_slots: dict[int, tuple[object, _Slots]] = {}
        for definition in definitions:
            self.track(definition)

    def track(self, definition: object) -> None:
        """Include `definition`, before the client writes any of its slots."""
        if id(definition) not in self._inactive_slots:
            self._inactive_slots[id(definition)] = definition, _read_slots(definition)

    def swap(self) -> None:
        """Exchange the client's values with the worker's."""
        for key, (definition, values) in self._inactive_slots.items():
            present = _read_slots(definition)
            for name in present.keys() | values.keys():
                if (value := values.get(name, slots.ABSENT)) is not present.get(name, slots.ABSENT):
                    slots.write_slot(definition, name, value)
            self._inactive_slots[key] = definition, present


def _read_slots(definition: object) -> _Slots:
    return {name: slots.read_slot(definition, name) for name in slots.list_slot_names(definition)}

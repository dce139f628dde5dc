"""Pickles slots, and records what is needed to detect later changes."""

from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType, SimpleNamespace
from typing import Any

from scaler.serialization import slots
from scaler.serialization.context import Key
from scaler.serialization.exceptions import describe_exception
from scaler.serialization.modules import ModuleKind, get_module_kind
from scaler.serialization.paths import unwrap
from scaler.serialization.payloads import Payload, compute_digest
from scaler.serialization.pickler import SlotPickler
from scaler.serialization.random_streams import find_generators
from scaler.serialization.reachability import Dependencies
from scaler.serialization.references import HandleCollector
from scaler.serialization.snapshot import Mutability, Snapshot, get_mutability, is_transparent_builtin

# Class attributes that dataclasses, attrs, pydantic and SQLAlchemy compute from the class statement.
_GENERATED_PREFIXES = (
    "__dataclass_",
    "__attrs_",
    "__pydantic_",
    "__private_attributes__",
    "_sa_",
    "__annotations_cache__",
    "_fields_",
)

type Slot = tuple[Key, Any]
"""The key of a slot, and the definition that has it."""


@dataclass(eq=False)
class SlotRecord:
    """The pickle of one slot, or of several that share an object."""

    slots: list[Slot]
    snapshot: Snapshot | None  # None if a value can change invisibly, so that only pickling it again shows a change
    value_ids: list[int]  # 0 for a value whose identity does not matter
    is_generated: bool
    payload: Payload = b""
    digest: bytes = b""
    error: str = ""
    dependencies: Dependencies = field(default_factory=dict)
    handles: tuple[Any, ...] = ()
    mutable_objects: dict[int, tuple[int, Any]] = field(default_factory=dict)
    generators: list[Any] = field(default_factory=list)
    runs_user_code: bool = False


def record_slots(slot_list: list[Slot], adopt: Callable[[Any], Any], *, is_self_contained: bool) -> SlotRecord:
    """Pickle the values of `slot_list` together.

    A failure is recorded in `error`. `adopt` and `is_self_contained` configure the pickler.
    """
    owners_and_names = [(owner, name) for (_, name), owner in slot_list]
    values = [None if type(owner) is FunctionType else slots.read_slot(owner, name) for owner, name in owners_and_names]
    value_ids = [
        0 if _is_constant(value) or name == "_value2member_map_" else id(value)
        for value, (_, name) in zip(values, owners_and_names, strict=True)
    ]
    is_generated = len(slot_list) == 1 and _is_generated(*owners_and_names[0], values[0])
    pickler = SlotPickler(is_self_contained=is_self_contained)
    record = SlotRecord(slot_list, snapshot := Snapshot(), value_ids, is_generated)
    for owner, name in owners_and_names:
        slots.watch_slot(snapshot, owner, name)
    try:
        with HandleCollector(adopt) as collector:
            record.payload = pickler.dump_slots(owners_and_names)
    except Exception as error:
        record.error = describe_exception(error)
        snapshot.seal()
        return record
    record.digest = compute_digest(record.payload)
    record.dependencies, record.handles = pickler.dependencies, collector.take_handles()
    mutable_objects = pickler.find_mutable_objects()
    objects = [obj for _, obj in mutable_objects.values()]
    record.runs_user_code = bool(record.dependencies) and not all(map(is_transparent_builtin, set(map(type, objects))))
    snapshot.extend(pickler.snapshot)
    # Nothing modifies a function's annotations or a generated value in place, so only the slot itself is watched.
    is_fixed = is_generated or (type(owners_and_names[0][0]) is FunctionType and slot_list[0][0][1] == slots.CODE_SLOT)
    if not is_fixed:
        record.mutable_objects = mutable_objects
        record.generators = find_generators(objects) and find_generators(pickler.list_mutable_objects())
    record.snapshot = snapshot.seal() if is_fixed or snapshot.watch_objects(objects) else None
    return record


def has_items(value: object) -> bool:
    """Return whether the items of an unpicklable `value` can be sent one by one."""
    cls = type(value)
    return cls is dict or cls is SimpleNamespace or (bool(cls.__dictoffset__) and not _is_library_type(cls))


def _is_generated(owner: Any, name: str, value: object) -> bool:
    """Return whether a library computed `value`, the slot `name` of `owner`, from a definition.

    A copy would not be part of its structures.
    """
    cls = type(value)
    if isinstance(owner, type) and name.startswith(_GENERATED_PREFIXES):
        return True
    if is_transparent_builtin(cls) or _is_constant(value) or not _is_library_type(cls):
        return False
    if isinstance(owner, type) and (hasattr(cls, "__get__") or name.startswith("__")):
        return cls.__module__ != "functools"
    wrapped = unwrap(value)  # as by `numba.njit`
    return type(wrapped) is FunctionType and wrapped.__name__ == name


def _is_constant(value: object) -> bool:
    return get_mutability(type(value)) is Mutability.CONSTANT


def _is_library_type(cls: type) -> bool:
    return get_module_kind(str(cls.__module__)) is ModuleKind.LIBRARY

"""A snapshot is current exactly while its objects would pickle as before."""

import pickle
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace

import numpy
import pytest
from hypothesis import given
from hypothesis import strategies as st

from scaler.serialization.pickler import Pickler
from scaler.serialization.snapshot import Snapshot


class Record:
    pass


def take_snapshot(obj):
    pickler, snapshot = Pickler(), Snapshot()
    pickler.dump_payload(obj)
    return snapshot.seal() if snapshot.watch_objects(pickler.list_mutable_objects()) else None


def move_last_item(state):
    state["second"].insert(0, state["first"].pop())


def rename_key(state):
    state["mapping"]["b"] = state["mapping"].pop("a")


def rename_attribute(state):
    state["record"].price = vars(state["record"]).pop("rate")


CHANGES = [
    move_last_item,
    rename_key,
    rename_attribute,
    lambda state: state["first"].__setitem__(0, 1.0),
    lambda state: state["empty"].update(a=1),
    lambda state: state["members"].add(2),
    lambda state: state["queue"].rotate(),
    lambda state: state["ordered"].move_to_end("a"),
    lambda state: state["groups"]["a"].append(1),
    lambda state: setattr(state["namespace"], "rate", 1),
    lambda state: state["nested"][0][0].append(1),
]


@given(st.lists(st.sampled_from(CHANGES), max_size=3, unique=True))
def test_every_change_is_detected(changes):
    record = Record()
    record.rate = 1
    state = {
        "first": [1, 2],
        "second": [3],
        "mapping": {"a": 1},
        "empty": {},
        "members": {1},
        "queue": deque([1, 2]),
        "ordered": OrderedDict(a=1, b=2),
        "groups": defaultdict(list),
        "namespace": SimpleNamespace(),
        "nested": (([],),),
        "record": record,
    }
    snapshot, pickled = take_snapshot(state), pickle.dumps(state)
    for change in changes:
        change(state)
    assert snapshot.is_current() == (pickle.dumps(state) == pickled) == (not changes)


@pytest.mark.parametrize("value", [numpy.zeros(2), bytearray(2), iter([1]), numpy.random.default_rng()])
def test_an_object_that_can_change_invisibly_has_no_snapshot(value):
    assert take_snapshot({"value": [value]}) is None

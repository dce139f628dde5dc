import tracemalloc

import numpy
import pandas
import pyarrow
import pytest

from scaler.serialization.payloads import join_chunks, load
from scaler.serialization.self_contained import dump_self_contained

ROW_COUNT = 100_000
NUMBERS = numpy.arange(ROW_COUNT)
TABLE = pyarrow.table(
    {
        "number": pyarrow.array(NUMBERS, mask=NUMBERS % 7 == 0),
        "text": pyarrow.array(NUMBERS).cast(pyarrow.string()),
        "kind": pyarrow.array(NUMBERS % 3).dictionary_encode(),
        "pairs": pyarrow.ListArray.from_arrays(numpy.arange(ROW_COUNT + 1) * 2, numpy.arange(2 * ROW_COUNT)),
    }
)
FRAME = TABLE.drop(["pairs"]).to_pandas().assign(time=NUMBERS.astype("M8[s]"), nullable=pandas.array(NUMBERS, "Int64"))
DATA = {"table": TABLE, "frame": FRAME, "frame on Arrow": TABLE.to_pandas(types_mapper=pandas.ArrowDtype)}

each_table_type = pytest.mark.parametrize("data", DATA.values(), ids=DATA)


def measure_allocation(function):
    """Return the result of `function`, and the bytes that it allocated in Python, NumPy and Arrow."""
    before = pyarrow.total_allocated_bytes()
    tracemalloc.start()
    try:
        return function(), tracemalloc.get_traced_memory()[1] + pyarrow.total_allocated_bytes() - before
    finally:
        tracemalloc.stop()


@each_table_type
def test_serialization_does_not_copy_columns(data):
    (payload, _), sending_bytes = measure_allocation(lambda: dump_self_contained(data))
    stored = memoryview(bytearray(join_chunks(payload)))
    loaded, loading_bytes = measure_allocation(lambda: load(stored))
    assert loaded.equals(data)
    assert max(sending_bytes, loading_bytes) < len(stored) / 10


@each_table_type
def test_a_slice_is_serialized_without_its_base(client, data):
    row_slice = data[1003:1103]
    reference = client.send_object(row_slice)
    assert reference.size < 20_000
    assert client.submit(lambda value: value, reference).result().equals(row_slice)


def test_a_task_may_change_its_own_copy_of_a_frame(client):
    def modify_frame(frame):
        frame.loc[:, "number"] += 1
        frame.loc[1, "text"] = "changed"
        return frame.number[1], frame.text[1]

    reference = client.send_object(FRAME)
    assert client.map(modify_frame, [reference] * 4) == [(2, "changed")] * 4

"""Reducers for Arrow columns, in the two cases in which pickle alone would send or copy too much."""

import copyreg
import sys
from typing import Any

MIN_COMPACTED_BYTES = 2048  # computing a slice's own size costs more than sending this much


def is_column_type(cls: type) -> bool:
    if not (pyarrow := sys.modules.get("pyarrow")) or not str(cls.__module__).startswith(("pyarrow.", "pandas.")):
        return False
    arrays = sys.modules.get("pandas.arrays")
    return issubclass(cls, pyarrow.Array) or bool(arrays and issubclass(cls, arrays.ArrowExtensionArray))


def reduce_column(column: Any) -> Any:
    pyarrow = sys.modules["pyarrow"]
    if not isinstance(column, pyarrow.Array):
        # pandas copies every Arrow-backed column, in case it is a slice.
        return copyreg.__newobj__, (type(column),), {**vars(column), "_cache": {}}  # type: ignore[attr-defined]
    # A slice would be pickled with the whole array that it views. Tables are pickled as their arrays.
    if (buffer_bytes := column.get_total_buffer_size()) > MIN_COMPACTED_BYTES and 2 * column.nbytes < buffer_bytes:
        return pyarrow.concat_arrays([column]).__reduce__()
    return NotImplemented

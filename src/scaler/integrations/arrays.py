"""Inspects NumPy arrays without importing NumPy."""

import sys
from typing import Any


def is_numpy_array(value: object) -> bool:
    return (numpy := sys.modules.get("numpy")) is not None and isinstance(value, numpy.ndarray)


def get_memmap_mode(array: Any) -> str | None:
    """Return the mode of the `numpy.memmap` that `array` is, or is a view of. Return None if it maps no file."""
    while is_numpy_array(array):
        if isinstance(array, sys.modules["numpy"].memmap) and array.mode:
            return str(array.mode)
        array = array.base
    return None

"""Reducers for NumPy arrays and torch tensors. Their bytes are sent out of band, and are loaded writable."""

import os
import sys
from pickle import PickleBuffer
from types import SimpleNamespace
from typing import Any

from scaler.serialization import reconstructors
from scaler.serialization.library_adapter import list_backward_hooks

MAX_COPIED_MAPPING_BYTES = 64 * 2**20  # a larger read-only `numpy.memmap` among the globals is sent as its path

_INTEGER_TYPE_NAMES = {1: "uint8", 2: "int16", 4: "int32", 8: "int64"}  # by item size


def reduce_array(array: Any) -> Any:
    dtype = array.dtype
    if dtype.hasobject:
        return NotImplemented
    numpy = sys.modules["numpy"]
    if not array.nbytes:
        return numpy.ndarray, (array.shape, dtype)
    order = "F" if array.flags.fnc else "C"
    raw = array.ravel(order).view("u1")  # copies only an array that is not contiguous
    if not raw.flags.writeable:
        # pickle would make the loaded buffer read-only too. Nothing is written through this alias.
        interface = raw.__array_interface__ | {"data": (raw.__array_interface__["data"][0], False)}
        raw = numpy.asarray(SimpleNamespace(__array_interface__=interface, owner=raw))
    is_simple = dtype.kind in "biufcmM" and dtype.metadata is None and dtype.isbuiltin != 2
    return numpy.ndarray, (array.shape, dtype.str if is_simple else dtype, PickleBuffer(raw), 0, None, order)


def is_array_subclass(cls: type) -> bool:
    """Return whether `cls` derives from `ndarray`, and leaves its pickling, which omits attributes, to that."""
    array_type = getattr(sys.modules.get("numpy"), "ndarray", None)
    if array_type is None or not issubclass(cls, array_type) or cls.__module__.startswith("numpy"):
        return False
    return all(
        getattr(cls, name) is getattr(array_type, name) for name in ("__reduce_ex__", "__reduce__", "__setstate__")
    )


def reduce_array_subclass(array: Any) -> Any:
    factory, arguments, state = array.__reduce__()
    return factory, arguments, (state, getattr(array, "__dict__", {})), None, None, reconstructors.write_array


def reduce_mapped_global(array: Any) -> Any:
    """Reduce `array`, if it is a large, whole, read-only `numpy.memmap`, to its path, so that no submit reads it."""
    is_whole_file = type(array.base).__name__ == "mmap" and array.filename
    if array.mode != "r" or not is_whole_file or array.nbytes <= MAX_COPIED_MAPPING_BYTES:
        return NotImplemented
    status = os.stat(array.filename)
    layout = {
        "dtype": array.dtype,
        "offset": array.offset,
        "shape": array.shape,
        "order": "F" if array.flags.fnc else "C",
    }
    return reconstructors.open_mapped_array, (os.fspath(array.filename), status.st_size, int(status.st_mtime), layout)


def reduce_tensor(tensor: Any) -> Any:
    """Reduce a dense CPU tensor to its own elements and gradient. torch would copy the whole storage, twice."""
    torch = sys.modules["torch"]
    is_dense = tensor.layout is torch.strided and not tensor.is_quantized and not tensor.is_nested
    if not (is_dense and tensor.is_cpu and "numpy" in sys.modules):
        return NotImplemented
    values = tensor.detach().resolve_conj().resolve_neg()
    if type_name := _INTEGER_TYPE_NAMES.get(values.element_size()):  # NumPy lacks some of torch's types
        values = values.view(getattr(torch, type_name))
    # `numpy()` would make the storage of the client's own tensor non-resizable.
    array = sys.modules["numpy"].from_dlpack(values)
    arguments = array, tensor.dtype, type(tensor) is torch.nn.Parameter, tensor.requires_grad
    hooks = list_backward_hooks(tensor)
    state = vars(tensor), tensor.grad if tensor.is_leaf else None, hooks
    if not state[0] and state[1] is None and not hooks:
        return reconstructors.create_tensor, arguments
    return reconstructors.create_tensor, arguments, state, None, None, reconstructors.write_tensor

"""The state of this process's CUDA context, whichever library created it."""

import ctypes
import os

_DRIVER_NAME = "libcuda.so.1"
# The driver reports these for every further call in the process, such as 700 for an illegal address.
_STICKY_ERRORS = frozenset({214, 700, 702, 710, 714, 715, 716, 717, 718, 719})


def has_gpu_context() -> bool:
    """Return whether the calling thread has a CUDA context, which holds GPU memory until the process exits."""
    driver, context = _get_loaded_driver(), ctypes.c_void_p()
    return driver is not None and driver.cuCtxGetCurrent(ctypes.byref(context)) == 0 and bool(context.value)


def is_gpu_context_broken() -> bool:
    """Wait for the GPU's pending work, and return whether an error has made its context unusable."""
    driver = _get_loaded_driver()
    return driver is not None and driver.cuCtxSynchronize() in _STICKY_ERRORS


def _get_loaded_driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL(_DRIVER_NAME, os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return None

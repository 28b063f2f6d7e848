"""Finding the EGL device of this process's GPU. EGL lists every GPU, in its own order, whatever CUDA is shown."""

import ctypes
from typing import Any

_EGL_CUDA_DEVICE_NV = 0x323A
# The C type of `eglQueryDeviceAttribEXT(device, attribute, &value)`, which returns whether it succeeded.
_QueryDeviceAttribute = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_ssize_t))


def cuda_ordinals() -> list[int | None]:
    """Return, for each EGL device, its number among the CUDA devices that this process can see, or None."""
    from mujoco.egl import egl_ext

    query_address = egl_ext.eglGetProcAddress("eglQueryDeviceAttribEXT")
    ordinals = [_cuda_ordinal(device, query_address) for device in egl_ext.eglQueryDevicesEXT()]
    # A device without the attribute leaves an error behind. Clear it, or the next call would be blamed for it.
    egl_ext.eglGetError()
    return ordinals


def _cuda_ordinal(device: Any, query_address: Any) -> int | None:
    if not query_address:
        return None
    query = _QueryDeviceAttribute(query_address)
    ordinal = ctypes.c_ssize_t()
    succeeded = query(ctypes.cast(device, ctypes.c_void_p), _EGL_CUDA_DEVICE_NV, ctypes.byref(ordinal))
    return ordinal.value if succeeded else None


def own_device() -> int | None:
    """Return the EGL device of the first visible GPU, on which a rank trains. None means that EGL does not know it."""
    ordinals = cuda_ordinals()
    return ordinals.index(0) if 0 in ordinals else None

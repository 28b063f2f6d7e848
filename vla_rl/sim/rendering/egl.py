"""Finding the EGL device of this process's GPU. EGL lists every GPU, in its own order, whatever CUDA is shown."""

import ctypes
from typing import Any

_CUDA_DEVICE_NV = 0x323A


def cuda_ordinals() -> list[int | None]:
    """For each EGL device, its number among the CUDA devices that this process can see."""
    from mujoco.egl import egl_ext

    signature = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_ssize_t))
    address: Any = egl_ext.eglGetProcAddress("eglQueryDeviceAttribEXT")
    ordinals: list[int | None] = []
    for device in egl_ext.eglQueryDevicesEXT():
        ordinal = ctypes.c_ssize_t()
        known = address and signature(address)(
            ctypes.cast(device, ctypes.c_void_p), _CUDA_DEVICE_NV, ctypes.byref(ordinal)
        )
        ordinals.append(ordinal.value if known else None)
    egl_ext.eglGetError()  # a device without the attribute leaves an error, which the next call would be blamed for
    return ordinals


def own_device() -> int | None:
    """The first visible GPU is the one that a rank trains on. None where EGL knows of no CUDA device."""
    ordinals = cuda_ordinals()
    return ordinals.index(0) if 0 in ordinals else None

"""Finding the EGL device of this process's GPU. EGL lists every GPU, in its own order, whatever CUDA is shown."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

DEVICE_VARIABLE = "MUJOCO_EGL_DEVICE_ID"

_EGL_EXTENSIONS = 0x3055
_EGL_CUDA_DEVICE_NV = 0x323A
# The C type of `eglQueryDeviceAttribEXT(device, attribute, &value)`, which returns whether it succeeded.
_QueryDeviceAttribute = ctypes.CFUNCTYPE(ctypes.c_uint, ctypes.c_void_p, ctypes.c_int, ctypes.POINTER(ctypes.c_ssize_t))
# And that of `eglQueryDeviceStringEXT(device, name)`.
_QueryDeviceString = ctypes.CFUNCTYPE(ctypes.c_char_p, ctypes.c_void_p, ctypes.c_int)


class EglDevice(NamedTuple):
    is_nvidia: bool
    cuda_ordinal: int | None  # its number among the CUDA devices that this process can see


class DeviceChoice(NamedTuple):
    device: str | None  # the value for `MUJOCO_EGL_DEVICE_ID`. None leaves the choice to MuJoCo
    warning: str | None = None  # set if it may not be the GPU that this process was given


def list_devices() -> list[EglDevice]:
    from mujoco.egl import egl_ext

    attribute_query = egl_ext.eglGetProcAddress("eglQueryDeviceAttribEXT")
    string_query = egl_ext.eglGetProcAddress("eglQueryDeviceStringEXT")
    handles = [ctypes.cast(device, ctypes.c_void_p) for device in egl_ext.eglQueryDevicesEXT()]
    devices = [
        EglDevice(_is_nvidia(handle, string_query), _cuda_ordinal(handle, attribute_query)) for handle in handles
    ]
    # A device without the attribute leaves an error behind. Clear it, or the next call would be blamed for it.
    egl_ext.eglGetError()
    return devices


def _is_nvidia(device: ctypes.c_void_p, query_address: Any) -> bool:
    if not query_address:
        return False
    extensions = _QueryDeviceString(query_address)(device, _EGL_EXTENSIONS) or b""
    return b"EGL_NV_device_cuda" in extensions


def _cuda_ordinal(device: ctypes.c_void_p, query_address: Any) -> int | None:
    if not query_address:
        return None
    query = _QueryDeviceAttribute(query_address)
    ordinal = ctypes.c_ssize_t()
    succeeded = query(device, _EGL_CUDA_DEVICE_NV, ctypes.byref(ordinal))
    return ordinal.value if succeeded else None


def choose_device() -> DeviceChoice:
    """Choose the EGL device that the user names, or else that of the first visible GPU, on which a rank trains."""
    devices = list_devices()
    ordinals = [device.cuda_ordinal for device in devices]
    own_device = str(ordinals.index(0)) if 0 in ordinals else None
    assigned_gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "").partition(",")[0].strip()

    named_device = os.environ.get(DEVICE_VARIABLE)
    if named_device is not None:
        if assigned_gpu and own_device not in (None, named_device):
            return DeviceChoice(
                named_device,
                f"{DEVICE_VARIABLE}={named_device} makes every rank of a node render on that one GPU. "
                "Unset it, and each renders on its own.",
            )
        return DeviceChoice(named_device)
    if own_device is not None or assigned_gpu in ("", "-1"):
        return DeviceChoice(own_device)
    return _guess_device(devices, assigned_gpu)


def _guess_device(devices: list[EglDevice], assigned_gpu: str) -> DeviceChoice:
    """Go by position, which at least spreads the ranks over the GPUs. MuJoCo would put them all on the first."""
    gpus = [str(index) for index, device in enumerate(devices) if device.is_nvidia]
    if not gpus:
        return DeviceChoice(None)
    if len(gpus) == 1 and assigned_gpu == "0":
        return DeviceChoice(gpus[0])

    if assigned_gpu.isdecimal() and len(gpus) > 1:
        device = gpus[int(assigned_gpu) % len(gpus)]
        outcome = "ranks are spread over the GPUs by number, and may render on each other's"
    else:  # a UUID, as MIG has, says nothing of the position
        device = gpus[0]
        outcome = "all such ranks render on the first GPU"
    return DeviceChoice(
        device,
        f"No EGL device matches a rank's GPU, so {outcome}. Check that NVIDIA's EGL library is of the driver's "
        "version; in a container, set NVIDIA_DRIVER_CAPABILITIES=all.",
    )


@contextmanager
def device_variable(value: str | None) -> Iterator[None]:
    """Set `MUJOCO_EGL_DEVICE_ID` inside the block, or with None hide it."""
    previous = os.environ.pop(DEVICE_VARIABLE, None)
    if value is not None:
        os.environ[DEVICE_VARIABLE] = value
    try:
        yield
    finally:
        os.environ.pop(DEVICE_VARIABLE, None)
        if previous is not None:
            os.environ[DEVICE_VARIABLE] = previous

"""What the operating system shows of NVIDIA's driver, whether or not torch or OpenGL can use it."""

import re
from pathlib import Path

_CONTROL_DEVICE = Path("/dev/nvidiactl")
_DRIVER_VERSION_FILE = Path("/proc/driver/nvidia/version")


def has_nvidia_gpu() -> bool:
    return _CONTROL_DEVICE.exists()


def driver_version() -> str | None:
    """Return the kernel driver's version, such as 570.86.15. A container sees it even if it was given no GPU."""
    try:
        text = _DRIVER_VERSION_FILE.read_text()
    except OSError:
        return None
    version = re.search(r"\b\d{3,}(\.\d+)+", text)
    return version[0] if version else None

"""Which GPU torch gives this process, or why it gives none."""

import os
import socket
from typing import NamedTuple

import torch

from vla_rl.runtime import nvidia

_OLDEST_DRIVERS = {12: 525, 13: 580}  # for each major version of CUDA


class CudaSupport(NamedTuple):
    node: str
    gpu: str | None  # the name of the first that the process can use
    has_nvidia_gpu: bool  # whether the machine has one, usable or not
    problem: str | None  # without a usable GPU, the cause and its fix


def probe_cuda() -> CudaSupport:
    node = socket.gethostname()
    if torch.cuda.is_available():
        return CudaSupport(node, torch.cuda.get_device_name(0), has_nvidia_gpu=True, problem=None)
    return CudaSupport(node, None, nvidia.has_nvidia_gpu(), explain_missing_gpu())


def explain_missing_gpu() -> str:
    """Return the likeliest reason that torch finds no GPU, and its fix."""
    driver = nvidia.driver_version()
    if not nvidia.has_nvidia_gpu():
        if driver:
            return (
                f"NVIDIA's driver {driver} is loaded, but no GPU is visible here. Start the container with "
                "`--gpus all`, or ask the scheduler for a GPU."
            )
        return "No NVIDIA GPU was found. Use a machine that has one; in a container, add `--gpus all`."

    cuda = torch.version.cuda
    if cuda is None:
        return f"There is an NVIDIA GPU, but torch {torch.__version__} was built without CUDA. Install a CUDA build."
    oldest_driver = _OLDEST_DRIVERS.get(_major(cuda), 0)
    if driver and _major(driver) < oldest_driver:
        return (
            f"There is an NVIDIA GPU, but torch is built for CUDA {cuda}, which needs driver {oldest_driver} or newer, "
            f"and the driver is {driver}. Update it, or install a build of torch for the CUDA version that "
            "`nvidia-smi` shows."
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None:
        return (
            f"There is an NVIDIA GPU, but CUDA finds none with CUDA_VISIBLE_DEVICES='{visible}'. Unset or correct it."
        )
    return (
        f"There is an NVIDIA GPU, but torch's CUDA {cuda} cannot use it. Check that `nvidia-smi` works and shows that "
        "version or a newer one. In a container, NVIDIA_DRIVER_CAPABILITIES must include `compute`."
    )


def _major(version: str) -> int:
    return int(version.partition(".")[0])

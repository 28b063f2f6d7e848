"""Finding out which Vulkan device ManiSkill renders on."""

import os
from functools import cache
from importlib import import_module

from vla_rl.files import cache_dir
from vla_rl.runtime import nvidia
from vla_rl.sim.maniskill.installation import start_vulkan
from vla_rl.sim.rendering.info import RendererInfo
from vla_rl.sim.rendering.probe import ask_new_process, print_answer


def probe_vulkan() -> RendererInfo:
    backend, _, name = _find_device().partition(" ")
    if not backend:
        return RendererInfo("Vulkan, for which no driver works here")
    if backend == "cuda":
        return RendererInfo(f"Vulkan, {name} (hardware)")

    has_gpu = nvidia.has_nvidia_gpu()
    cause = "The simulators' machine has no NVIDIA GPU. Run them on one that has."
    if has_gpu:
        cause = (
            "Vulkan does not use the NVIDIA GPU. Install its Vulkan driver, and unset VK_ICD_FILENAMES. "
            "In a container, set NVIDIA_DRIVER_CAPABILITIES=all."
        )
    return RendererInfo("Vulkan (software, on the CPU)", cause, has_gpu)


@cache
def _find_device() -> str:
    """Return ManiSkill's backend and the device's name, or nothing. The driver must not stay loaded in this process."""
    environment = os.environ.copy()
    environment.setdefault("MESA_SHADER_CACHE_DIR", str(cache_dir()))
    return ask_new_process(__name__, environment).answer


def run_probe() -> None:
    sapien = import_module("sapien")
    backend = start_vulkan(sapien).backend
    print_answer(f"{backend} {sapien.Device(backend).name}")

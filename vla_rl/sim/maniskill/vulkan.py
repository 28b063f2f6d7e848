"""Finding out which Vulkan device ManiSkill renders on."""

import os
import subprocess
import sys
from functools import cache
from importlib import import_module

from vla_rl.files import cache_dir
from vla_rl.runtime import nvidia
from vla_rl.sim.maniskill.installation import start_vulkan
from vla_rl.sim.rendering.info import RendererInfo

_PROBE_SCRIPT = "from vla_rl.sim.maniskill.vulkan import run_probe; run_probe()"
_PROBE_PREFIX = "vla-rl probe: "  # tells the probe's answer from whatever a driver prints


def probe_vulkan() -> RendererInfo:
    backend, _, name = _ask_new_process().partition(" ")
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
def _ask_new_process() -> str:
    """Return ManiSkill's backend and the device's name, or nothing. The driver must not stay loaded in this process."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    environment.setdefault("MESA_SHADER_CACHE_DIR", str(cache_dir()))
    command = [sys.executable, "-P", "-c", _PROBE_SCRIPT]
    probe = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace")
    _, _, answer = probe.stdout.partition(_PROBE_PREFIX)
    return answer.partition("\n")[0]


def run_probe() -> None:
    sapien = import_module("sapien")
    backend = start_vulkan(sapien).backend
    sys.stdout.write(f"{_PROBE_PREFIX}{backend} {sapien.Device(backend).name}\n")
    sys.stdout.flush()

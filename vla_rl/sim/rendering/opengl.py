"""Choosing an OpenGL backend that works on this machine, and loading it."""

import os
import subprocess
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from vla_rl.errors import UserError
from vla_rl.files import cache_dir
from vla_rl.sim.rendering.egl import own_device

_CHOICE_VARIABLE = "VLA_RL_RENDERER"  # hands the choice down to worker processes, which then need not probe
_EGL_DEVICE_VARIABLE = "MUJOCO_EGL_DEVICE_ID"
_PROBE_SCRIPT = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 50).free()
context.free()
"""


@cache
def choose_backend() -> str:
    """Return `$MUJOCO_GL` if it is set, or else the fastest backend that works. This loads no OpenGL library."""
    os.environ.setdefault("MESA_SHADER_CACHE_DIR", str(cache_dir()))
    inherited = os.environ.get(_CHOICE_VARIABLE)
    if inherited:
        return inherited

    requested = os.environ.get("MUJOCO_GL", "").strip().lower()
    candidates = [requested] if requested else _platform_backends()
    for backend in candidates:
        if _backend_works(backend):
            return backend

    cause = "No renderer was found. Install"
    if requested:
        cause = f"MUJOCO_GL={requested} does not work here. Unset it, or install"
    raise UserError(
        f"{cause} Mesa: `apt-get install libosmesa6` (or `libegl1 libgl1-mesa-dri`) on Debian and Ubuntu, "
        "`dnf install mesa-libEGL mesa-dri-drivers` on Fedora."
    )


def _platform_backends() -> list[str]:
    """Return the backends that may work on this machine, the fastest first."""
    if sys.platform == "darwin":
        return ["cgl"]
    has_nvidia_gpu = Path("/dev/nvidiactl").exists()
    return ["egl", "osmesa"] if has_nvidia_gpu else ["osmesa", "egl"]


def _backend_works(backend: str) -> bool:
    """Try a backend in a process of its own, because PyOpenGL binds to one platform for good when it is imported."""
    environment = os.environ | {"MUJOCO_GL": backend}
    environment.pop("PYOPENGL_PLATFORM", None)
    probe = subprocess.run([sys.executable, "-c", _PROBE_SCRIPT], env=environment, capture_output=True)
    return probe.returncode == 0


def worker_environment() -> dict[str, str]:
    """Return the environment variables that give a worker process this process's backend."""
    return {_CHOICE_VARIABLE: choose_backend()}


def load_backend() -> Any:
    """Load OpenGL into this process, and return MuJoCo's module for the backend."""
    backend = choose_backend()
    os.environ["MUJOCO_GL"] = backend
    if backend in ("egl", "osmesa"):
        os.environ["PYOPENGL_PLATFORM"] = backend
    module_name = "glfw" if backend == "glx" else backend
    return import_module(f"mujoco.{module_name}")


def import_triton_first() -> None:
    """Import Triton, if it is installed, before Mesa is loaded.

    Importing it after Mesa crashes the process, and torch's optimizers import it lazily.
    """
    if find_spec("triton"):
        import_module("triton")


def create_gl_context(size: int) -> Any:
    """Return an OpenGL context for square images. With EGL it is on this process's GPU, unless the user names one."""
    backend = load_backend()
    device = None
    if choose_backend() == "egl" and _EGL_DEVICE_VARIABLE not in os.environ:
        device = own_device()
    if device is None:
        return backend.GLContext(size, size)

    os.environ[_EGL_DEVICE_VARIABLE] = str(device)
    try:
        return backend.GLContext(size, size)
    finally:
        # When robosuite is imported, it refuses a device number that is not in CUDA_VISIBLE_DEVICES.
        del os.environ[_EGL_DEVICE_VARIABLE]

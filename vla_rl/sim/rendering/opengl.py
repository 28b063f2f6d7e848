"""Choosing an OpenGL backend that works on this machine, and loading it."""

import json
import os
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any, NamedTuple

from vla_rl.errors import UserError
from vla_rl.files import cache_dir
from vla_rl.runtime import nvidia
from vla_rl.sim.rendering import egl
from vla_rl.sim.rendering.probe import ask_new_process, print_answer

_CHOICE_VARIABLE = "VLA_RL_RENDERER"  # hands the choice down to worker processes, which then need not probe
# Parts of the names that renderers on a CPU give themselves.
_SOFTWARE_NAMES = ("llvmpipe", "softpipe", "swrast", "swiftshader", "software", "mesa offscreen")


class ProbeResult(NamedTuple):
    gl_renderer: str | None  # OpenGL's name for what draws. None if the backend does not work
    warning: str | None = None  # of the choice of an EGL device
    error: str | None = None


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
        if try_backend(backend).gl_renderer is not None:
            return backend

    try_backend.cache_clear()  # a notebook's user may install Mesa and try again
    cause = "No renderer was found. Install"
    if requested:
        cause = f"MUJOCO_GL={requested} does not work here. Unset it, or install"
    raise UserError(
        f"{cause} Mesa: `apt-get install libosmesa6` (or `libegl1 libgl1-mesa-dri`) on Debian and Ubuntu, "
        "`dnf install mesa-libEGL mesa-dri-drivers` on Fedora. To do without OpenGL, set env.renderer=cpu, and "
        "eval.renderer=cpu if your recipe has that key."
    )


def _platform_backends() -> list[str]:
    """Return the backends that may work on this machine, the fastest first."""
    if sys.platform == "darwin":
        return ["cgl"]
    return ["egl", "osmesa"] if nvidia.has_nvidia_gpu() else ["osmesa", "egl"]


@cache
def try_backend(backend: str) -> ProbeResult:
    """Try a backend in a process of its own, because PyOpenGL binds to one platform for good when it is imported."""
    environment = os.environ | {"MUJOCO_GL": backend, _CHOICE_VARIABLE: backend}
    environment.pop("PYOPENGL_PLATFORM", None)
    probe = ask_new_process(__name__, environment)
    if probe.status == 0 and probe.answer:
        return ProbeResult(*json.loads(probe.answer))
    error_lines = probe.stderr.strip().splitlines() or [f"status {probe.status}"]
    return ProbeResult(None, error=error_lines[-1])


def run_probe() -> None:
    """Make a context as a worker would, and print a `ProbeResult`. This is the process that `try_backend` starts."""
    import mujoco

    backend = choose_backend()
    warning = None
    if backend == "egl":
        context = create_gl_context(8)
        warning = egl.choose_device().warning
    else:
        context = mujoco.GLContext(8, 8)
    context.make_current()
    mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 50).free()
    result = ProbeResult(current_renderer_name(), warning)
    context.free()
    print_answer(json.dumps(result))


def current_renderer_name() -> str:
    """Return OpenGL's name for what draws the current context."""
    gl = import_module("OpenGL.GL")
    name = gl.glGetString(gl.GL_RENDERER) or b"unnamed"
    return name.decode(errors="replace")


def is_software(gl_renderer: str) -> bool:
    return any(name in gl_renderer.lower() for name in _SOFTWARE_NAMES)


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
    if choose_backend() != "egl":
        return backend.GLContext(size, size)
    with egl.device_variable(egl.choose_device().device):
        return backend.GLContext(size, size)

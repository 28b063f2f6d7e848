"""Choosing an OpenGL backend that works on this machine, and drawing MuJoCo scenes with it."""

import atexit
import os
import subprocess
import sys
import weakref
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from vla_rl.errors import UserError
from vla_rl.files import cache_dir
from vla_rl.sim.rendering.egl import own_device

_CHECKED = "VLA_RL_RENDERER"  # hands the choice down to worker processes, which then need not probe
_EGL_DEVICE = "MUJOCO_EGL_DEVICE_ID"
_PROBE = """
import mujoco
context = mujoco.GLContext(8, 8)
context.make_current()
mujoco.MjrContext(mujoco.MjModel.from_xml_string("<mujoco/>"), 50).free()
context.free()
"""


@cache
def choose_backend() -> str:
    """`$MUJOCO_GL` if set, else the fastest backend that works. Loads no OpenGL library into this process."""
    os.environ.setdefault("MESA_SHADER_CACHE_DIR", str(cache_dir()))
    if checked := os.environ.get(_CHECKED):
        return checked
    named = os.environ.get("MUJOCO_GL", "").strip().lower()
    if named:
        candidates = [named]
    elif sys.platform == "darwin":
        candidates = ["cgl"]
    else:
        candidates = ["egl", "osmesa"] if Path("/dev/nvidiactl").exists() else ["osmesa", "egl"]
    for backend in candidates:
        # PyOpenGL binds to one platform for good when imported, so each candidate gets a process of its own.
        environment = {key: value for key, value in os.environ.items() if key != "PYOPENGL_PLATFORM"}
        probe = subprocess.run(
            [sys.executable, "-c", _PROBE], env=environment | {"MUJOCO_GL": backend}, capture_output=True
        )
        if probe.returncode == 0:
            return backend
    cause = f"MUJOCO_GL={named} does not work here. Unset it, or install" if named else "No renderer was found. Install"
    raise UserError(
        f"{cause} Mesa: `apt-get install libosmesa6` (or `libegl1 libgl1-mesa-dri`) on Debian and Ubuntu, "
        "`dnf install mesa-libEGL mesa-dri-drivers` on Fedora."
    )


def worker_environment() -> dict[str, str]:
    return {_CHECKED: choose_backend()}


def load_backend() -> Any:
    """Load OpenGL into this process. Returns MuJoCo's module for the backend."""
    backend = choose_backend()
    os.environ["MUJOCO_GL"] = backend
    if backend in ("egl", "osmesa"):
        os.environ["PYOPENGL_PLATFORM"] = backend
    return import_module(f"mujoco.{'glfw' if backend == 'glx' else backend}")


def import_triton_first() -> None:
    """Importing Triton after Mesa crashes the process, and torch's optimizers import it lazily."""
    if find_spec("triton"):
        import_module("triton")


def _new_context(size: int) -> Any:
    backend = load_backend()
    device = own_device() if choose_backend() == "egl" and _EGL_DEVICE not in os.environ else None
    if device is None:
        return backend.GLContext(size, size)
    os.environ[_EGL_DEVICE] = str(device)
    try:
        return backend.GLContext(size, size)
    finally:
        del os.environ[_EGL_DEVICE]  # robosuite refuses, when imported, a number that CUDA_VISIBLE_DEVICES lacks


class Renderer:
    """Draws one compiled model. Capturing a scene is cheap and separate from drawing it, which is not."""

    def __init__(self, model: Any, size: int) -> None:
        self._gl = _new_context(size)
        import mujoco

        self._mujoco, self._model, self._size = mujoco, model, size
        self._gl.make_current()
        model.vis.global_.offwidth = model.vis.global_.offheight = size
        self._context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._context)
        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self.options = mujoco.MjvOption()
        self.close = weakref.finalize(self, _free, self._gl, self._context)
        atexit.register(self.close)  # registered after MuJoCo's own hook, so it runs while EGL is still there

    def new_scene(self) -> Any:
        return self._mujoco.MjvScene(self._model, maxgeom=self._model.ngeom + self._model.nsite + 100)

    def capture(self, data: Any, camera: str, scene: Any) -> None:
        self._camera.fixedcamid = self._model.camera(camera).id
        everything = self._mujoco.mjtCatBit.mjCAT_ALL
        self._mujoco.mjv_updateScene(self._model, data, self.options, None, self._camera, everything, scene)

    def draw(self, scene: Any) -> np.ndarray:
        """The pixels in OpenGL's order, bottom row first."""
        viewport = self._mujoco.MjrRect(0, 0, self._size, self._size)
        pixels = np.empty((self._size, self._size, 3), np.uint8)
        self._gl.make_current()  # without it, the older of two renderers in a process draws wrong pixels
        self._mujoco.mjr_render(viewport, scene, self._context)
        self._mujoco.mjr_readPixels(pixels, None, viewport, self._context)
        return pixels


def _free(gl: Any, context: Any) -> None:
    gl.make_current()  # else the current context, perhaps another renderer's, loses its buffers
    context.free()
    gl.free()

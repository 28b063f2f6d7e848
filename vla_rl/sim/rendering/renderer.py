"""Drawing a MuJoCo model with OpenGL."""

import atexit
import weakref
from typing import Any

import mujoco
import numpy as np

from vla_rl.sim.rendering.opengl import create_gl_context


class Renderer:
    """Draws square images of one compiled model, in two steps.

    `capture` records what a camera sees in an `MjvScene`, which is cheap. `draw` turns that into pixels, which is not.
    """

    def __init__(self, model: Any, size: int) -> None:
        self._model = model
        self._size = size

        self._gl_context = create_gl_context(size)
        self._gl_context.make_current()
        model.vis.global_.offwidth = size
        model.vis.global_.offheight = size
        self._render_context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._render_context)

        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self.options = mujoco.MjvOption()

        self.close = weakref.finalize(self, _free_contexts, self._gl_context, self._render_context)
        atexit.register(self.close)  # registered after MuJoCo's own hook, so it runs while EGL is still there

    def new_capture(self) -> Any:
        """Return an empty `MjvScene` that is large enough for the model."""
        return mujoco.MjvScene(self._model, maxgeom=self._model.ngeom + self._model.nsite + 100)

    def capture(self, data: Any, camera: str, capture: Any) -> None:
        """Overwrite `capture` with what a camera sees of `data`."""
        self._camera.fixedcamid = self._model.camera(camera).id
        mujoco.mjv_updateScene(self._model, data, self.options, None, self._camera, mujoco.mjtCatBit.mjCAT_ALL, capture)

    def draw(self, capture: Any) -> np.ndarray:
        """Return uint8 [size, size, 3] in OpenGL's order, the bottom row first."""
        viewport = mujoco.MjrRect(0, 0, self._size, self._size)
        pixels = np.empty((self._size, self._size, 3), np.uint8)
        self._gl_context.make_current()  # without this, the older of two renderers in a process draws wrong pixels
        mujoco.mjr_render(viewport, capture, self._render_context)
        mujoco.mjr_readPixels(pixels, None, viewport, self._render_context)
        return pixels


def _free_contexts(gl_context: Any, render_context: Any) -> None:
    gl_context.make_current()  # or else the current context, perhaps another renderer's, loses its buffers
    render_context.free()
    gl_context.free()

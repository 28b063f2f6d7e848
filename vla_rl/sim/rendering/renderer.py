"""Drawing a MuJoCo model with OpenGL."""

import atexit
import weakref
from typing import Any

import mujoco
import numpy as np

from vla_rl.sim.rendering.opengl import create_gl_context


class Renderer:
    """Draws images of one compiled model, in two steps.

    `capture` records what a camera sees in an `MjvScene`, which is cheap. `draw` turns that into pixels, which is not.

    `size` is the side of a square, or (height, width). `fast` leaves out shadows, reflections and anti-aliasing.
    """

    def __init__(self, model: Any, size: int | tuple[int, int], fast: bool = False) -> None:
        self._model = model
        self._height, self._width = size if isinstance(size, tuple) else (size, size)
        self._fast = fast

        self._gl_context = create_gl_context(max(self._height, self._width))
        self._gl_context.make_current()
        model.vis.global_.offwidth = self._width
        model.vis.global_.offheight = self._height
        if fast:
            model.vis.quality.offsamples = 0
            model.vis.quality.shadowsize = 0
        self._render_context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._render_context)

        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self.options = mujoco.MjvOption()

        self.close = weakref.finalize(self, _free_contexts, self._gl_context, self._render_context)
        atexit.register(self.close)  # registered after MuJoCo's own hook, so it runs while EGL is still there

    def new_capture(self) -> Any:
        """Return an empty `MjvScene` that is large enough for the model."""
        capture = mujoco.MjvScene(self._model, maxgeom=self._model.ngeom + self._model.nsite + 100)
        if self._fast:
            capture.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
            capture.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        return capture

    def capture(self, data: Any, camera: str, capture: Any) -> None:
        """Overwrite `capture` with what a camera sees of `data`."""
        self._camera.fixedcamid = self._model.camera(camera).id
        mujoco.mjv_updateScene(self._model, data, self.options, None, self._camera, mujoco.mjtCatBit.mjCAT_ALL, capture)

    def draw(self, capture: Any) -> np.ndarray:
        """Return uint8 [height, width, 3] in OpenGL's order, the bottom row first."""
        viewport = mujoco.MjrRect(0, 0, self._width, self._height)
        pixels = np.empty((self._height, self._width, 3), np.uint8)
        self._gl_context.make_current()  # without this, the older of two renderers in a process draws wrong pixels
        mujoco.mjr_render(viewport, capture, self._render_context)
        mujoco.mjr_readPixels(pixels, None, viewport, self._render_context)
        return pixels


def _free_contexts(gl_context: Any, render_context: Any) -> None:
    gl_context.make_current()  # or else the current context, perhaps another renderer's, loses its buffers
    render_context.free()
    gl_context.free()

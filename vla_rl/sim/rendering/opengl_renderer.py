"""Drawing a MuJoCo model with OpenGL, by MuJoCo's own code."""

import atexit
import weakref
from contextlib import nullcontext
from typing import Any

import mujoco
import numpy as np

from vla_rl.sim.rendering.culling import Culler
from vla_rl.sim.rendering.opengl import create_gl_context, current_renderer_name, is_software
from vla_rl.sim.rendering.renderer import Renderer


class OpenGlRenderer(Renderer):
    def __init__(self, model: Any, size: int | tuple[int, int], fast: bool = False) -> None:
        super().__init__(model, size, fast)
        self._gl_context = create_gl_context(max(self._height, self._width))
        self._gl_context.make_current()
        model.vis.global_.offwidth = self._width
        model.vis.global_.offheight = self._height
        self._render_context = mujoco.MjrContext(model, mujoco.mjtFontScale.mjFONTSCALE_50)
        mujoco.mjr_setBuffer(mujoco.mjtFramebuffer.mjFB_OFFSCREEN, self._render_context)
        # Culling takes milliseconds, and a GPU is not expected to win them back.
        self._culler = Culler(model, self._height, self._width) if is_software(current_renderer_name()) else None

        self._free = weakref.finalize(self, _free_contexts, self._gl_context, self._render_context)
        atexit.register(self._free)  # registered after MuJoCo's own hook, so it runs while EGL is still there

    def draw(self, capture: Any) -> np.ndarray:
        with self._culler.culled(capture) if self._culler else nullcontext():
            return self.draw_everything(capture)

    def draw_everything(self, capture: Any) -> np.ndarray:
        """Return the same frame as `draw`, in the time that MuJoCo alone takes."""
        viewport = mujoco.MjrRect(0, 0, self._width, self._height)
        pixels = np.empty((self._height, self._width, 3), np.uint8)
        self._gl_context.make_current()  # without this, the older of two renderers in a process draws wrong pixels
        mujoco.mjr_render(viewport, capture, self._render_context)
        mujoco.mjr_readPixels(pixels, None, viewport, self._render_context)
        return pixels

    def close(self) -> None:
        self._free()


def _free_contexts(gl_context: Any, render_context: Any) -> None:
    gl_context.make_current()  # or else the current context, perhaps another renderer's, loses its buffers
    render_context.free()
    gl_context.free()

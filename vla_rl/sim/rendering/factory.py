"""Making the renderer that `env.renderer` names."""

from typing import Any

from vla_rl.config.fields import RendererName
from vla_rl.sim.rendering.opengl_renderer import OpenGlRenderer
from vla_rl.sim.rendering.renderer import Renderer


def create_renderer(name: RendererName, model: Any, size: int | tuple[int, int], fast: bool = False) -> Renderer:
    if name == "opengl":
        return OpenGlRenderer(model, size, fast)
    from vla_rl.sim.rendering.cpu.renderer import CpuRenderer  # importing numba takes a second

    return CpuRenderer(model, size, fast)

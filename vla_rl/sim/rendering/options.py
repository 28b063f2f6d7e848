"""The keys `env.renderer` and `env.render_quality`, which several simulators share."""

from typing import Literal

from pydantic import Field

from vla_rl.config.fields import RendererName
from vla_rl.config.options import Options


class RendererOptions(Options):
    renderer: RendererName = Field(
        "opengl", description="MuJoCo's suites: `cpu` needs no OpenGL, is faster than Mesa, and is not exact."
    )


class RenderQualityOptions(RendererOptions):
    render_quality: Literal["stock", "fast"] = Field(
        "stock", description="Meta-World, ALOHA: `fast` draws no shadows, reflections or anti-aliasing."
    )

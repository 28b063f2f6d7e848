"""The keys `env.renderer` and `env.render_quality`, which several simulators share."""

from typing import Literal, Self

from pydantic import Field, model_validator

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

    @model_validator(mode="after")
    def _cpu_draws_no_shadows(self) -> Self:
        if self.renderer == "cpu" and self.render_quality == "stock":
            raise ValueError("the renderer `cpu` cannot draw this suite's shadows. Add env.render_quality=fast.")
        return self

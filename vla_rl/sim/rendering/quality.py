"""The key `env.render_quality`, which several simulators share. Their own `options.py` inherits it."""

from typing import Literal

from pydantic import Field

from vla_rl.config.options import Options


class RenderQualityOptions(Options):
    render_quality: Literal["stock", "fast"] = Field(
        "stock", description="Meta-World, ALOHA: `fast` draws no shadows, reflections or anti-aliasing."
    )

"""The `env.*` keys of Meta-World's suites."""

from typing import Literal

from pydantic import Field

from vla_rl.sim.rendering.options import RenderQualityOptions


class MetaWorldOptions(RenderQualityOptions):
    scene_camera: Literal["corner2_moved", "corner", "corner2", "corner3", "topview", "behindGripper"] = Field(
        "corner2_moved", description="Meta-World: which camera `scene` is. Default: that of published policies."
    )

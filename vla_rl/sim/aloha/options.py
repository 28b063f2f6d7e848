"""The `env.*` keys of the ALOHA suite."""

from vla_rl.sim.rendering.options import RenderQualityOptions


class AlohaOptions(RenderQualityOptions):
    pass

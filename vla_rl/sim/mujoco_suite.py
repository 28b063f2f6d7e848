"""What the suites that MuJoCo simulates have in common: a choice of renderer."""

from dataclasses import dataclass, field
from functools import partial

from vla_rl.config.fields import RendererName
from vla_rl.sim.protocol import Suite
from vla_rl.sim.rendering.info import RendererInfo, RendererProbe


@dataclass(frozen=True)
class MujocoSuite(Suite):
    renderer: RendererName = field(default="opengl", kw_only=True)

    @property
    def uses_opengl(self) -> bool:  # type: ignore[override]
        return self.renderer == "opengl"

    def renderer_probe(self) -> RendererProbe:
        if self.uses_opengl:
            return super().renderer_probe()
        return partial(RendererInfo, "cpu, vla-rl's own rasteriser, whose frames are close to OpenGL's and not equal")


def without_opengl_environment(suite: Suite) -> dict[str, str]:
    """Return the variables for a worker that needs no OpenGL. Importing MuJoCo would load what `MUJOCO_GL` names."""
    suites = [suite.locate(task)[0] for task in range(len(suite.tasks))]
    needs_none = not suite.uses_opengl and all(isinstance(owner, MujocoSuite) for owner in suites)
    return {"MUJOCO_GL": "disable"} if needs_none else {}

"""Finds ManiSkill's suites. There is one for each robot."""

from vla_rl.errors import UserError
from vla_rl.sim.backend import SimulatorBackend
from vla_rl.sim.maniskill.options import ManiSkillOptions
from vla_rl.sim.maniskill.suite import CpuSuite, GpuSuite
from vla_rl.sim.maniskill.tasks import PANDA_SUITE, PANDA_WITH_WRIST_CAMERA, SETUPS
from vla_rl.sim.protocol import Suite


class ManiSkillBackend(SimulatorBackend):
    suites = tuple(SETUPS)
    options = ManiSkillOptions

    def load(self, name: str, options: ManiSkillOptions) -> Suite:
        if options.wrist_camera and name != PANDA_SUITE:
            raise UserError(f"env.wrist_camera applies to {PANDA_SUITE} alone, not to {name}. Unset it.")
        setup = PANDA_WITH_WRIST_CAMERA if options.wrist_camera else SETUPS[name]
        return GpuSuite(name, setup) if options.sim_backend == "gpu" else CpuSuite(name, setup)

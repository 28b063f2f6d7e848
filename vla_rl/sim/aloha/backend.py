"""Finds gym-aloha's suite."""

from importlib.util import find_spec

from vla_rl.errors import UserError
from vla_rl.sim.aloha.options import AlohaOptions
from vla_rl.sim.aloha.suite import ALOHA_ROBOT, AlohaSuite
from vla_rl.sim.backend import SimulatorBackend
from vla_rl.sim.protocol import Suite
from vla_rl.sim.robot import RobotSpec


class AlohaBackend(SimulatorBackend):
    suites = (AlohaSuite.name,)
    options = AlohaOptions

    def robot(self, name: str, options: AlohaOptions) -> RobotSpec:
        return ALOHA_ROBOT

    def load(self, name: str, options: AlohaOptions) -> Suite:
        for package in ("gym_aloha", "dm_control"):
            if find_spec(package) is None:
                raise UserError(f"{package} is not installed. Install it with: pip install 'vla-rl[aloha]'.")
        return AlohaSuite(options, renderer=options.renderer)

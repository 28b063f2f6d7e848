"""Finds Meta-World's suites: all of its tasks, and each group of difficulty."""

from vla_rl.sim.backend import SimulatorBackend
from vla_rl.sim.metaworld.options import MetaWorldOptions
from vla_rl.sim.metaworld.suite import SAWYER_ROBOT, SUITE_DIFFICULTIES, load_suite
from vla_rl.sim.protocol import Suite
from vla_rl.sim.robot import RobotSpec


class MetaWorldBackend(SimulatorBackend):
    suites = tuple(SUITE_DIFFICULTIES)
    options = MetaWorldOptions

    def robot(self, name: str, options: MetaWorldOptions) -> RobotSpec:
        return SAWYER_ROBOT

    def load(self, name: str, options: MetaWorldOptions) -> Suite:
        return load_suite(name, options)

"""Gives the suites their names, and brings the key `env.tolerance`."""

from pydantic import Field
from vla_rl.config.options import Options
from vla_rl.sim.backend import SimulatorBackend
from vla_rl.sim.protocol import Suite

from two_arms.pool import InProcessSuite
from two_arms.simulator import TwoArmsSuite


class TwoArmsOptions(Options):
    tolerance: float = Field(0.1, gt=0, description="How near to its target a hand must come, in metres.")


class TwoArmsBackend(SimulatorBackend):
    suites = (TwoArmsSuite.name, InProcessSuite.name)
    options = TwoArmsOptions

    def load(self, name: str, options: TwoArmsOptions) -> Suite:
        if name == InProcessSuite.name:
            return InProcessSuite(options.tolerance)
        return TwoArmsSuite(options.tolerance)

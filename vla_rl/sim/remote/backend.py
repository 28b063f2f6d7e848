"""Finds the suite `remote`."""

from vla_rl.sim.backend import SimulatorBackend
from vla_rl.sim.protocol import Suite
from vla_rl.sim.remote.options import RemoteOptions
from vla_rl.sim.robot import RobotSpec


class RemoteBackend(SimulatorBackend):
    suites = ("remote",)
    options = RemoteOptions
    real_robot = True

    def load(self, name: str, options: RemoteOptions) -> Suite:
        from vla_rl.sim.remote.suite import wait_for_suite  # other suites need not import the network code

        return wait_for_suite(name, options)

    def robot(self, name: str, options: RemoteOptions) -> RobotSpec | None:
        return None

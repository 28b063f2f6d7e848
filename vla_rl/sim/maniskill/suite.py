"""ManiSkill's tasks as suites: on the CPU in worker processes, or on the GPU as one batch."""

from pathlib import Path

from vla_rl.sim.maniskill.expert import expert_action
from vla_rl.sim.maniskill.installation import bridge_asset_folder
from vla_rl.sim.maniskill.simulator import ManiSkillSimulator
from vla_rl.sim.maniskill.tasks import PANDA_SUITE, Setup
from vla_rl.sim.protocol import Capabilities, Expert, Simulator, Suite

_BRIDGE_LAYOUTS = 24


class CpuSuite(Suite):
    uses_opengl = False

    def __init__(self, name: str, setup: Setup) -> None:
        self.name = name
        self.setup = setup
        self.robot = setup.robot
        self.tasks = setup.tasks
        self.init_states = _BRIDGE_LAYOUTS if setup.is_bridge else None

    @property
    def capabilities(self) -> Capabilities:
        """ManiSkill's saved states lack contacts and the controller's target, so they would not restore exactly."""
        return Capabilities(snapshot=False, expert=self.name == PANDA_SUITE)

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        self.asset_folder()
        return ManiSkillSimulator(self.setup, cameras, image_size)

    def expert(self) -> Expert:
        self.require_expert()
        return expert_action

    def asset_folder(self) -> Path | None:
        return bridge_asset_folder() if self.setup.is_bridge else None


class GpuSuite(CpuSuite):
    pass

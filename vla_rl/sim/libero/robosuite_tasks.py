"""robosuite's own tasks, with LIBERO's arm and controller. They need none of LIBERO's assets."""

from dataclasses import dataclass
from typing import Any

from vla_rl.sim.libero.base_suite import PandaSuite
from vla_rl.sim.libero.stock import ENV_OPTIONS, import_robosuite
from vla_rl.sim.protocol import Task
from vla_rl.sim.robot import LIBERO_ROBOT


@dataclass(frozen=True)
class RobosuiteSuite(PandaSuite):
    name = "robosuite"
    tasks = (
        Task("Lift", "pick up the red cube", 400),
        Task("Stack", "put the red cube on the green cube", 400),
        Task("PickPlaceCan", "put the can in its bin", 400),
    )

    def import_simulator(self) -> Any:
        return import_robosuite(self.renderer)

    def build(self, task: int) -> Any:
        robosuite = self.import_simulator()
        return robosuite.make(
            self.tasks[task].name,
            robots="Panda",
            controller_configs=robosuite.load_controller_config(default_controller="OSC_POSE"),
            control_freq=LIBERO_ROBOT.control_hz,
            **ENV_OPTIONS,
        )

"""robosuite's own tasks, with LIBERO's arm and controller. They need none of LIBERO's assets."""

from dataclasses import dataclass
from typing import Any

from vla_rl.sim.libero.stock import ENV_OPTIONS, import_robosuite
from vla_rl.sim.mujoco_suite import MujocoSuite
from vla_rl.sim.protocol import Simulator, Task
from vla_rl.sim.robot import LIBERO_ROBOT


@dataclass(frozen=True)
class RobosuiteSuite(MujocoSuite):
    stepping: str
    tasks_per_worker: int = 2
    name = "robosuite"
    tasks = (
        Task("Lift", "pick up the red cube", 400),
        Task("Stack", "put the red cube on the green cube", 400),
        Task("PickPlaceCan", "put the can in its bin", 400),
    )
    robot = LIBERO_ROBOT

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        import_robosuite(self.renderer)
        from vla_rl.sim.libero.simulator import LiberoSimulator

        return LiberoSimulator(self, cameras, image_size)

    def build(self, task: int) -> Any:
        """Return a task's robosuite environment."""
        robosuite = import_robosuite(self.renderer)
        return robosuite.make(
            self.tasks[task].name,
            robots="Panda",
            controller_configs=robosuite.load_controller_config(default_controller="OSC_POSE"),
            control_freq=LIBERO_ROBOT.control_hz,
            **ENV_OPTIONS,
        )

    def evaluation_states(self, task: int) -> None:
        return None

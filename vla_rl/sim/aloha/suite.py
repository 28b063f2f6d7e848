"""ALOHA's robot and tasks, which are listed without importing gym-aloha."""

import os
from dataclasses import dataclass
from importlib import import_module
from unittest.mock import patch

from vla_rl.sim.aloha.options import AlohaOptions
from vla_rl.sim.mujoco_suite import MujocoSuite
from vla_rl.sim.protocol import Simulator, Task
from vla_rl.sim.rendering.opengl import choose_backend, load_backend
from vla_rl.sim.robot import RobotSpec

STEP_LIMIT = 300
_FRAME_SIZE = (480, 640)  # height, width

# Each arm has six absolute joint angles in radians, then a gripper that runs from 0 (closed) to 1 (open). The joints'
# bounds are their actuators'. gym-aloha declares -1 to 1, which does not even hold the starting pose.
_ARM_LOW = (-3.14158, -1.85005, -1.76278, -3.14158, -1.8675, -3.14158, 0.0)
_ARM_HIGH = (3.14158, 1.25664, 1.6057, 3.14158, 2.23402, 3.14158, 1.0)
_ARM_START = (0.0, -0.96, 1.16, 0.0, -0.3, 0.0, 0.09985)

# An action is the left arm's target, then the right arm's. The state has the same columns.
ALOHA_ROBOT = RobotSpec(
    cameras=("top",),
    state_size=14,
    action_low=_ARM_LOW * 2,
    action_high=_ARM_HIGH * 2,
    idle_action=_ARM_START * 2,
    control_hz=50,
    delta_columns=(0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12),
    camera_sizes={"top": _FRAME_SIZE},
)


@dataclass(frozen=True)
class AlohaSuite(MujocoSuite):
    options: AlohaOptions
    name = "aloha"
    robot = ALOHA_ROBOT
    tasks = (
        Task("transfer_cube", "Transfer cube", STEP_LIMIT),  # the prompt of openpi's `pi0_aloha_sim`
        Task("insertion", "Insert the peg into the socket", STEP_LIMIT),
    )

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        _import_dm_control(self.uses_opengl)
        from vla_rl.sim.aloha.simulator import AlohaSimulator

        return AlohaSimulator(self.tasks, _FRAME_SIZE, self.options)


def _import_dm_control(with_opengl: bool) -> None:
    """dm_control reads `MUJOCO_GL` when it is imported, and refuses the names that only MuJoCo knows."""
    backend = "off"
    if with_opengl:
        load_backend()
        backend = choose_backend()
    with patch.dict(os.environ, MUJOCO_GL=backend if backend in ("off", "egl", "osmesa") else "glfw"):
        import_module("dm_control.mujoco")

"""Meta-World's robot, evaluation protocols and suites. Its tasks are listed without importing it."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.metaworld.options import MetaWorldOptions
from vla_rl.sim.metaworld.tasks import TASKS
from vla_rl.sim.mujoco_suite import MujocoSuite
from vla_rl.sim.protocol import Capabilities, EvalProtocol, Expert, Simulator, Task
from vla_rl.sim.robot import RobotSpec

STEP_LIMIT = 500
SUITE_DIFFICULTIES = {
    "metaworld": ("easy", "medium", "hard", "very_hard"),
    "metaworld_easy": ("easy",),
    "metaworld_medium": ("medium",),
    "metaworld_hard": ("hard",),
    "metaworld_very_hard": ("very_hard",),
}

# An action moves the hand's target (3, a centimetre a unit) and drives the gripper. The state is the hand's position
# (3, in metres) and the gripper's opening, from 0 to 1.
SAWYER_ROBOT = RobotSpec(
    cameras=("scene", "wrist"),
    state_size=4,
    action_low=(-1.0,) * 4,
    action_high=(1.0,) * 4,
    idle_action=(0.0,) * 4,
    control_hz=80,
    gripper_columns=(3,),
    delta_columns=(0, 1, 2),
    finger_column=3,
    action_noise_scale=(1.0, 1.0, 1.0, 0.0),
    min_state_scale=(0.02, 0.02, 0.02, 0.1),
    clips_actions=True,
)


@dataclass(frozen=True)
class MetaWorldSuite(MujocoSuite):
    name: str
    tasks: tuple[Task, ...]
    options: MetaWorldOptions
    robot = SAWYER_ROBOT
    tasks_per_worker = 2
    protocols = (
        EvalProtocol("standard"),
        EvalProtocol("lerobot", render_size=480),
        EvalProtocol("rlinf", max_steps=100, settle_steps=16, render_size=480),
    )

    @property
    def capabilities(self) -> Capabilities:
        return Capabilities(expert=True)

    def open(self, cameras: tuple[str, ...], image_size: int) -> Simulator:
        from vla_rl.sim.metaworld.simulator import MetaWorldSimulator

        return MetaWorldSimulator(self.tasks, self.options, image_size)

    def expert(self) -> Expert:
        return _expert_action


def _expert_action(world: Any) -> np.ndarray:
    return world.expert_action()


def load_suite(name: str, options: MetaWorldOptions) -> MetaWorldSuite:
    if find_spec("metaworld") is None:
        raise UserError("Meta-World is not installed. Install it with: pip install 'vla-rl[metaworld]'.")
    tasks = tuple(
        Task(task_name, instruction, STEP_LIMIT)
        for task_name, difficulty, instruction in TASKS
        if difficulty in SUITE_DIFFICULTIES[name]
    )
    return MetaWorldSuite(name, tasks, options, renderer=options.renderer)

"""Giving all of a suite's tasks one robot, where their environments differ in the bounds of their actions."""

from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np

from vla_rl.sim.checks import read_expert_action
from vla_rl.sim.gymnasium.conventions import fit_actions
from vla_rl.sim.robot import RobotSpec
from vla_rl.sim.units import convert_actions


class ScaledActions(gym.ActionWrapper[Any, Any, Any]):
    """Takes actions within a robot's bounds, and scales them to the environment's. Its expert's go the other way."""

    def __init__(self, env: Any, robot: RobotSpec) -> None:
        super().__init__(env)
        own_space = env.action_space
        self._robot = robot
        self._own_robot = replace(
            robot, action_low=tuple(own_space.low.tolist()), action_high=tuple(own_space.high.tolist())
        )
        self.action_space = gym.spaces.Box(np.array(robot.action_low), np.array(robot.action_high), dtype=np.float64)

    def action(self, action: np.ndarray) -> np.ndarray:
        return fit_actions(_scale(action, self._robot, self._own_robot), self.env.action_space)

    def expert_action(self) -> np.ndarray:
        own_expert = self.env.get_wrapper_attr("expert_action")
        action = read_expert_action(own_expert(), self._robot.action_size)
        return _scale(action, self._own_robot, self._robot)


def _scale(action: np.ndarray, source: RobotSpec, target: RobotSpec) -> np.ndarray:
    in_unit_range = convert_actions(action, "robot", "unit_range", source)
    return convert_actions(in_unit_range, "unit_range", "robot", target)

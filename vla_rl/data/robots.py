"""Which robot a dataset is of, and in which units its actions are. Only vla-rl's own files state that in full."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vla_rl.config import schema
from vla_rl.data.episodes import StoredDataset
from vla_rl.sim.robot import LIBERO_ROBOT, RobotSpec, assumed_robot
from vla_rl.sim.units import ActionUnits, units_coincide

_LARGEST_LIBERO_COMMAND = 1.05


class DatasetRobot(NamedTuple):
    robot: RobotSpec
    action_units: ActionUnits


def identify_robot(
    stored: StoredDataset, cameras: tuple[str, ...], settings: schema.Demos, env_robot: RobotSpec | None
) -> DatasetRobot:
    """`env_robot` is that of the environment that the user named, if they named one."""
    actions = np.concatenate([episode.labels for episode in stored.episodes])
    sized_robot = assumed_robot(actions.shape[1], stored.episodes[0].states.shape[1])
    sized_robot = replace(sized_robot, cameras=cameras, control_hz=None)

    units: ActionUnits
    if stored.robot is not None:
        robot = stored.robot
        units = settings.action_units or "robot"
    elif stored.is_format_1:  # whatever the environment's bounds were, they were mapped onto -1 and 1
        units = settings.action_units or "unit_range"
        robot = _with_measured_bounds(sized_robot, actions, units)
    elif _looks_like_libero(actions, cameras, settings, env_robot):
        robot = sized_robot  # its rate stays unknown, since the published LIBERO datasets state a wrong one
        units = settings.action_units or "unit_range"
    else:
        units = settings.action_units or "robot"
        robot = _with_measured_bounds(sized_robot, actions, units)
        robot = replace(robot, control_hz=stored.fps, gripper_columns=(), delta_columns=())
        if env_robot and env_robot.action_size == robot.action_size:
            robot = replace(robot, gripper_columns=env_robot.gripper_columns, delta_columns=env_robot.delta_columns)

    if settings.gripper == "none":
        robot = replace(robot, gripper_columns=())
    elif settings.gripper and not robot.gripper_columns:
        robot = replace(robot, gripper_columns=(robot.action_size - 1,))
    return DatasetRobot(replace(robot, control_hz=settings.control_hz or robot.control_hz), units)


def measure_bounds(robot: RobotSpec, actions: np.ndarray) -> RobotSpec:
    low = tuple(actions.min(0).tolist())
    high = tuple(actions.max(0).tolist())
    return replace(robot, action_low=low, action_high=high, bounds_measured=True, clips_actions=False)


def _with_measured_bounds(robot: RobotSpec, actions: np.ndarray, units: ActionUnits) -> RobotSpec:
    """Actions in the unit range say nothing of the robot's bounds."""
    if units == "unit_range":
        actions = np.outer([-math.inf, math.inf], np.ones(robot.action_size))
    return measure_bounds(robot, actions)


def _looks_like_libero(
    actions: np.ndarray, cameras: tuple[str, ...], settings: schema.Demos, env_robot: RobotSpec | None
) -> bool:
    """Whether these are the commands of LIBERO's kind of arm, whose datasets store the gripper in several ways."""
    if actions.shape[1] != LIBERO_ROBOT.action_size or settings.gripper == "none":
        return False
    if env_robot is not None:
        if not units_coincide(env_robot):
            return False
        if env_robot.gripper_columns == LIBERO_ROBOT.gripper_columns:
            return True
    arm_commands = np.delete(actions, LIBERO_ROBOT.gripper_columns, axis=1)
    in_unit_range = np.percentile(np.abs(arm_commands), 99, axis=0).max() <= _LARGEST_LIBERO_COMMAND
    return bool(in_unit_range) and set(cameras) <= set(LIBERO_ROBOT.cameras)

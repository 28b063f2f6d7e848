"""The two units that actions can be in, and converting between them.

Simulators take the robot's own units. In the unit range, -1 and 1 stand for the robot's bounds. A column that has no
bounds is the same in both.
"""

from typing import Literal

import numpy as np

from vla_rl.sim.robot import RobotSpec

ActionUnits = Literal["robot", "unit_range"]


def convert_actions(actions: np.ndarray, source: ActionUnits, target: ActionUnits, robot: RobotSpec) -> np.ndarray:
    """Return actions [..., action size] in the `target` units. Those that leave the unit range are clipped to it."""
    if source == target or units_coincide(robot):
        return actions
    low, high = scaling_bounds(robot)
    if target == "robot":
        return low + (actions.clip(-1, 1) + 1) / 2 * (high - low)
    width = np.where(high > low, high - low, 1)
    return 2 * (actions - low) / width - 1


def units_coincide(robot: RobotSpec) -> bool:
    """Whether there is nothing to convert: the robot's bounds are -1 and 1, or nobody has stated them."""
    is_unit_range = set(robot.action_low) == {-1} and set(robot.action_high) == {1}
    return is_unit_range or robot.bounds_measured


def scaling_bounds(robot: RobotSpec) -> tuple[np.ndarray, np.ndarray]:
    """Return what -1 and 1 stand for in each column."""
    bounded = np.isfinite(robot.action_low) & np.isfinite(robot.action_high)
    return np.where(bounded, robot.action_low, -1.0), np.where(bounded, robot.action_high, 1.0)

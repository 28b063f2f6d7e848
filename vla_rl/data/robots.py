"""Which robot a dataset is of, and in which units its actions are. Only vla-rl's own files state that in full."""

import math
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vla_rl.config import schema
from vla_rl.data.episodes import StoredDataset
from vla_rl.errors import UserError
from vla_rl.sim.robot import LIBERO_ROBOT, RobotSpec, assumed_robot
from vla_rl.sim.units import ActionUnits, scaling_bounds, units_coincide

_LARGEST_LIBERO_COMMAND = 1.05
_USUAL_PERCENTILE = 99  # of a column's magnitudes, so that a few spikes decide nothing
# In the unit range, actions beyond the first are worth a warning, and those beyond the second must be in other units.
_CLIPPED_COMMAND = 1.2
_IMPLAUSIBLE_COMMAND = 2.0
_LIBERO_LEROBOT_FPS = 10  # what published LeRobot datasets state for LIBERO's 20 Hz


class DatasetRobot(NamedTuple):
    robot: RobotSpec
    action_units: ActionUnits


def identify_robot(
    path: Path,
    stored: StoredDataset,
    layout: str,
    cameras: tuple[str, ...],
    settings: schema.Demos,
    env_robot: RobotSpec | None,
) -> DatasetRobot:
    """`env_robot` is that of the environment that the user named, if they named one."""
    actions = np.concatenate([episode.labels for episode in stored.episodes])
    sized_robot = assumed_robot(actions.shape[1], stored.episodes[0].states.shape[1])
    sized_robot = replace(sized_robot, cameras=cameras, control_hz=None)

    units: ActionUnits
    if stored.robot is not None:
        robot = stored.robot
        _check_stated_sizes(path, robot, sized_robot, settings)
        robot = replace(robot, state_size=sized_robot.state_size)
        if robot.state_size != stored.robot.state_size:
            robot = replace(robot, finger_column=None, min_state_scale=RobotSpec.min_state_scale)
        units = settings.action_units or "robot"
    elif stored.is_format_1:  # whatever the environment's bounds were, they were mapped onto -1 and 1
        units = settings.action_units or "unit_range"
        robot = _with_measured_bounds(sized_robot, actions, units)
    elif _looks_like_libero(stored, layout, actions, cameras, settings, env_robot):
        robot = replace(sized_robot, control_hz=_libero_rate(path, stored, layout, settings, env_robot))
        units = settings.action_units or "unit_range"
    else:
        if stored.has_libero_controller is False:
            _report_other_controller(path, settings, env_robot)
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


def check_action_range(path: Path, stored: StoredDataset, identified: DatasetRobot, settings: schema.Demos) -> None:
    """Name actions that lie beyond the robot's bounds, to which policies and controllers would clip them."""
    robot, units = identified
    actions = np.concatenate([episode.labels for episode in stored.episodes])
    if units == "unit_range":
        low, high = -np.ones(robot.action_size), np.ones(robot.action_size)
        is_checked = np.full(robot.action_size, True)
    else:
        low, high = scaling_bounds(robot)
        is_checked = np.isfinite(robot.action_low) & np.isfinite(robot.action_high) & (high > low)
    is_own = stored.robot is not None or stored.is_format_1
    if not is_own:  # its gripper commands are yet to be converted
        is_checked[list(robot.gripper_columns)] = False

    half_width = np.where(high > low, (high - low) / 2, 1)
    magnitudes = np.percentile(np.abs(actions - (low + high) / 2) / half_width, _USUAL_PERCENTILE, axis=0)
    column = int(np.argmax(magnitudes * is_checked))
    if not is_checked[column] or magnitudes[column] <= _CLIPPED_COMMAND:
        return

    problem = (
        f"The actions of {path} run from {actions[:, column].min():.3g} to {actions[:, column].max():.3g} in column "
        f"{column}, outside the range of {low[column]:.3g} to {high[column]:.3g}."
    )
    # vla-rl stores an expert's commands unclipped, so its own files may rightly hold large ones.
    if is_own or settings.action_units == "unit_range" or magnitudes[column] <= _IMPLAUSIBLE_COMMAND:
        warnings.warn(f"{problem} They are clipped to it.", stacklevel=1)
        return
    raise UserError(
        f"{problem} Rescale them. If they are another robot's own units, set demos.action_units=robot. "
        "To have them clipped, set demos.action_units=unit_range."
    )


def _check_stated_sizes(path: Path, stated: RobotSpec, measured: RobotSpec, settings: schema.Demos) -> None:
    """`demos.state_keys` may choose a smaller state than the one that was recorded."""
    for field in ("action_size", "state_size") if settings.state_keys is None else ("action_size",):
        if getattr(stated, field) != getattr(measured, field):
            raise UserError(
                f"The vla_rl_robot of {path} has the {field} {getattr(stated, field)}, and its episodes have "
                f"{getattr(measured, field)}. If you edited them, remove vla_rl_robot and vla_rl_format."
            )


def _looks_like_libero(
    stored: StoredDataset,
    layout: str,
    actions: np.ndarray,
    cameras: tuple[str, ...],
    settings: schema.Demos,
    env_robot: RobotSpec | None,
) -> bool:
    """Whether these are the commands of LIBERO's kind of arm, whose datasets store the gripper in several ways."""
    if actions.shape[1] != LIBERO_ROBOT.action_size or settings.gripper == "none":
        return False
    if stored.has_libero_controller is False:
        return False
    if env_robot is not None:
        if not units_coincide(env_robot):
            return False
        if env_robot.gripper_columns == LIBERO_ROBOT.gripper_columns:
            return True
    if not stored.has_libero_controller and not set(cameras) <= set(LIBERO_ROBOT.cameras):
        return False
    if layout == "hdf5" and settings.action_units != "robot":  # the layout is that arm's, so large actions are an error
        return True
    arm_commands = np.delete(actions, LIBERO_ROBOT.gripper_columns, axis=1)
    return bool(np.percentile(np.abs(arm_commands), _USUAL_PERCENTILE, axis=0).max() <= _LARGEST_LIBERO_COMMAND)


def _libero_rate(
    path: Path, stored: StoredDataset, layout: str, settings: schema.Demos, env_robot: RobotSpec | None
) -> float | None:
    """Return the control rate of a dataset of LIBERO's kind of arm. LeRobot's `fps` is too often wrong to be it."""
    if layout == "hdf5":
        return stored.fps
    expected = (env_robot or LIBERO_ROBOT).control_hz
    if expected and not settings.control_hz and stored.fps not in (None, expected, _LIBERO_LEROBOT_FPS):
        warnings.warn(
            f"{path} states an fps of {stored.fps:g}, and is imitated step for step by an arm that runs at "
            f"{expected:g} Hz. Set demos.control_hz to the rate at which it was recorded.",
            stacklevel=1,
        )
    return None


def _report_other_controller(path: Path, settings: schema.Demos, env_robot: RobotSpec | None) -> None:
    problem = (
        f"The controller_configs in the env_args of {path} are not LIBERO's: OSC_POSE deltas of up to 0.05 m and "
        "0.5 rad."
    )
    if env_robot == LIBERO_ROBOT:
        raise UserError(f"{problem} Its actions would move this suite's arm wrongly. Name your own in env.suite.")
    if env_robot is None and settings.action_units is None:
        warnings.warn(
            f"{problem} Its actions are learned as they are, and do not suit the built-in suites of that arm. "
            "Set demos.action_units=robot to say that you know.",
            stacklevel=1,
        )

"""What a gymnasium environment's action space and frame rate mean here. `docs/own_robot.md` lists these conventions."""

import warnings
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.checks import MAX_ACTION_SIZE
from vla_rl.sim.gymnasium.observations import RENDERED_CAMERA, ObservationReader
from vla_rl.sim.gymnasium.options import RobotOptions
from vla_rl.sim.robot import LIBERO_ROBOT, RobotSpec, assumed_robot
from vla_rl.sim.units import convert_actions, scaling_bounds


def describe_robot(
    low: np.ndarray,
    high: np.ndarray,
    reader: ObservationReader,
    renders: bool,
    render_fps: Any,
    options: RobotOptions,
) -> RobotSpec:
    """Describe the robot of an environment whose action space has the bounds `low` and `high`."""
    if not 1 <= len(low) <= MAX_ACTION_SIZE:
        raise UserError(f"Its actions have {len(low):,} values. They should have from 1 to {MAX_ACTION_SIZE:,}.")
    cameras = list(reader.image_keys)
    if renders and RENDERED_CAMERA not in cameras:
        cameras.append(RENDERED_CAMERA)
    if set(cameras) <= set(LIBERO_ROBOT.cameras):  # videos show the first, and the scene says more than the wrist
        cameras.sort(key=LIBERO_ROBOT.cameras.index)

    defaults = assumed_robot(len(low), reader.state_size)
    robot = replace(
        defaults,
        cameras=tuple(cameras),
        camera_sizes=reader.camera_sizes,
        action_low=tuple(low.astype(float).tolist()),
        action_high=tuple(high.astype(float).tolist()),
        control_hz=options.control_hz or _read_rate(render_fps),
        gripper_columns=options.gripper_columns,
        delta_columns=(),
        clips_actions=False,
    )

    # The default noise and idle action are meant for the unit range.
    scaling_low, scaling_high = scaling_bounds(robot)
    noise_scale = (scaling_high - scaling_low) / 2 * defaults.action_noise_scale
    idle_action = convert_actions(np.array(defaults.idle_action), "unit_range", "robot", robot)
    return replace(robot, action_noise_scale=tuple(noise_scale.tolist()), idle_action=tuple(idle_action.tolist()))


def _read_rate(render_fps: Any) -> float | None:
    """The rate may be written as a text."""
    if render_fps is None:
        return None
    with suppress(TypeError, ValueError, OverflowError):
        rate = float(render_fps)
        if 0 <= rate < np.inf:
            return rate or None
    warnings.warn(
        f"The environment's metadata['render_fps'] is {render_fps!r:.60}, which is not read. "
        "Make it a rate, or set env.control_hz.",
        stacklevel=1,
    )
    return None


def fit_actions(actions: np.ndarray, space: Any) -> np.ndarray:
    """Return actions [..., action size] within a `Box`, and of its type."""
    if space.dtype.kind != "f":
        actions = actions.round()
    return actions.clip(space.low, space.high).astype(space.dtype)

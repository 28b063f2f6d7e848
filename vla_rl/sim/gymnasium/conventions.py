"""What a gymnasium environment's action space and flags mean here. `docs/own_robot.md` lists these conventions."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from vla_rl.sim.gymnasium.observations import RENDERED_CAMERA, ObservationReader
from vla_rl.sim.gymnasium.options import RobotOptions
from vla_rl.sim.protocol import Ending
from vla_rl.sim.robot import LIBERO_ROBOT, RobotSpec, assumed_robot
from vla_rl.sim.units import convert_actions, scaling_bounds


def describe_robot(
    low: np.ndarray,
    high: np.ndarray,
    reader: ObservationReader,
    renders: bool,
    render_fps: float | None,
    options: RobotOptions,
) -> RobotSpec:
    """Describe the robot of an environment whose action space has the bounds `low` and `high`."""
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
        action_low=tuple(low.tolist()),
        action_high=tuple(high.tolist()),
        control_hz=options.control_hz or (float(render_fps) if render_fps else None),
        gripper_columns=options.gripper_columns,
        delta_columns=(),
        clips_actions=False,
    )

    # The default noise and idle action are meant for the unit range.
    scaling_low, scaling_high = scaling_bounds(robot)
    noise_scale = (scaling_high - scaling_low) / 2 * defaults.action_noise_scale
    idle_action = convert_actions(np.array(defaults.idle_action), "unit_range", "robot", robot)
    return replace(robot, action_noise_scale=tuple(noise_scale.tolist()), idle_action=tuple(idle_action.tolist()))


def read_ending(reward: float, terminated: bool, truncated: bool, info: Mapping[str, Any]) -> Ending | None:
    """Return how a step ended the episode, if it did."""
    ended_with_reward = terminated and reward > 0
    succeeded = info.get("success", info.get("is_success", ended_with_reward))
    if succeeded:
        return Ending.SUCCESS
    if terminated:
        return Ending.LOST
    if truncated:
        return Ending.TIME_LIMIT
    return None

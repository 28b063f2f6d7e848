"""Preprocessing a frame that a caller gives to a policy, so that it acts as it does in evaluation."""

import warnings

import numpy as np

from vla_rl.sim.protocol import View
from vla_rl.sim.robot import RobotSpec
from vla_rl.sim.robot_checks import has_other_aspect


def preprocess_frame(frame: np.ndarray, camera: str, view: View, robot: RobotSpec | None) -> np.ndarray:
    """Evaluation fits a frame to the view's size before the transform, unless the camera renders at that size.

    Of a robot that only a dataset's frames describe, that is unknown, so its frames are treated as in imitation.
    """
    height, width, _ = frame.shape
    own_size = robot.camera_sizes.get(camera) if robot and not robot.bounds_measured else None
    if height != width and not view.keep_aspect and view.transform:
        return view.observe(frame)
    # One that the caller has already made small is not enlarged again.
    was_shrunk = (height, width) != own_size and max(height, width) < view.size
    if own_size is None or was_shrunk:
        return view.apply(frame)
    return view.observe(frame)


def warn_of_other_aspect(frame: np.ndarray, camera: str, view: View, robot: RobotSpec) -> None:
    """A square is fine if the policy would make the same one: by squeezing, or by padding as openpi's clients do."""
    height, width, _ = frame.shape
    makes_squares = not view.keep_aspect or getattr(view.transform, "pads", False)
    if (height == width and makes_squares) or not has_other_aspect(robot, camera, height, width):
        return
    own_height, own_width = robot.camera_sizes[camera]
    warnings.warn(
        f"The frame of '{camera}' is {width}x{height}, and this policy was trained on {own_width}x{own_height}. "
        "Give it frames that are not padded, cropped or transposed, or set policy.allow_mismatch=[camera_sizes].",
        stacklevel=1,
    )

"""Refusing a checkpoint, a dataset and an environment that do not describe the same robot."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.robot import RobotSpec

_BOUND_TOLERANCE = 1e-4  # relative, for bounds that went through float32
_RATE_TOLERANCE = 0.02  # relative, for rates such as 29.97 and 30
_ASPECT_TOLERANCE = 0.05  # relative, for the rounding of small frames
_OVERSHOOT = 0.1  # by how much of the bounds' width a demonstrated action may pass them
_CLIPPED_OVERSHOOT = 0.5  # the same, for a robot whose commands often do


class NamedRobot(NamedTuple):
    name: str  # of the checkpoint, dataset or suite, for messages
    robot: RobotSpec


class _Mismatch(NamedTuple):
    field: str  # a value of `policy.allow_mismatch`
    description: str
    advice: str = ""


def check_same_robot(
    first: NamedRobot, second: NamedRobot, cameras: Sequence[str], allowed: Collection[str] | None
) -> None:
    """Compare what both state, of the `cameras` that are in use. Their sizes of action must be equal already.

    `allowed` is `policy.allow_mismatch`, or None where that does not apply.
    """
    _refuse(_find_mismatches(first, second, cameras), first, second, allowed)


def check_same_observations(
    first: NamedRobot, second: NamedRobot, cameras: Sequence[str], allowed: Collection[str]
) -> None:
    """Do as `check_same_robot` does, for a network that reads no actions."""
    mismatches = list(_compare_rates(first.robot, second.robot))
    for camera in cameras:
        mismatches += _compare_camera(camera, first.robot, second.robot)
    _refuse(mismatches, first, second, allowed)


def has_other_aspect(robot: RobotSpec, camera: str, height: int, width: int) -> bool:
    """Return whether a frame of this size cannot be a scaled frame of the robot's camera."""
    given = replace(robot, camera_sizes={camera: (height, width)}, bounds_measured=False)
    return any(_compare_camera(camera, robot, given))


def _refuse(
    mismatches: Iterable[_Mismatch], first: NamedRobot, second: NamedRobot, allowed: Collection[str] | None
) -> None:
    for mismatch in mismatches:
        problem = f"{first.name} and {second.name} disagree in {mismatch.field}: {mismatch.description}."
        if allowed is None:
            raise UserError(problem)
        if mismatch.field not in allowed:
            waiver = f"To go on all the same, set policy.allow_mismatch=[{mismatch.field}]."
            raise UserError(f"{problem} {mismatch.advice}{waiver}")


def _find_mismatches(first: NamedRobot, second: NamedRobot, cameras: Sequence[str]) -> Iterator[_Mismatch]:
    yield from _compare_rates(first.robot, second.robot)

    if not first.robot.bounds_measured and not second.robot.bounds_measured:
        yield from _compare_bounds(first.robot, second.robot)
    yield from _compare_demonstrated_actions(first, second)
    yield from _compare_demonstrated_actions(second, first)

    first_grippers = first.robot.gripper_columns
    second_grippers = second.robot.gripper_columns
    if first_grippers and second_grippers and first_grippers != second_grippers:
        yield _Mismatch("gripper_columns", f"{list(first_grippers)} and {list(second_grippers)}")

    for camera in cameras:
        yield from _compare_camera(camera, first.robot, second.robot)


def _compare_rates(first: RobotSpec, second: RobotSpec) -> Iterator[_Mismatch]:
    first_hz = first.control_hz
    second_hz = second.control_hz
    if first_hz and second_hz and not math.isclose(first_hz, second_hz, rel_tol=_RATE_TOLERANCE):
        advice = "If one is mislabelled, set env.control_hz, or demos.control_hz when you fine-tune. "
        yield _Mismatch("control_hz", f"the control rate is {first_hz:g} and {second_hz:g} Hz", advice)


def _compare_bounds(first: RobotSpec, second: RobotSpec) -> Iterator[_Mismatch]:
    for column in range(first.action_size):
        first_bounds = (first.action_low[column], first.action_high[column])
        second_bounds = (second.action_low[column], second.action_high[column])
        if not np.allclose(first_bounds, second_bounds, rtol=_BOUND_TOLERANCE):
            yield _Mismatch(
                "action_bounds",
                f"in column {column}, action_low and action_high are "
                f"{_span(*first_bounds)} and {_span(*second_bounds)}",
                "Their actions may be in other units. If a dataset was taken for one of LIBERO's arm, fine-tune with "
                "demos.gripper=none. ",
            )


def _compare_demonstrated_actions(demonstrated: NamedRobot, stated: NamedRobot) -> Iterator[_Mismatch]:
    """A dataset that does not state its units can still show, by its actions, that they are not the robot's."""
    if not demonstrated.robot.bounds_measured or stated.robot.bounds_measured:
        return
    overshoot = _CLIPPED_OVERSHOOT if stated.robot.clips_actions else _OVERSHOOT
    for column in range(stated.robot.action_size):
        low = stated.robot.action_low[column]
        high = stated.robot.action_high[column]
        lowest = demonstrated.robot.action_low[column]
        highest = demonstrated.robot.action_high[column]
        margin = overshoot * (high - low)
        if math.isfinite(lowest + highest) and (lowest < low - margin or highest > high + margin):
            yield _Mismatch(
                "action_bounds",
                f"in column {column}, the demonstrated actions run from {_span(lowest, highest)}, and action_low and "
                f"action_high are {_span(low, high)}",
                "Convert the dataset to the robot's units. If -1 and 1 stand for the bounds, fine-tune with "
                "demos.action_units=unit_range. ",
            )


def _compare_camera(camera: str, first: RobotSpec, second: RobotSpec) -> Iterator[_Mismatch]:
    """Frames are resized anyway, so only their shapes count. Datasets often hold squares made from any shape."""
    if camera not in first.camera_sizes or camera not in second.camera_sizes:
        return
    first_height, first_width = first.camera_sizes[camera]
    second_height, second_width = second.camera_sizes[camera]
    if (first.bounds_measured and first_height == first_width) or (
        second.bounds_measured and second_height == second_width
    ):
        return
    if not math.isclose(first_width / first_height, second_width / second_height, rel_tol=_ASPECT_TOLERANCE):
        sizes = f"{first_width}x{first_height} and {second_width}x{second_height}"
        yield _Mismatch("camera_sizes", f"the frames of '{camera}' are {sizes}")


def _span(low: float, high: float) -> str:
    return f"{low:.4g} to {high:.4g}"

"""The conventions in which datasets store gripper commands. Simulators use `signed`: -1 opens, and +1 closes."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from vla_rl.data.episodes import StoredEpisode
from vla_rl.errors import UserError
from vla_rl.sim.robot import LIBERO_ROBOT, RobotSpec


class _Conversion(NamedTuple):
    scale: float
    offset: int


_TO_SIGNED = {
    "signed": _Conversion(scale=1, offset=0),
    "none": _Conversion(scale=1, offset=0),
    "one_closes": _Conversion(scale=2, offset=-1),
    "one_opens": _Conversion(scale=-2, offset=1),
    "percent_closes": _Conversion(scale=0.02, offset=-1),
    "percent_opens": _Conversion(scale=-0.02, offset=1),
}
_FINGER_LAGS = (2, 4, 8)  # the steps that a finger may take to follow a command
_MIN_CORRELATION = 0.3  # between the commands and the finger's opening, to tell which end is open
_MAX_SIGNED_COMMAND = 1.5  # beyond this, the commands must be in other units
_FULL_PERCENT = (90, 105)  # where the largest command lies, if commands run from 0 to 100


def to_signed(labels: np.ndarray, convention: str, robot: RobotSpec) -> np.ndarray:
    """Return a copy of `labels` [steps, action size] whose gripper columns are signed."""
    scale, offset = _TO_SIGNED[convention]
    columns = list(robot.gripper_columns)
    converted = labels.copy()
    converted[:, columns] = labels[:, columns] * scale + offset
    return converted


def check_signed(path: Path, episodes: list[StoredEpisode], convention: str, robot: RobotSpec) -> None:
    """Refuse episodes whose gripper commands are far out of range after they were converted from `convention`."""
    columns = list(robot.gripper_columns)
    largest = max(np.abs(episode.labels[:, columns]).max(initial=0) for episode in episodes)
    if largest > _MAX_SIGNED_COMMAND:
        raise UserError(
            f"Read as {convention}, the gripper commands in {path} reach {largest:.3g}, where 1 is the most. "
            "Set demos.gripper to percent_opens or percent_closes if they run from 0 to 100, or to none to learn them "
            "as they are, like any joint."
        )


def infer_convention(path: Path, episodes: list[StoredEpisode], layout: str, robot: RobotSpec) -> str:
    """Return a value of `demos.gripper`. For commands from 0 up, the fingers' motion tells which end is open."""
    if robot.gripper_columns != LIBERO_ROBOT.gripper_columns:  # only datasets of LIBERO's kind of arm are known to vary
        return "signed"

    (gripper_column,) = robot.gripper_columns
    commands = np.concatenate([episode.labels[:, gripper_column] for episode in episodes])
    has_negative_commands = commands.min() < -0.1
    opens_and_closes = commands.min() < 0.5 < commands.max()
    if has_negative_commands:
        _check_one_convention(path, episodes, gripper_column)
    if has_negative_commands or (layout == "hdf5" and not opens_and_closes):
        return "signed"

    if opens_and_closes and robot.finger_column is not None:
        correlation = _finger_correlation(commands, episodes, robot.finger_column)
        if abs(correlation) > _MIN_CORRELATION:
            largest = "percent" if _FULL_PERCENT[0] <= commands.max() <= _FULL_PERCENT[1] else "one"
            return f"{largest}_opens" if correlation > 0 else f"{largest}_closes"
    raise UserError(
        f"The gripper commands in {path} run from {commands.min():.3g} to {commands.max():.3g}, and the states do not "
        "show which end is open. Set demos.gripper to one_opens, one_closes, percent_opens, percent_closes or signed, "
        "or to none to learn them as they are."
    )


def _check_one_convention(path: Path, episodes: list[StoredEpisode], gripper_column: int) -> None:
    """Refuse a merge of episodes that switch between -1 and 1 with others that switch between 0 and 1."""
    names = {frozenset(episode.labels[:, gripper_column].tolist()): episode.name for episode in episodes}
    signed = names.get(frozenset([-1, 1]))
    unsigned = names.get(frozenset([0, 1]))
    if signed and unsigned:
        raise UserError(
            f"{path} mixes two conventions: the gripper commands are -1 and 1 in {signed}, and 0 and 1 in {unsigned}. "
            "Convert one kind, or set demos.gripper=signed if 0 holds the gripper still."
        )


def _finger_correlation(commands: np.ndarray, episodes: list[StoredEpisode], finger_column: int) -> float:
    """Return the strongest correlation between the commands and the finger's later opening, or 0 if it never moves."""
    correlations: list[float] = []
    for lag in _FINGER_LAGS:
        openings = np.concatenate([_later_openings(episode, finger_column, lag) for episode in episodes])
        if openings.std() != 0:
            correlations.append(np.corrcoef(commands, openings)[0, 1])
    return max(correlations, key=abs, default=0.0)


def _later_openings(episode: StoredEpisode, finger_column: int, lag: int) -> np.ndarray:
    """Return how far the finger is open `lag` steps after each step, or at the episode's end if that comes first."""
    later_steps = np.arange(episode.steps) + lag
    return np.abs(episode.states[:, finger_column].take(later_steps, mode="clip"))

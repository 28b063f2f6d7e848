"""The conventions in which datasets store gripper commands. Simulators use `signed`: -1 opens, and +1 closes."""

import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vla_rl.data.episodes import StoredDataset, StoredEpisode
from vla_rl.errors import UserError, name_some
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
_CLEAR_CORRELATION = 0.6  # the same, for a single episode
_LOWEST_UNSIGNED_COMMAND = -0.1
_MAX_SIGNED_COMMAND = 1.5  # beyond this, the commands must be in other units
_FULL_PERCENT = (90, 105)  # where the largest command lies, if commands run from 0 to 100


def to_signed(labels: np.ndarray, convention: str, robot: RobotSpec) -> np.ndarray:
    """Return a copy of `labels` [steps, action size] whose gripper columns are signed."""
    scale, offset = _TO_SIGNED[convention]
    columns = list(robot.gripper_columns)
    converted = labels.copy()
    converted[:, columns] = labels[:, columns] * scale + offset
    return converted


def check_signed(episodes: list[StoredEpisode], conventions: dict[Path, str], robot: RobotSpec) -> None:
    """Refuse episodes whose gripper commands are far out of range after they were converted from `conventions`."""
    columns = list(robot.gripper_columns)
    for episode in episodes:
        largest = np.abs(episode.labels[:, columns]).max(initial=0)
        if largest > _MAX_SIGNED_COMMAND:
            raise UserError(
                f"Read as {conventions[episode.part]}, the gripper commands in {episode.name} reach {largest:.3g}, "
                "where 1 is the most. Set demos.gripper to percent_opens or percent_closes if they run from 0 to 100, "
                "or to none to learn them as they are, like any joint."
            )


def report_reversed(episodes: list[StoredEpisode], robot: RobotSpec) -> None:
    """Name the converted episodes whose fingers open when they are told to close, as after a careless merge."""
    if robot.gripper_columns != LIBERO_ROBOT.gripper_columns or robot.finger_column is None:
        return
    names = []
    for episode in episodes:
        if min(_finger_correlations([episode], robot.finger_column), default=0) > _CLEAR_CORRELATION:
            names.append(episode.name)
    if names:
        warnings.warn(
            f"In {len(names)} episodes the fingers open on the command that is read as closing: {name_some(names)}. "
            "Convert their gripper commands, or state the convention in demos.gripper.",
            stacklevel=1,
        )


def find_conventions(
    path: Path, stored: StoredDataset, layout: str, robot: RobotSpec, named: str | None, env_robot: RobotSpec | None
) -> dict[Path, str]:
    """Return a value of `demos.gripper` for each file or shard. `named` is the user's."""
    parts: dict[Path, list[StoredEpisode]] = {}
    for episode in stored.episodes:
        parts.setdefault(episode.part, []).append(episode)
    if not robot.gripper_columns:
        return dict.fromkeys(parts, "none")
    # Only other writers' datasets of LIBERO's kind of arm are known to vary.
    if named or not stored.foreign_parts or robot.gripper_columns != LIBERO_ROBOT.gripper_columns:
        return dict.fromkeys(parts, named or "signed")

    conventions = _infer_conventions(path, parts, stored, layout, robot)
    examples = {convention: part for part, convention in conventions.items()}
    unsigned = [convention for convention in examples if convention != "signed"]
    if unsigned and env_robot is not None and not env_robot.gripper_columns:
        raise UserError(
            f"The last action value of {examples[unsigned[0]]} looks like a gripper's command ({unsigned[0]}), and the "
            "environment declares no gripper. Set demos.gripper=none if it takes that value as it is, or "
            f"demos.gripper={unsigned[0]} if -1 opens its gripper and +1 closes it."
        )
    if len(examples) > 1:
        stated = name_some(f"{convention} in {part}" for convention, part in examples.items())
        warnings.warn(f"The gripper commands are converted part by part, since they differ: {stated}.", stacklevel=1)
    return conventions


def _infer_conventions(
    path: Path, parts: dict[Path, list[StoredEpisode]], stored: StoredDataset, layout: str, robot: RobotSpec
) -> dict[Path, str]:
    """A part that does not show its convention takes that of the others, if they agree and its commands fit."""
    all_commands = _commands(stored.episodes)
    has_percents = bool(_FULL_PERCENT[0] <= all_commands.max() <= _FULL_PERCENT[1])
    shown = {}
    for part, episodes in parts.items():
        is_foreign = part in stored.foreign_parts
        shown[part] = _shown_convention(part, episodes, robot, has_percents) if is_foreign else "signed"

    found = {convention for convention in shown.values() if convention}
    if not found:
        is_signed = layout == "hdf5" and not _opens_and_closes(all_commands)
        together = "signed" if is_signed else _shown_convention(path, stored.episodes, robot, has_percents)
        if together is None:
            raise _unknown_convention(path, all_commands)
        return dict.fromkeys(parts, together)

    conventions = {}
    for part, convention in shown.items():
        commands = _commands(parts[part])
        if convention is None and (len(found) > 1 or (found == {"signed"} and _opens_and_closes(commands))):
            raise UserError(
                f"{path} mixes two conventions, and the states of {part} do not show what its gripper commands from "
                f"{commands.min():.3g} to {commands.max():.3g} mean. Convert them, or set demos.gripper=signed if 0 "
                "holds the gripper still."
            )
        conventions[part] = convention or next(iter(found))
    return conventions


def _shown_convention(path: Path, episodes: list[StoredEpisode], robot: RobotSpec, has_percents: bool) -> str | None:
    """For commands from 0 up, the fingers' motion tells which end is open. None if it does not."""
    commands = _commands(episodes)
    if commands.min() < _LOWEST_UNSIGNED_COMMAND:
        _check_one_convention(path, episodes)
        return "signed"
    if not _opens_and_closes(commands) or robot.finger_column is None:
        return None
    correlation = max(_finger_correlations(episodes, robot.finger_column), key=abs, default=0.0)
    if abs(correlation) <= _MIN_CORRELATION:
        return None
    largest = "percent" if has_percents and commands.max() > _MAX_SIGNED_COMMAND else "one"
    return f"{largest}_opens" if correlation > 0 else f"{largest}_closes"


def _unknown_convention(path: Path, commands: np.ndarray) -> UserError:
    return UserError(
        f"The gripper commands in {path} run from {commands.min():.3g} to {commands.max():.3g}, and the states do not "
        "show which end is open. Set demos.gripper to one_opens, one_closes, percent_opens, percent_closes or signed, "
        "or to none to learn them as they are."
    )


def _commands(episodes: list[StoredEpisode]) -> np.ndarray:
    (gripper_column,) = LIBERO_ROBOT.gripper_columns
    return np.concatenate([episode.labels[:, gripper_column] for episode in episodes])


def _opens_and_closes(commands: np.ndarray) -> bool:
    return bool(commands.min() < 0.5 < commands.max())


def _check_one_convention(path: Path, episodes: list[StoredEpisode]) -> None:
    """Refuse a merge of episodes that switch between -1 and 1 with others that switch between 0 and 1."""
    names = {frozenset(_commands([episode]).tolist()): episode.name for episode in episodes}
    signed = names.get(frozenset([-1, 1]))
    unsigned = names.get(frozenset([0, 1]))
    if signed and unsigned:
        raise UserError(
            f"{path} mixes two conventions: the gripper commands are -1 and 1 in {signed}, and 0 and 1 in {unsigned}. "
            "Convert one kind, or set demos.gripper=signed if 0 holds the gripper still."
        )


def _finger_correlations(episodes: list[StoredEpisode], finger_column: int) -> list[float]:
    """Return how the commands correlate with the finger's later opening, for each lag at which both vary."""
    commands = _commands(episodes)
    correlations = []
    for lag in _FINGER_LAGS:
        openings = np.concatenate([_later_openings(episode, finger_column, lag) for episode in episodes])
        if np.ptp(commands) > 0 and np.ptp(openings) > 0:
            correlations.append(float(np.corrcoef(commands, openings)[0, 1]))
    return correlations


def _later_openings(episode: StoredEpisode, finger_column: int, lag: int) -> np.ndarray:
    """Return how far the finger is open `lag` steps after each step, or at the episode's end if that comes first."""
    later_steps = np.arange(episode.steps) + lag
    return np.abs(episode.states[:, finger_column].take(later_steps, mode="clip"))

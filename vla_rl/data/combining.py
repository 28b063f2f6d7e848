"""Making one dataset of several, and holding some of its episodes out."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from vla_rl.data.dataset import Dataset
from vla_rl.data.episodes import StoredEpisode
from vla_rl.data.robots import measure_bounds
from vla_rl.errors import UserError
from vla_rl.runtime.random_streams import Stream
from vla_rl.sim.robot_checks import NamedRobot, check_same_robot
from vla_rl.sim.units import units_coincide


def join_datasets(datasets: Sequence[Dataset], allowed_mismatches: Collection[str]) -> Dataset:
    """Return the first dataset with the episodes of all, in its units. They must have been opened with one view."""
    first, *others = datasets
    if not others:
        return first
    episodes: dict[str, StoredEpisode] = {}
    for dataset in datasets:
        _check_same_robot(first, dataset, allowed_mismatches)
        for episode in _in_units_of(first, dataset).episodes:
            if episode.name in episodes:
                raise UserError(f"The datasets overlap: {episode.name} is in two of them. Name each once.")
            episodes[episode.name] = episode

    choices = (*first.choices, f"joined with {' and '.join(other.path.name for other in others)}")
    joined = replace(first, episodes=list(episodes.values()), choices=choices)
    if first.robot.bounds_measured and first.action_units == "robot":
        return replace(joined, robot=measure_bounds(first.robot, joined.all_actions()))
    return joined


def _check_same_robot(first: Dataset, other: Dataset, allowed_mismatches: Collection[str]) -> None:
    for field, column in (("action_size", "labels"), ("state_size", "states")):
        sizes = [getattr(dataset.episodes[0], column).shape[1] for dataset in (first, other)]
        if sizes[0] != sizes[1]:
            raise UserError(f"{first.path} and {other.path} disagree in {field}: {sizes[0]} and {sizes[1]}.")
    robots = NamedRobot(str(first.path), first.robot), NamedRobot(str(other.path), other.robot)
    check_same_robot(*robots, tuple(first.episodes[0].frame_loaders), allowed_mismatches)


def _in_units_of(first: Dataset, other: Dataset) -> Dataset:
    if other.action_units == first.action_units:
        return other
    for robot in (first.robot, other.robot):
        if not robot.bounds_measured:
            return other if units_coincide(robot) else other.in_units(first.action_units, robot)
    raise UserError(
        f"One of {first.path} and {other.path} has actions from -1 to 1, and the other in its robot's units. Name an "
        "environment with bounds in env.suite, or set demos.action_units if they are the same."
    )


def choose_held_out(episodes: Sequence[StoredEpisode], share: float, seed: int) -> frozenset[str]:
    """Return the names of a share of the episodes, and of at least one. Each instruction gives its part."""
    if not share:
        return frozenset()
    if len(episodes) < 2:
        raise UserError("One demonstration cannot be both trained on and held out. Set sft.validation_share=0.")
    rng = np.random.default_rng([seed, Stream.VALIDATION_EPISODES])
    by_instruction: dict[str, list[str]] = defaultdict(list)
    for index in rng.permutation(len(episodes)):
        by_instruction[episodes[index].instruction].append(episodes[index].name)

    # An instruction's last episode has the place 1, and so is taken only when no other is left.
    places = {name: count / len(names) for names in by_instruction.values() for count, name in enumerate(names, 1)}
    held_out_count = max(1, min(round(share * len(episodes)), len(episodes) - 1))
    return frozenset(sorted(places, key=lambda name: places[name])[:held_out_count])

"""Testing what an evaluation assumes of a user's simulator. `find_problems` runs in a worker, through `EnvPool.map`."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from vla_rl.sim.protocol import Episode, Simulator, World

_MIN_STARTS = 5  # fewer may well be the same by chance
_MAX_STARTS = 20


class Probe(NamedTuple):
    episodes: list[Episode]  # of one task, each from another evaluation state
    cameras: tuple[str, ...]
    action: np.ndarray  # the policy's first in the first episode, so that the robot gets no command of our making
    side_by_side: bool  # whether a worker hosts several episodes at once


def find_problems(simulator: Simulator, probe: Probe) -> list[str]:
    """Return sentences that go on from the suite's name."""
    first, *others = probe.episodes[:_MAX_STARTS]
    start = _observe(simulator.start(first), probe)
    if _observe(simulator.start(first), probe) != start:
        return [
            "shows two different starts for one seed, so its evaluations cannot be repeated or paired. Draw all that "
            "is random from self.np_random, after super().reset(seed=seed)."
        ]

    problems = []
    has_one_start = all(_observe(simulator.start(episode), probe) == start for episode in others)
    if has_one_start and len(probe.episodes) >= _MIN_STARTS:
        problems.append(
            "shows the same start for every seed that was tried. Unless its episodes differ later, they are all one "
            "episode, and the interval is too narrow. Check that reset uses its seed."
        )
    if probe.side_by_side and _is_disturbed(simulator, probe):
        problems.append(
            "steps differently while another episode runs in the same process, so its results are wrong. Its "
            "instances share something, such as a physics client or np.random. Set env.episodes_per_worker=1."
        )
    return problems


def _is_disturbed(simulator: Simulator, probe: Probe) -> bool:
    alone = _first_step(simulator, probe, beside_another=False)
    is_repeatable = _first_step(simulator, probe, beside_another=False) == alone
    return is_repeatable and _first_step(simulator, probe, beside_another=True) != alone


def _first_step(simulator: Simulator, probe: Probe, beside_another: bool) -> list[object]:
    episode = probe.episodes[0]
    world = simulator.start(episode)
    if beside_another:
        other = simulator.start(replace(episode, init_state=None))
        other.step(probe.action.copy())
    ending = world.step(probe.action.copy())
    return [ending, *_observe(world, probe)]


def _observe(world: World, probe: Probe) -> list[object]:
    feedback = world.feedback()
    images = [world.image(camera).tobytes() for camera in probe.cameras]
    return [world.state().tobytes(), *images, feedback.instruction, feedback.reward]

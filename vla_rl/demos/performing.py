"""Recording episodes step by step, in a simulator worker. So nothing here imports torch."""

from collections.abc import Callable

import numpy as np

from vla_rl.config.schema import Config
from vla_rl.demos.recording import Demonstration
from vla_rl.errors import UserError
from vla_rl.sim.protocol import Episode, Playthrough, Simulator, Suite

TRIES = 20  # for each success
# A full rotation command is half a radian, so rotations get less noise. The gripper gets none.
_NOISE_SHAPE = np.array([1, 1, 1, 0.2, 0.2, 0.2, 0])


def drawn_episode(suite: Suite, config: Config, task: int, rng: np.random.Generator) -> Episode:
    """From a start that evaluation never uses."""
    limit = config.env.max_steps or suite.tasks[task].max_steps
    return Episode(task, int(rng.integers(2**32)), limit, settle_steps=suite.settle_steps)


def demonstrate(suite: Suite, config: Config, simulator: Simulator, job: tuple[int, int, int]) -> Demonstration:
    """By the expert. Noise on the executed action, but not on its label, shows the learner how to recover."""
    task, expert, rng = job[0], suite.expert(), np.random.default_rng([*job, 3])
    noise = config.demos.noise * (_NOISE_SHAPE if suite.action_size == len(_NOISE_SHAPE) else 1)

    def choose(play: Playthrough) -> tuple[np.ndarray, np.ndarray]:
        label = expert(play.world)
        return (label + noise * rng.standard_normal(len(label))).clip(-1, 1), label

    for _ in range(TRIES):
        recorded = _record(suite, config, Playthrough(simulator, drawn_episode(suite, config, task, rng)), choose)
        if recorded.success or config.demos.keep == "all":
            return recorded
    raise UserError(
        f"The expert failed '{suite.tasks[task].name}' {TRIES} times in a row. "
        "Raise its step limit, or lower demos.noise."
    )


def replay(suite: Suite, config: Config, simulator: Simulator, job: tuple[Episode, np.ndarray]) -> Demonstration:
    """A policy sees one frame a chunk. Its actions are run again, to see them all."""
    episode, actions = job

    def choose(play: Playthrough) -> tuple[np.ndarray, np.ndarray]:
        if play.steps == len(actions):
            raise UserError(f"{suite.name} did not repeat an episode. It should take all its randomness from the seed.")
        return actions[play.steps], actions[play.steps]

    return _record(suite, config, Playthrough(simulator, episode), choose)


def _record(
    suite: Suite, config: Config, play: Playthrough, choose: Callable[[Playthrough], tuple[np.ndarray, np.ndarray]]
) -> Demonstration:
    cameras, rows = config.compact.cameras, []
    while not play.ending:
        action, label = choose(play)
        rows.append((play.world.state(), action, label, *(play.world.image(camera) for camera in cameras)))
        play.step(action)
    states, actions, labels, *images = map(np.stack, zip(*rows, strict=True))
    instruction = suite.tasks[play.episode.task].instruction
    return Demonstration(instruction, dict(zip(cameras, images, strict=True)), states, actions, labels, play.success)

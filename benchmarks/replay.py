"""What `benchmarks.collector` runs in the simulator workers, which must not import torch."""

import time
from typing import NamedTuple

import numpy as np

from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.protocol import Episode, Simulator, Suite, World


class Replay(NamedTuple):
    episode: Episode
    chunks: list[np.ndarray]


def replay_and_render(suite: Suite, simulator: Simulator, replays: list[Replay]) -> float:
    """Replay episodes, rendering at the start and after each chunk. Return the CPU time in seconds."""
    started = time.process_time()
    for replay in replays:
        runner = EpisodeRunner(simulator, replay.episode, suite)
        _render(runner.world, suite.robot.cameras)
        for chunk in replay.chunks:
            for action in chunk:
                if not runner.ending:
                    runner.step(action)
            _render(runner.world, suite.robot.cameras)
    return time.process_time() - started


def _render(world: World, cameras: tuple[str, ...]) -> None:
    for camera in cameras:
        world.image(camera)

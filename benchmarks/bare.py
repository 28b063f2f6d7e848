"""What `benchmarks.collector` runs in the simulator workers, which must not import torch."""

import time

import numpy as np

from vla_rl.sim.episode_runner import EpisodeRunner
from vla_rl.sim.protocol import Episode, Simulator
from vla_rl.sim.robot import LIBERO_ROBOT


def replay_and_render(simulator: Simulator, episodes: list[tuple[Episode, list[np.ndarray]]]) -> float:
    """Returns the CPU time."""
    started = time.process_time()
    for episode, chunks in episodes:
        play = EpisodeRunner(simulator, episode)
        for chunk in [[], *chunks]:
            for action in chunk:
                if not play.ending:
                    play.step(action)
            for camera in LIBERO_ROBOT.cameras:
                play.world.image(camera)
    return time.process_time() - started

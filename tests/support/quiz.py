"""A simulator without physics, on which tiny random policies can earn a reward that varies.

The image is red or blue and the instruction says left or right. An episode succeeds if its first action's first value
has the sign of the colour, and its second that of the instruction: a quarter of the time, by chance.
"""

import os
import signal
import sys
import time
from dataclasses import dataclass

import numpy as np

from vla_rl.sim.protocol import Ending, Suite, Task
from vla_rl.sim.robot import LIBERO_ROBOT


class QuizWorld:
    def __init__(self, episode, size):
        self.colour, self.side = episode.seed % 2, episode.task
        self.size, self.answered = size, False
        self.position = np.random.default_rng(episode.seed).uniform(-0.05, 0.05, 8)

    def step(self, action):
        right = not self.answered and (action[0] > 0) == self.colour and (action[1] > 0) == self.side
        self.answered = True
        self.position += 0.01
        return Ending.SUCCESS if right else None

    def state(self):
        return self.position.copy()

    def image(self, camera):
        return np.tile(np.uint8([(220, 30, 30), (30, 30, 220)][self.colour]), (self.size, self.size, 1))


@dataclass
class QuizSimulator:
    size: int

    def start(self, episode):
        return QuizWorld(episode, self.size)

    def close(self):
        pass


@dataclass(frozen=True)
class QuizSuite(Suite):
    name = "quiz"
    robot = LIBERO_ROBOT
    tasks = (Task("left", "go left", 1), Task("right", "go right now", 1))  # prompts of different lengths

    def open(self, cameras, image_size):
        return QuizSimulator(image_size)


class Unsteady(QuizSuite):
    """Breaks down from odd evaluation states."""

    def open(self, cameras, image_size):
        simulator = super().open(cameras, image_size)
        start = simulator.start

        def start_unsteadily(episode):
            world = start(episode)
            world.step = (lambda action: Ending.FAULT) if episode.init_state % 2 else world.step
            return world

        simulator.start = start_unsteadily
        return simulator


# Functions for WorkerPool.map.


def loaded_packages(simulator, episode):
    simulator.start(episode).image("scene")
    return {name.partition(".")[0] for name in sys.modules}


def double(simulator, number):
    return 2 * number


def fail(simulator, message):
    raise KeyError(message)


def die(simulator, status):
    os._exit(status)


def whereabouts(simulator, _):
    """Of a worker on Ray: its node's resources, its process, and whether it has loaded torch."""
    import ray

    name = ray.get_runtime_context().get_node_id()
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == name)
    return resources, os.getpid(), "torch" in sys.modules


def hang(simulator, _):
    time.sleep(600)


def crash(simulator, _):
    os.kill(os.getpid(), signal.SIGSEGV)

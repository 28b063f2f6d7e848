"""A simulator without physics, on which tiny random policies can earn a reward that varies.

The image is red or blue and the instruction says left or right. An episode succeeds if its first action's first value
has the sign of the colour, and its second that of the instruction. That happens by chance a quarter of the time.
"""

from dataclasses import dataclass

import numpy as np

from vla_rl.sim.protocol import Ending, Suite, Task, World
from vla_rl.sim.robot import LIBERO_ROBOT

RED = (220, 30, 30)
BLUE = (30, 30, 220)


class QuizWorld(World):
    def __init__(self, episode, image_size):
        self.is_blue = episode.seed % 2 == 1
        self.is_right = episode.task == 1
        self.image_size = image_size
        self.answered = False
        self.position = np.random.default_rng(episode.seed).uniform(-0.05, 0.05, 8)

    def step(self, action):
        correct = (action[0] > 0) == self.is_blue and (action[1] > 0) == self.is_right
        success = correct and not self.answered
        self.answered = True
        self.position += 0.01
        return Ending.SUCCESS if success else None

    def state(self):
        return self.position.copy()

    def image(self, camera):
        colour = BLUE if self.is_blue else RED
        return np.tile(np.uint8(colour), (self.image_size, self.image_size, 1))


@dataclass
class QuizSimulator:
    image_size: int

    def start(self, episode):
        return QuizWorld(episode, self.image_size)

    def close(self):
        pass


@dataclass(frozen=True)
class QuizSuite(Suite):
    """The quiz in worker processes, like any other suite. `inline_pool.InlineQuizSuite` starts faster."""

    name = "quiz"
    robot = LIBERO_ROBOT
    tasks = (Task("left", "go left", 1), Task("right", "go right now", 1))  # prompts of different lengths

    def open(self, cameras, image_size):
        return QuizSimulator(image_size)


class BrokenWorld(QuizWorld):
    def step(self, action):
        return Ending.FAULT


class UnstableSimulator(QuizSimulator):
    def start(self, episode):
        if episode.init_state % 2 == 1:
            return BrokenWorld(episode, self.image_size)
        return super().start(episode)


class UnstableQuizSuite(QuizSuite):
    """A quiz whose physics breaks down in the episodes that start from an odd evaluation state."""

    def open(self, cameras, image_size):
        return UnstableSimulator(image_size)

"""Environments as people write them, for tests whose workers import them."""

import os
import sys

import gymnasium as gym
import numpy as np


class Plain(gym.Env):
    """It runs for five steps, and fails."""

    max_steps = 5
    action_space = gym.spaces.Box(-1, 1, (2,))
    observation_space = gym.spaces.Box(-9, 9, (2,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        self.position = self.np_random.uniform(-1, 1, 2).astype(np.float32)
        return self.position, {}

    def step(self, action):
        self.steps += 1
        return self.position, 0.0, False, False, {"success": False}


class Falls(Plain):
    """It pays for each step, the fall included, and says nothing of success."""

    def step(self, action):
        self.steps += 1
        return self.position, 1.0, self.steps == 3, False, {}


class FindsGoal(Plain):
    """It charges for each step and pays at the goal, and says nothing of success."""

    def step(self, action):
        self.steps += 1
        at_goal = self.steps == 3
        return self.position, 100.0 if at_goal else -0.1, at_goal, False, {}


class Exits(Plain):
    def step(self, action):
        sys.exit(0)


class ExitsInReset(Plain):
    def reset(self, *, seed=None, options=None):
        sys.exit(0)


class Diverges(Plain):
    def step(self, action):
        return np.float32([0, np.nan]), 0.0, False, False, {"success": False}


class Unseeded(Plain):
    """Its start is its process's. One that finds the file `ends_early` ends at its first step."""

    def __init__(self, ends_early=""):
        self.ends_early = os.path.exists(ends_early)  # noqa: PTH110

    def reset(self, *, seed=None, options=None):
        self.position = np.random.default_rng().uniform(-1, 1, 2).astype(np.float32)
        return self.position, {}

    def step(self, action):
        return self.position, 0.0, self.ends_early, False, {"success": self.ends_early}


class Seen(Plain):
    """Its observation is an image that is not square, and one of its joints is fixed."""

    action_space = gym.spaces.Box(np.float32([-1, 0.5]), np.float32([1, 0.5]))
    observation_space = gym.spaces.Box(0, 255, (24, 32, 3), np.uint8)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.zeros((24, 32, 3), np.uint8), {}

    def step(self, action):
        assert action[1] == 0.5
        self.steps += 1
        return np.full((24, 32, 3), 40 * self.steps, np.uint8), 0.0, False, False, {"success": self.steps == 4}

    def expert_action(self):
        return np.array([0.5, 0.5])


class Rendered(Seen):
    """Its only image is `render()`, which is grey, of floats and not square."""

    observation_space = Plain.observation_space

    def reset(self, *, seed=None, options=None):
        return Plain.reset(self, seed=seed)

    def step(self, action):
        return self.position, *super().step(action)[1:]

    def render(self):
        return np.full((24, 32), self.steps / 5)

"""A gymnasium environment that costs next to nothing: push a point towards the side on which it starts."""

import gymnasium as gym
import numpy as np


class Push(gym.Env):
    instruction = "push outwards"
    max_steps = 8
    render_mode = "rgb_array"
    action_space = gym.spaces.Box(-1, 1, (1,))
    observation_space = gym.spaces.Box(-10, 10, (1,))

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)
        self.position = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        self.side = np.sign(self.position)
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position = self.position + action
        success = bool(self.side * self.position > 2)
        return self.position, float(success), success, False, {"success": success}

    def render(self) -> np.ndarray:
        return np.zeros((16, 16, 3), np.uint8)

    def expert_action(self) -> np.ndarray:
        return self.side

"""A gymnasium environment for vla-rl: steer a white dot to the dot that the instruction names.

train-vla env.suite=gym:examples/reach.py:Reach env.tasks=all compact.cameras=[scene] run.dir=checkpoints/reach
"""

import gymnasium as gym
import numpy as np

SIZE = 64
COLORS = {"red": (230, 40, 40), "blue": (60, 90, 240)}
SPEED, NEAR = 0.1, 0.12


class Reach(gym.Env):
    # Optional. With it, the class is called with a task's name; without it, with no argument.
    tasks = {color: f"go to the {color} dot" for color in COLORS}  # noqa: RUF012
    max_steps = 24
    render_mode = "rgb_array"
    action_space = gym.spaces.Box(-SPEED, SPEED, (2,))  # the policy's [-1, 1] is scaled to these bounds
    observation_space = gym.spaces.Box(-1, 1, (2,))  # the policy's state

    def __init__(self, task: str) -> None:
        self.task = task

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)  # all randomness must come from the seed
        angle = self.np_random.uniform(0, 2 * np.pi) + np.array([0, self.np_random.uniform(1, 5)])
        self.dots = dict(zip(COLORS, 0.7 * np.stack([np.cos(angle), np.sin(angle)], axis=1), strict=True))
        self.position = np.zeros(2, np.float32)
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position = (self.position + action).clip(-1, 1)
        touched = [color for color, dot in self.dots.items() if np.linalg.norm(dot - self.position) < NEAR]
        success = self.task in touched
        return self.position, float(success), bool(touched), False, {"success": success}  # the wrong dot loses

    def render(self) -> np.ndarray:
        image, grid = np.zeros((SIZE, SIZE, 3), np.uint8), np.mgrid[-1 : 1 : SIZE * 1j, -1 : 1 : SIZE * 1j].T
        for color, centre in [*zip(COLORS.values(), self.dots.values(), strict=True), (255, self.position)]:
            image[np.linalg.norm(grid - centre, axis=-1) < NEAR] = color
        return image

    def expert_action(self) -> np.ndarray:
        """Optional. With it, training can start without a checkpoint."""
        return (self.dots[self.task] - self.position).clip(-SPEED, SPEED)

"""A gymnasium environment for vla-rl: steer a white dot to the dot that the instruction names.

train-vla env.suite=gym:examples/reach.py:Reach env.tasks=all compact.cameras=[scene] run.dir=checkpoints/reach
"""

import gymnasium as gym
import numpy as np

IMAGE_SIZE = 64
COLORS = {"red": (230, 40, 40), "blue": (60, 90, 240)}
WHITE = (255, 255, 255)
# Positions are (x, y), from -1 to 1.
MAX_SPEED = 0.1  # along each axis, in one step
DOT_RADIUS = 0.12
TARGET_DISTANCE = 0.7  # from the centre, where the white dot starts


class Reach(gym.Env):
    # Optional. With it, the class is called with a task's name; without it, with no argument.
    tasks = {color: f"go to the {color} dot" for color in COLORS}  # noqa: RUF012
    max_steps = 24
    render_mode = "rgb_array"
    action_space = gym.spaces.Box(-MAX_SPEED, MAX_SPEED, (2,))  # actions are clipped to these bounds
    observation_space = gym.spaces.Box(-1, 1, (2,))  # the policy's state

    def __init__(self, task: str) -> None:
        self.task = task

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[np.ndarray, dict]:
        super().reset(seed=seed)  # all randomness must come from the seed
        first_angle = self.np_random.uniform(0, 2 * np.pi)
        separation = self.np_random.uniform(1, 5)  # in radians, so that the dots do not overlap
        angles = np.array([first_angle, first_angle + separation])
        centres = TARGET_DISTANCE * np.stack([np.cos(angles), np.sin(angles)], axis=1)
        self.dots = dict(zip(COLORS, centres, strict=True))
        self.position = np.zeros(2, np.float32)
        return self.position, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict]:
        self.position = (self.position + action).clip(-1, 1)
        touched = [color for color, dot in self.dots.items() if np.linalg.norm(dot - self.position) < DOT_RADIUS]
        success = self.task in touched
        reward = 1.0 if success else 0.0
        terminated = bool(touched)  # touching the wrong dot loses
        return self.position, reward, terminated, False, {"success": success}

    def render(self) -> np.ndarray:
        image = np.zeros((IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
        for color, centre in self.dots.items():
            draw_dot(image, centre, COLORS[color])
        draw_dot(image, self.position, WHITE)
        return image

    def expert_action(self) -> np.ndarray:
        """Head for the named dot. This method is optional: with it, training can start without a checkpoint."""
        return (self.dots[self.task] - self.position).clip(-MAX_SPEED, MAX_SPEED)


def draw_dot(image: np.ndarray, centre: np.ndarray, color: tuple[int, int, int]) -> None:
    coordinates = np.linspace(-1, 1, IMAGE_SIZE)
    pixel_positions = np.stack(np.meshgrid(coordinates, coordinates), axis=-1)  # [height, width, 2]
    distances = np.linalg.norm(pixel_positions - centre, axis=-1)
    image[distances < DOT_RADIUS] = color

"""A robot of your own, as a gymnasium environment: a two-jointed arm that touches a dot. See docs/own_robot.md."""

import gymnasium as gym
import numpy as np
from PIL import Image, ImageDraw

LINK = 0.5  # the length of each of the two links, in metres
MAX_TURN = 0.3  # of a joint in one step, in radians
DOT_RADIUS = 0.08
WIDTH = 96  # of the camera's frame, in pixels
HEIGHT = 64
PIXELS_PER_METRE = 46


class Arm(gym.Env):
    metadata = {"render_fps": 10}  # noqa: RUF012  (the control rate)
    max_steps = 8
    action_space = gym.spaces.Box(-np.pi, np.pi, (2,))  # the joint angles to move to, in radians

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)  # all randomness must come from the seed
        self.joints = np.array([0.9, 1.2])
        self.goal_joints = self.np_random.uniform([0.1, 0.6], [1.7, 1.8])
        _, self.dot = elbow_and_tip(self.goal_joints)
        return self.observe(), {"instruction": "touch the red dot"}

    def step(self, action: np.ndarray) -> tuple[dict, float, bool, bool, dict]:
        self.joints = self.joints + (action - self.joints).clip(-MAX_TURN, MAX_TURN)
        _, tip = elbow_and_tip(self.joints)
        distance = float(np.linalg.norm(tip - self.dot))
        success = distance < DOT_RADIUS
        return self.observe(), -distance, success, False, {"is_success": success, "distance": distance}

    def observe(self) -> dict:
        frame = Image.new("RGB", (WIDTH, HEIGHT))
        draw = ImageDraw.Draw(frame)
        elbow, tip = elbow_and_tip(self.joints)
        draw.line([to_pixel(np.zeros(2)), to_pixel(elbow), to_pixel(tip)], "white", width=2)
        draw.circle(to_pixel(self.dot), DOT_RADIUS * PIXELS_PER_METRE, "red")
        return {"pixels": {"top": np.asarray(frame)}, "agent_pos": self.joints}

    def expert_action(self) -> np.ndarray:
        """This method is optional. With it, `vla-rl collect` can record demonstrations."""
        return self.goal_joints


def elbow_and_tip(joints: np.ndarray) -> np.ndarray:
    angles = joints.cumsum()
    links = LINK * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    return links.cumsum(axis=0)


def to_pixel(position: np.ndarray) -> tuple[float, float]:
    x, y = PIXELS_PER_METRE * position
    return WIDTH / 2 + x, HEIGHT - 12 - y

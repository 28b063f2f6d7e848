"""Other people's robots, as gymnasium environments. Simulator workers import this file, so it imports no torch."""

import json
from pathlib import Path

import gymnasium as gym
import numpy as np

# Six joints in radians and a gripper from 0 to 1, twice. Neither gripper is fully open or closed.
ARM_LOW = [-3.14, -1.85, -1.76, -3.14, -1.87, -3.14, 0.0]
ARM_HIGH = [3.14, 1.26, 1.61, 3.14, 2.23, 3.14, 1.0]
POSE = np.array([2.4, -0.96, 1.16, 0.0, -0.3, -2.0, 0.35, -1.5, 0.5, -1.2, 0.8, 1.9, 0.1, 0.7])
SWAY = 0.01  # how far the expert moves around its pose
CAMERA_SIZES = {"top": (24, 40), "left": (36, 20), "right": (18, 32)}


class TwoArms(gym.Env):
    """It is given joint angles, and observes as LeRobot's environments do. It can log the actions that it gets."""

    max_steps = 4
    pose = POSE

    def __init__(self, log: str = "", hz=50, degrees=False, top_width=40):
        scale = 180 / np.pi if degrees else 1
        self.metadata = {"render_fps": hz}
        self.action_space = gym.spaces.Box(np.float32(ARM_LOW * 2) * scale, np.float32(ARM_HIGH * 2) * scale)
        self.camera_sizes = CAMERA_SIZES | {"top": (24, top_width)}
        self.log = log

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.joints = self.pose + self.np_random.uniform(-0.2, 0.2, len(self.pose))
        self.steps = 0
        return self.observe(), {"instruction": "pick up the block"}

    def step(self, action):
        if self.log:
            with Path(self.log).open("a") as file:
                file.write(json.dumps(action.tolist()) + "\n")
        self.joints = action.astype(float)
        self.steps += 1
        error = float(np.abs(action - self.pose).max())
        success = self.steps == self.max_steps and error < 0.5
        return self.observe(), -error, False, False, {"is_success": success, "error": error, "steps": self.steps}

    def observe(self):
        return {"pixels": self.pictures(), "agent_pos": self.joints}

    def pictures(self):
        return {
            camera: self.np_random.integers(256, size=(*size, 3), dtype=np.uint8)
            for camera, size in self.camera_sizes.items()
        }

    def expert_action(self):
        return self.pose + SWAY * np.sin(self.steps + np.arange(len(self.pose)))


class Pointer(TwoArms):
    """Seven joints, as many values as LIBERO's actions have, but no gripper and no state."""

    pose = np.array([2.0, -0.7, 0.3, 1.4, 0.0, -2.2, 0.4])

    def __init__(self, log: str = ""):
        super().__init__(log)
        self.action_space = gym.spaces.Box(-3, 3, (7,))

    def observe(self):
        return self.pictures()


class Dialogue(gym.Env):
    """It asks for one side and then for the other, in ever more words. Nothing else tells which is wanted."""

    max_steps = 4
    action_space = gym.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = self.np_random.choice([-1, 1])
        self.steps = 0
        self.mistakes = 0
        return self.observe(), {}

    def step(self, action):
        is_right = abs(action[0] - self.expert_action()[0]) < 1
        self.mistakes += not is_right
        self.steps += 1
        if self.steps == 2:
            self.side = -self.side
        success = self.steps == self.max_steps and not self.mistakes
        return self.observe(), float(is_right), False, False, {"success": success}

    def observe(self):
        word = "left" if self.side < 0 else "right"
        prompt = f"go {word}" if self.steps < 2 else f"and now go {word}"
        return {"image": np.zeros((16, 16, 3), np.uint8), "prompt": prompt}

    def expert_action(self):
        return np.array([1.5 * self.side])


def double_reward(env):
    return gym.wrappers.TransformReward(env, lambda reward: 2 * reward)


class Watched(Pointer):
    """Besides its cameras, it has the usual `render`, which gives nothing unless it was asked for."""

    pose = np.array([0.5, -0.7, 0.3, 0.9, 0.0, -0.2, -0.4])  # small enough to pass for LIBERO's commands

    def render(self):
        return None


class Blind(TwoArms):
    """It has no camera. It cannot succeed while a file named `jammed` lies beside its log."""

    def step(self, action):
        *transition, info = super().step(action)
        if self.log and Path(self.log).with_name("jammed").exists():
            info["is_success"] = False
        return *transition, info

    def observe(self):
        return {"agent_pos": self.joints}

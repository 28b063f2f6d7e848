"""Datasets, checkpoints and an environment of robots that are nothing like LIBERO's, for pi0 and pi0.5."""

import json
import shutil
from dataclasses import replace

import gymnasium as gym
import numpy as np

from vla_rl.data import hdf5
from vla_rl.data.episodes import Demonstration
from vla_rl.sim.robot import RobotSpec

CAMERA_SIZES = {"top": (24, 32), "left": (32, 20), "right": (16, 40)}
POSE = np.array([0.4, -1.9, 2.6, 0.1, -0.7, 1.3, 0.8, -0.4, -2.2, 1.7, 0.3, 0.9, -1.1, 0.6])  # radians, and grippers
INSTRUCTION = "go left"
SUITE = f"gym:{__name__}:TwoArms"


def joint_robot(action_size=14, state_size=14, **changes):
    robot = RobotSpec(
        cameras=tuple(CAMERA_SIZES),
        state_size=state_size,
        action_low=(-4.0,) * action_size,
        action_high=(4.0,) * action_size,
        idle_action=(0.0,) * action_size,
        control_hz=50,
        camera_sizes=CAMERA_SIZES,
    )
    return replace(robot, **changes)


def frames(rng, *steps):
    return {camera: rng.integers(256, size=(*steps, *size, 3), dtype=np.uint8) for camera, size in CAMERA_SIZES.items()}


def write_demonstrations(folder, robot, constants=None):
    """Write an episode that stays within 0.01 of `POSE`, and return it. `constants` fixes some columns' values."""
    rng = np.random.default_rng(0)
    steps = 24
    states = np.resize(POSE, robot.state_size) + rng.uniform(-0.01, 0.01, (steps, robot.state_size))
    actions = np.resize(POSE, robot.action_size) + rng.uniform(-0.01, 0.01, (steps, robot.action_size))
    for column, value in (constants or {}).items():
        states[:, column] = value
        actions[:, column] = value
    demonstration = Demonstration(INSTRUCTION, frames(rng, steps), states, actions, actions)
    folder.mkdir()
    hdf5.write_task(folder / "task.hdf5", [demonstration], robot)
    return demonstration


def with_assets(checkpoint, folder):
    """Copy a checkpoint in openpi's layout, and add statistics for ALOHA and DROID, as openpi's base models have."""
    shutil.copytree(checkpoint, folder)
    rng = np.random.default_rng(0)
    for asset_id, size in (("trossen", 14), ("lerobot/aloha_sim_transfer_cube_human", 14), ("droid", 8)):
        norm_stats = {}
        for feature in ("state", "actions"):
            mean = rng.uniform(-0.1, 0.1, size)
            std = rng.uniform(0.05, 0.1, size) if feature == "actions" else rng.uniform(1, 2, size)
            statistics = {"mean": mean, "std": std, "q01": mean - 2 * std, "q99": mean + 2 * std}
            norm_stats[feature] = {name: np.pad(row, (0, 32 - size)).tolist() for name, row in statistics.items()}
        (folder / "assets" / asset_id).mkdir(parents=True)
        (folder / "assets" / asset_id / "norm_stats.json").write_text(json.dumps({"norm_stats": norm_stats}))
    return folder


class TwoArms(gym.Env):
    """An episode succeeds if its four actions all stay near `POSE`."""

    def __init__(self):
        self.metadata = {"render_fps": 50}
        self.action_space = gym.spaces.Box(-4, 4, (14,))
        pixels = {camera: gym.spaces.Box(0, 255, (*size, 3), np.uint8) for camera, size in CAMERA_SIZES.items()}
        self.observation_space = gym.spaces.Dict(pixels=gym.spaces.Dict(pixels), state=gym.spaces.Box(-4, 4, (14,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._steps = 0
        return self._observe(), {"instruction": INSTRUCTION}

    def step(self, action):
        self._steps += 1
        strayed = bool(np.abs(action - POSE).max() > 0.2)
        success = self._steps == 4 and not strayed
        return self._observe(), float(success), success or strayed, False, {"success": success}

    def _observe(self):
        return {"pixels": frames(self.np_random), "state": POSE.astype(np.float32)}

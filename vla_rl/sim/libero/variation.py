"""What a task may change about a scene that it shares with others."""

from typing import Protocol

import numpy as np

from vla_rl.sim.perturbation.poses import CameraPose


class SensorNoise(Protocol):
    def corrupt(self, frame: np.ndarray, step: int) -> np.ndarray:
        """Return the scene camera's raw frame as it is seen after so many steps, settling included."""


class Variation:
    """This one changes nothing."""

    def home(self, stock_joints: np.ndarray) -> np.ndarray:
        """Return the joint positions to which a reset brings the arm."""
        return stock_joints

    def camera_pose(self, position: np.ndarray, quaternion: np.ndarray) -> CameraPose | None:
        """Return where the scene camera is, given the pose that the scene's XML has. None leaves it there."""
        return None

    def sensor_noise(self, rng: np.random.RandomState) -> SensorNoise | None:
        """`rng` goes on with the stream that placed the objects."""
        return None

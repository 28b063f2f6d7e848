"""LIBERO-Plus's camera poses and home positions, to the last digit."""

import math
from dataclasses import dataclass
from functools import cache

import mujoco
import numpy as np
from scipy.spatial.transform import Rotation

from vla_rl.sim.libero.variants.plus_list import Changes, View
from vla_rl.sim.libero.variants.plus_noise import NoiseStream
from vla_rl.sim.libero.variation import SensorNoise, Variation
from vla_rl.sim.perturbation.poses import CameraPose, quaternion_to_matrix

_PIVOT = np.array([0, 0, 0.8])  # in every room, however high its table is
_HOMES_PER_LENGTH = 100
_LENGTH_STEP = 0.1  # radians


@dataclass(frozen=True)
class PlusVariation(Variation):
    changes: Changes

    def home(self, stock_joints: np.ndarray) -> np.ndarray:
        """The initial state then overwrites the joints, so only the controller remembers this."""
        number = self.changes.home
        if not number:
            return stock_joints
        direction = _home_directions()[number - 1]
        length = _LENGTH_STEP * math.ceil(number / _HOMES_PER_LENGTH)
        return (stock_joints + direction / np.linalg.norm(direction) * length).round(8)

    def camera_pose(self, position: np.ndarray, quaternion: np.ndarray) -> CameraPose:
        position, quaternion = move_camera(position, quaternion, self.changes.view)
        mujoco.mju_normalize4(quaternion)
        return CameraPose(position, quaternion_to_matrix(quaternion))

    def sensor_noise(self, rng: np.random.RandomState) -> SensorNoise | None:
        return NoiseStream(self.changes.noise, rng) if self.changes.noise else None


@cache
def _home_directions() -> np.ndarray:
    return np.random.RandomState(42).randn(500, 7)


def move_camera(position: np.ndarray, quaternion: np.ndarray, view: View) -> tuple[np.ndarray, np.ndarray]:
    """Every step is rounded. The orbit is made even if it is 0 degrees, so every kind's camera is a little off."""
    if view.elevation:
        rise = Rotation.from_euler("y", -view.elevation, degrees=True)
        position = _rounded(_PIVOT + rise.apply(position - _PIVOT))
        quaternion = _turned(quaternion, rise)
    orbit = Rotation.from_euler("z", view.orbit, degrees=True)
    position = _rounded(orbit.apply(position))
    quaternion = _turned(quaternion, orbit)
    if view.distance_percent != View().distance_percent:
        position = _rounded(_PIVOT + (position - _PIVOT) * (view.distance_percent / 100))
    if view.pan:
        quaternion = _turned(quaternion, Rotation.from_euler("z", view.pan, degrees=True))
    if view.tilt:
        quaternion = _turned(quaternion, Rotation.from_euler("y", -view.tilt, degrees=True))
    return position, quaternion


def _turned(quaternion: np.ndarray, rotation: Rotation) -> np.ndarray:
    turned = rotation * Rotation.from_quat(quaternion, scalar_first=True)
    return _rounded(turned.as_quat(scalar_first=True))


def _rounded(values: np.ndarray) -> np.ndarray:
    """NumPy's own rounding differs from Python's where a scaled value ends in a 5."""
    return np.array([round(value, 4) for value in values.tolist()])

"""Moving a camera for one capture. The model stays as it is, so episodes can share it."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import mujoco
import numpy as np

UP = np.array([0.0, 0.0, 1.0])


class CameraPose(NamedTuple):
    position: np.ndarray
    axes: np.ndarray  # [3, 3]: its columns point to the right, up and backwards

    @classmethod
    def read(cls, camera: Any) -> "CameraPose":
        """`camera` is `data.camera(name)`."""
        return cls(camera.xpos.copy(), camera.xmat.reshape(3, 3).copy())

    def write(self, camera: Any) -> None:
        camera.xpos[:] = self.position
        camera.xmat[:] = self.axes.ravel()

    @property
    def right(self) -> np.ndarray:
        return self.axes[:, 0]

    def turned(self, axis: np.ndarray, degrees: float, pivot: np.ndarray) -> "CameraPose":
        rotation = rotation_matrix(axis, degrees)
        return CameraPose(pivot + rotation @ (self.position - pivot), rotation @ self.axes)


@contextmanager
def camera_at(camera: Any, pose: CameraPose) -> Iterator[None]:
    own_pose = CameraPose.read(camera)
    pose.write(camera)
    try:
        yield
    finally:
        own_pose.write(camera)


def rotation_matrix(axis: np.ndarray, degrees: float) -> np.ndarray:
    """Return the right-handed rotation about a unit vector."""
    quaternion = np.empty(4)
    mujoco.mju_axisAngle2Quat(quaternion, axis, np.radians(degrees))
    return quaternion_to_matrix(quaternion)


def quaternion_to_matrix(quaternion: np.ndarray) -> np.ndarray:
    matrix = np.empty(9)
    mujoco.mju_quat2Mat(matrix, quaternion)
    return matrix.reshape(3, 3)

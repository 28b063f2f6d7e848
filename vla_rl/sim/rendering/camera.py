"""A capture's perspective camera, as a matrix. Pixels count from the bottom left corner of the frame."""

from itertools import product
from typing import Any, NamedTuple

import mujoco
import numpy as np

_BOX_CORNERS = np.array(list(product((-1.0, 1.0), repeat=3)))


class Window(NamedTuple):
    """A rectangle of whole pixels. `right` and `top` lie just outside it."""

    left: int
    bottom: int
    right: int
    top: int

    @property
    def is_empty(self) -> bool:
        return self.left >= self.right or self.bottom >= self.top


class Camera(NamedTuple):
    projection: np.ndarray  # [3, 4], from a point in the world to (x * depth, y * depth, depth)
    eye: np.ndarray
    near: float
    far: float
    window: Window  # the pixels that are drawn

    def project(self, points: np.ndarray) -> np.ndarray:
        return points @ self.projection[:, :3].T + self.projection[:, 3]

    def sides(self) -> np.ndarray:
        """Return the planes [5, 4] around the view. Inside it, ax + by + cz + d is positive for each (a, b, c, d)."""
        x, y, depth = self.projection
        left, bottom, right, top = self.window
        near = depth - (0, 0, 0, 0.99 * self.near)  # with room for rounding
        return np.array([x - left * depth, y - bottom * depth, right * depth - x, top * depth - y, near])

    def may_see(self, hulls: np.ndarray) -> np.ndarray:
        """Flag the convex hulls [hulls, points, 3] that do not lie wholly beyond one side of the view."""
        sides = self.sides()
        is_beyond = hulls @ sides[:, :3].T + sides[:, 3] < 0
        return ~is_beyond.all(axis=-2).any(axis=-1)

    def cropped_to(self, hull: np.ndarray) -> "Camera":
        """Shrink the window to a convex hull [points, 3], with a pixel to spare. It may become empty."""
        if not self.may_see(hull):
            return self._replace(window=Window(0, 0, 0, 0))
        projected = self.project(hull)
        if not np.isfinite(projected).all() or projected[:, 2].min() < self.near:
            return self
        pixels = projected[:, :2] / projected[:, 2:]
        low = np.maximum(np.floor(pixels.min(0)) - 1, self.window[:2])
        high = np.minimum(np.ceil(pixels.max(0)) + 1, self.window[2:])
        return self._replace(window=Window(*map(int, low), *map(int, high)))

    def reflected_in(self, plane: np.ndarray) -> "Camera":
        """Return the camera that sees the world as this one sees the world's mirror image."""
        reflection = np.eye(4)
        reflection[:3] -= 2 * np.outer(plane[:3], plane)
        return self._replace(projection=self.projection @ reflection, eye=reflection[:3] @ [*self.eye, 1])


def read_camera(capture: Any, height: int, width: int) -> Camera:
    camera = mujoco.mjv_averageCamera(*capture.camera)  # of the two eyes
    forward = _unit(camera.forward.astype(float))
    right = _unit(_cross(forward, camera.up.astype(float)))
    up = _cross(right, forward)
    eye = camera.pos.astype(float)

    # The frustum is given by its rectangle on the near plane.
    frustum_height = camera.frustum_top - camera.frustum_bottom
    half_width = camera.frustum_width or frustum_height * width / height / 2
    frustum_left = camera.frustum_center - half_width
    x_row = (camera.frustum_near * right - frustum_left * forward) * width / (2 * half_width)
    y_row = (camera.frustum_near * up - camera.frustum_bottom * forward) * height / frustum_height
    rows = np.array([x_row, y_row, forward])
    projection = np.column_stack([rows, -rows @ eye])
    return Camera(projection, eye, camera.frustum_near, camera.frustum_far, Window(0, 0, width, height))


def box_corners(bounds: np.ndarray, axes: np.ndarray, origins: np.ndarray) -> np.ndarray:
    """Return [boxes, 8, 3] in the world, of `bounds` [boxes, low and high, 3] in frames whose columns are `axes`."""
    centres = (bounds[:, :1] + bounds[:, 1:]) / 2
    half_sizes = (bounds[:, 1:] - bounds[:, :1]) / 2
    return (centres + _BOX_CORNERS * half_sizes) @ axes.transpose(0, 2, 1) + origins[:, None]


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.sqrt(vector @ vector)


def _cross(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    result = np.empty(3)
    mujoco.mju_cross(result, first, second)  # much quicker than NumPy's
    return result

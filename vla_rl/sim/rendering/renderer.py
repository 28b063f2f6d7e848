"""What draws a MuJoCo model, with OpenGL or without."""

from abc import ABC, abstractmethod
from typing import Any

import mujoco
import numpy as np


class Renderer(ABC):
    """Draws images of one compiled model, in two steps.

    `capture` records what a camera sees in an `MjvScene`, which is cheap. `draw` turns that into pixels, which is not.

    `size` is the side of a square, or (height, width). `fast` leaves out shadows, reflections and anti-aliasing.
    """

    def __init__(self, model: Any, size: int | tuple[int, int], fast: bool = False) -> None:
        self._model = model
        self._height, self._width = size if isinstance(size, tuple) else (size, size)
        self._fast = fast
        if fast:
            model.vis.quality.offsamples = 0
            model.vis.quality.shadowsize = 0

        self._camera = mujoco.MjvCamera()
        self._camera.type = mujoco.mjtCamera.mjCAMERA_FIXED
        self.options = mujoco.MjvOption()

    def new_capture(self) -> Any:
        """Return an empty `MjvScene` that is large enough for the model."""
        capture = mujoco.MjvScene(self._model, maxgeom=self._model.ngeom + self._model.nsite + 100)
        if self._fast:
            capture.flags[mujoco.mjtRndFlag.mjRND_SHADOW] = False
            capture.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
        return capture

    def capture(self, data: Any, camera: str, capture: Any) -> None:
        """Overwrite `capture` with what a camera sees of `data`."""
        self._camera.fixedcamid = self._model.camera(camera).id
        mujoco.mjv_updateScene(self._model, data, self.options, None, self._camera, mujoco.mjtCatBit.mjCAT_ALL, capture)

    @abstractmethod
    def draw(self, capture: Any) -> np.ndarray:
        """Return uint8 [height, width, 3] in OpenGL's order, the bottom row first."""

    def close(self) -> None:  # noqa: B027  (optional)
        """Free at once what the garbage collector would free late."""

"""Reading stock LIBERO's cameras, and switching them off for steps whose images nobody needs."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from tests.support.libero import IMAGE_KEYS

Sensor = Callable[[dict[str, Any]], np.ndarray]


def stock_images(observation: dict[str, np.ndarray]) -> list[np.ndarray]:
    """Return the scene's and the wrist's image, turned by 180 degrees as policies see them."""
    return [observation[key][::-1, ::-1] for key in IMAGE_KEYS.values()]


class CameraSwitch:
    """Makes an environment's cameras return an old image while `enabled` is false.

    robosuite can disable an observable too, but that would reset its clock.
    """

    def __init__(self) -> None:
        self.enabled = True

    def attach(self, env: Any) -> None:
        """Take control of the cameras. Call this after a reset, which makes new ones."""
        for key in IMAGE_KEYS.values():
            observable = env.env._observables[key]
            observable._sensor = self._wrap(observable._sensor, observable.obs)

    def _wrap(self, sensor: Sensor, old_image: np.ndarray) -> Sensor:
        @wraps(sensor)
        def switched_sensor(cache: dict[str, Any]) -> np.ndarray:
            return sensor(cache) if self.enabled else old_image

        return switched_sensor

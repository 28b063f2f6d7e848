"""An episode on its way to a dataset, and one that is still in its files. Nothing here imports torch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Demonstration:
    """Row t holds what was seen before action t."""

    instruction: str
    images: dict[str, np.ndarray]  # upright uint8 [T, height, width, 3], by camera
    states: np.ndarray  # [T, 8]
    actions: np.ndarray  # [T, 7], as executed
    labels: np.ndarray  # [T, 7], as the demonstrator meant them
    success: bool = True


@dataclass(frozen=True)
class StoredEpisode:
    """As stored, except that the frames are read only when they are wanted."""

    instruction: str
    frames: dict[str, Callable[[], np.ndarray]]  # by camera
    states: np.ndarray
    labels: np.ndarray
    success: bool
    orientation: str  # what its format says that the frames need: a value of `demos.orientation`

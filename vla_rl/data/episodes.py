"""The forms that an episode takes on its way into and out of a dataset. Nothing here imports torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

FrameLoader = Callable[[], np.ndarray]  # reads one camera's frames of one episode

# The axes of [steps, height, width, 3] that each value of `demos.orientation` reverses.
_REVERSED_AXES = {"upright": (), "rotate": (1, 2), "flip": (1,), "mirror": (2,)}


@dataclass(frozen=True)
class Demonstration:
    """A whole episode in memory. Row t holds what was seen before action t."""

    instruction: str
    images: dict[str, np.ndarray]  # upright uint8 [steps, height, width, 3], by camera
    states: np.ndarray  # [steps, state size]
    actions: np.ndarray  # [steps, action size], as executed
    labels: np.ndarray  # [steps, action size], as the demonstrator meant them
    success: bool = True


@dataclass(frozen=True)
class StoredEpisode:
    """An episode as a dataset stores it. Its frames stay in their files until they are needed."""

    instruction: str
    frame_loaders: dict[str, FrameLoader]  # by camera
    states: np.ndarray  # [steps, state size]
    labels: np.ndarray  # [steps, action size]
    success: bool
    orientation: str  # what makes the frames upright, according to the format: a value of `demos.orientation`

    @property
    def steps(self) -> int:
        return len(self.labels)


class LoadedEpisode(NamedTuple):
    """A stored episode whose frames have been read."""

    episode: StoredEpisode
    frames: dict[str, np.ndarray]  # upright uint8 [steps, height, width, 3], by camera


def reorient(frames: np.ndarray, orientation: str) -> np.ndarray:
    """Return a view of frames [steps, height, width, 3] with a `demos.orientation` applied. Each undoes itself."""
    return np.flip(frames, _REVERSED_AXES[orientation])

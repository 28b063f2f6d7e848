"""Image transforms that any family can use. They run in simulator workers, so nothing here imports torch."""

from dataclasses import dataclass

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class Resize:
    """To a square, ignoring the aspect."""

    size: int
    method: Image.Resampling = Image.Resampling.BICUBIC

    def __call__(self, image: np.ndarray) -> np.ndarray:
        if image.shape[:2] == (self.size, self.size):
            return image
        return np.asarray(Image.fromarray(image).resize((self.size, self.size), self.method))


def resample(image: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """A separable filter, in float32. Each matrix is [outputs, inputs] of weights."""
    planes = image.astype(np.float32).transpose(2, 0, 1)
    return (rows @ np.ascontiguousarray(planes) @ columns.T).transpose(1, 2, 0)


def bilinear_weights(positions: np.ndarray, inputs: int) -> np.ndarray:
    """Samples at `positions`, without antialiasing."""
    distance = np.abs(positions.clip(0, inputs - 1)[:, None] - np.arange(inputs))
    return (1 - distance).clip(min=0).astype(np.float32)


def to_bytes(image: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(image.round().clip(0, 255), np.uint8)

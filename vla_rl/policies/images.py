"""Image transforms that any family can use. They run in simulator workers, so nothing here imports torch."""

from dataclasses import dataclass

import numpy as np
from PIL import Image


@dataclass(frozen=True)
class Resize:
    """Resizes a uint8 image [height, width, 3] to a square, ignoring its aspect ratio."""

    size: int
    method: Image.Resampling = Image.Resampling.BICUBIC

    def __call__(self, image: np.ndarray) -> np.ndarray:
        if image.shape[:2] == (self.size, self.size):
            return image
        resized = Image.fromarray(image).resize((self.size, self.size), self.method)
        return np.asarray(resized)


def resample(image: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Apply a separable filter to an image [height, width, channels], in float32.

    `rows` holds the weights [new height, height], and `columns` the weights [new width, width].
    """
    channels_first = np.ascontiguousarray(image.astype(np.float32).transpose(2, 0, 1))
    filtered = rows @ channels_first @ columns.T
    return filtered.transpose(1, 2, 0)


def bilinear_weights(positions: np.ndarray, inputs: int) -> np.ndarray:
    """Return weights [len(positions), inputs] that sample a line of pixels at `positions`, without antialiasing."""
    positions = positions.clip(0, inputs - 1)
    distance = np.abs(positions[:, None] - np.arange(inputs))
    return (1 - distance).clip(min=0).astype(np.float32)


def to_bytes(image: np.ndarray) -> np.ndarray:
    """Round and clip a floating-point image in [0, 255] to uint8."""
    return np.ascontiguousarray(image.round().clip(0, 255), np.uint8)

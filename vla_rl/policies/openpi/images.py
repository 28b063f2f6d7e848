"""Resizing with black bars, as openpi and LeRobot do. It runs in simulator workers, so nothing here imports torch."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from vla_rl.policies.images import bilinear_weights, resample, to_bytes


@dataclass(frozen=True)
class ResizeWithPad:
    """Fits a uint8 image into the middle of a black square, and keeps its aspect ratio."""

    size: int
    antialias: bool  # openpi's resize is antialiased, and LeRobot's is not

    def __call__(self, image: np.ndarray) -> np.ndarray:
        old_height, old_width = image.shape[:2]
        if old_height == old_width == self.size:
            return image

        ratio = max(old_height, old_width) / self.size
        height = max(1, int(old_height / ratio))
        width = max(1, int(old_width / ratio))
        if self.antialias:
            resized = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
        else:
            row_weights = _resize_weights(old_height, height)
            column_weights = _resize_weights(old_width, width)
            resized = to_bytes(resample(image, row_weights, column_weights))

        top = (self.size - height) // 2
        left = (self.size - width) // 2
        padded = np.zeros((self.size, self.size, 3), np.uint8)
        padded[top : top + height, left : left + width] = resized
        return padded


def _resize_weights(input_size: int, output_size: int) -> np.ndarray:
    """Return the bilinear weights [output size, input size] that sample one axis at the output pixels' centres."""
    positions = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    return bilinear_weights(positions, input_size)

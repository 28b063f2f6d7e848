"""Resizing with bars, as openpi and LeRobot do. It runs in simulator workers, so nothing here imports torch."""

from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np
from PIL import Image

from vla_rl.policies.images import bilinear_weights, resample, to_bytes

# Bars are black and on both sides, or black and on one, or on both and darker than a byte can hold.
Bars = Literal["centred", "top_left", "below_black"]
BAR_MARKER = (0, 0, 1)  # the colour that stands for a bar below black, until the image becomes floats
BELOW_BLACK = -3.0  # where black is -1 and white is 1


@dataclass(frozen=True)
class ResizeWithPad:
    """Fits a uint8 image into a square, and keeps its aspect ratio."""

    size: int
    antialias: bool  # openpi's resize is antialiased, and LeRobot's is not
    bars: Bars = "centred"
    rounds: bool = True  # else a resize without antialiasing gives float32, from 0 to 255
    pads: ClassVar[bool] = True  # so a frame that a client has padded is no mistake

    def __call__(self, image: np.ndarray) -> np.ndarray:
        resized = self._resize(image)
        if self.bars == "below_black":
            has_marker_colour = (resized == BAR_MARKER).all(-1, keepdims=True)
            resized = np.where(has_marker_colour, np.uint8(0), resized)  # so that it is not taken for a bar
        height, width = resized.shape[:2]
        if height == width == self.size:
            return resized

        top = self.size - height
        left = self.size - width
        if self.bars != "top_left":
            top //= 2
            left //= 2
        bar_colour = BAR_MARKER if self.bars == "below_black" else 0
        padded = np.full((self.size, self.size, 3), bar_colour, resized.dtype)
        padded[top : top + height, left : left + width] = resized
        return padded

    def _resize(self, image: np.ndarray) -> np.ndarray:
        old_height, old_width = image.shape[:2]
        if old_height == old_width == self.size:
            return image

        ratio = max(old_height, old_width) / self.size
        height = max(1, int(old_height / ratio))
        width = max(1, int(old_width / ratio))
        if self.antialias:
            return np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
        row_weights = _resize_weights(old_height, height)
        column_weights = _resize_weights(old_width, width)
        resized = resample(image, row_weights, column_weights)
        return to_bytes(resized) if self.rounds else resized


def _resize_weights(input_size: int, output_size: int) -> np.ndarray:
    """Return the bilinear weights [output size, input size] that sample one axis at the output pixels' centres."""
    positions = (np.arange(output_size) + 0.5) * input_size / output_size - 0.5
    return bilinear_weights(positions, input_size)

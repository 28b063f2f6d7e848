"""Resizing with black bars, as openpi and LeRobot do. Nothing here imports torch."""

from dataclasses import dataclass

import numpy as np
from PIL import Image

from vla_rl.policies.images import bilinear_weights, resample, to_bytes


@dataclass(frozen=True)
class ResizeWithPad:
    size: int
    antialias: bool  # openpi's is antialiased, and LeRobot's is not

    def __call__(self, image: np.ndarray) -> np.ndarray:
        old = image.shape[:2]
        if old == (self.size, self.size):
            return image
        ratio = max(old) / self.size
        height, width = (int(side / ratio) for side in old)
        if self.antialias:
            small = np.asarray(Image.fromarray(image).resize((width, height), Image.Resampling.BILINEAR))
        else:
            small = to_bytes(resample(image, _weights(old[0], height), _weights(old[1], width)))
        top, left = (self.size - height) // 2, (self.size - width) // 2
        padded = np.zeros((self.size, self.size, 3), np.uint8)
        padded[top : top + height, left : left + width] = small
        return padded


def _weights(inputs: int, outputs: int) -> np.ndarray:
    return bilinear_weights((np.arange(outputs) + 0.5) * inputs / outputs - 0.5, inputs)

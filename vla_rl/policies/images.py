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

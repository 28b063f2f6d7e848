"""OpenVLA's evaluation pipeline for images, which upstream runs in TensorFlow.

It runs in simulator workers, so nothing here imports torch. Images are uint8 [height, width, 3].
"""

import io
import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import simplejpeg
from PIL import Image

from vla_rl.policies.images import bilinear_weights, resample, to_bytes

_CROP_SIDE = math.sqrt(0.9)  # keeps 90% of the area, as the augmentation in training did


@dataclass(frozen=True)
class EvalTransform:
    """Compresses an image, resizes it to a square of `size` pixels, and crops its centre."""

    size: int
    always_compress: bool  # OFT skips the JPEG round trip when the image has the right size already

    def __call__(self, image: np.ndarray) -> np.ndarray:
        if self.always_compress or image.shape[:2] != (self.size, self.size):
            image = jpeg_round_trip(image)
            image = lanczos_resize(image, self.size)
        return centre_crop(image)


def jpeg_round_trip(image: np.ndarray) -> np.ndarray:
    """Encode and decode the image, because the training data was stored as JPEG.

    TensorFlow decodes with the fast discrete cosine transform, which simplejpeg offers and Pillow does not.
    """
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, "JPEG", quality=95, subsampling="4:2:0")
    decoded: np.ndarray = simplejpeg.decode_jpeg(encoded.getvalue(), fastdct=True, fastupsample=False)
    return decoded


def lanczos_resize(image: np.ndarray, size: int) -> np.ndarray:
    """Resize to a square with the antialiased Lanczos-3 filter, and round once, at the end.

    Pillow rounds between its two passes, which moves pixels by up to 15 levels.
    """
    row_weights = _lanczos_weights(image.shape[0], size)
    column_weights = _lanczos_weights(image.shape[1], size)
    return to_bytes(resample(image, row_weights, column_weights))


def centre_crop(image: np.ndarray) -> np.ndarray:
    """Crop the centre of a square image, and scale it back to the image's size."""
    weights = _crop_weights(len(image))
    cropped = resample(image, weights, weights).clip(0, 255)
    # TensorFlow turns a value v in [0, 1] into the byte floor(255.5 * v).
    return np.ascontiguousarray(cropped * np.float32(255.5 / 255), np.uint8)


@cache
def _lanczos_weights(input_size: int, output_size: int) -> np.ndarray:
    """Return the weight of each input pixel in each output pixel along one axis, as [output size, input size]."""
    step = input_size / output_size
    input_centres = np.arange(input_size) + 0.5
    output_centres = (np.arange(output_size)[:, None] + 0.5) * step
    distance = (input_centres - output_centres) / max(step, 1)
    weights = np.sinc(distance) * np.sinc(distance / 3) * (np.abs(distance) < 3)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@cache
def _crop_weights(size: int) -> np.ndarray:
    margin = (size - 1) * (1 - _CROP_SIDE) / 2
    positions = margin + np.arange(size) * _CROP_SIDE
    return bilinear_weights(positions, size)

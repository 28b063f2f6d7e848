"""OpenVLA's evaluation pipeline for images, which upstream runs in TensorFlow. Nothing here imports torch."""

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
    size: int
    always_compress: bool  # OFT skips the JPEG round trip when the image has the right size already

    def __call__(self, image: np.ndarray) -> np.ndarray:
        if self.always_compress or image.shape[:2] != (self.size, self.size):
            image = lanczos_resize(jpeg_round_trip(image), self.size)
        return centre_crop(image)


def jpeg_round_trip(image: np.ndarray) -> np.ndarray:
    """The training data was stored as JPEG. TensorFlow decodes with the fast DCT, which Pillow does not offer."""
    encoded = io.BytesIO()
    Image.fromarray(image).save(encoded, "JPEG", quality=95, subsampling="4:2:0")
    decoded: np.ndarray = simplejpeg.decode_jpeg(encoded.getvalue(), fastdct=True, fastupsample=False)
    return decoded


def lanczos_resize(image: np.ndarray, size: int) -> np.ndarray:
    """Rounds once, at the end. Pillow rounds between its two passes, which moves pixels by up to 15 levels."""
    return to_bytes(resample(image, _lanczos_weights(image.shape[0], size), _lanczos_weights(image.shape[1], size)))


def centre_crop(image: np.ndarray) -> np.ndarray:
    weights = _crop_weights(len(image))
    return np.ascontiguousarray(resample(image, weights, weights).clip(0, 255) * np.float32(255.5 / 255), np.uint8)


@cache
def _lanczos_weights(inputs: int, outputs: int) -> np.ndarray:
    step = inputs / outputs
    x = (np.arange(inputs) + 0.5 - (np.arange(outputs)[:, None] + 0.5) * step) / max(step, 1)
    weights = np.sinc(x) * np.sinc(x / 3) * (np.abs(x) < 3)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


@cache
def _crop_weights(size: int) -> np.ndarray:
    return bilinear_weights((size - 1) * (1 - _CROP_SIDE) / 2 + np.arange(size) * _CROP_SIDE, size)

"""LIBERO-Plus's five corruptions of a frame, at ten levels each, after ImageNet-C (arXiv 1903.12261).

The order of the arithmetic and of the draws decides the last grey level, so it must not change.
"""

import copy
import math
from abc import ABC, abstractmethod
from typing import Any

import numba
import numpy as np
from scipy import ndimage

_LEVELS = 10


class Corruption(ABC):
    def __init__(self, level: int) -> None:
        self.level = level  # from 1

    def draw(self, rng: np.random.RandomState, side: int) -> Any:
        """Return the random numbers that one frame takes."""
        return None

    @abstractmethod
    def apply(self, frame: np.ndarray, draws: Any) -> np.ndarray: ...

    def at_level(self, values: tuple[Any, ...]) -> Any:
        return values[self.level - 1]


class MotionBlur(Corruption):
    _RADII = (5, 8, 10, 12, 15, 18, 20, 25, 30, 35)
    _SIGMAS = (2, 3, 4, 5, 6, 8, 10, 12, 15, 20)

    def draw(self, rng: np.random.RandomState, side: int) -> float:
        return math.radians(rng.uniform(-45, 45))

    def apply(self, frame: np.ndarray, draws: float) -> np.ndarray:
        reach = 2 * self.at_level(self._RADII)
        weights = np.exp(-(np.arange(reach + 1) ** 2) / (2 * self.at_level(self._SIGMAS) ** 2))
        padded = np.pad(frame, ((reach, reach), (reach, reach), (0, 0)), mode="edge")
        side = len(frame)
        blurred = np.zeros(frame.shape)
        for distance, weight in enumerate(weights / weights.sum()):
            top = reach + math.ceil(distance * math.sin(draws) - 0.5)
            left = reach + math.ceil(distance * math.cos(draws) - 0.5)
            blurred += weight * padded[top : top + side, left : left + side]
        return (np.round(257 * blurred) // 257).astype(np.uint8)  # ImageMagick goes through 16 bits


class GaussianBlur(Corruption):
    def apply(self, frame: np.ndarray, draws: None) -> np.ndarray:
        return _to_bytes(_blur(frame / 255, self.level))


class ZoomBlur(Corruption):
    _STOPS = (1.11, 1.16, 1.21, 1.26, 1.31, 1.36, 1.41, 1.46, 1.51, 1.56)
    _STEPS = (0.01, 0.01, 0.02, 0.02, 0.03, 0.01, 0.01, 0.02, 0.02, 0.03)

    def apply(self, frame: np.ndarray, draws: None) -> np.ndarray:
        image = (frame / 255).astype(np.float32)
        factors = np.arange(1, self.at_level(self._STOPS), self.at_level(self._STEPS))
        total = np.zeros_like(image)
        for factor in factors:
            centre = _crop_centre(image, math.ceil(len(image) / factor))
            enlarged = np.dstack([ndimage.zoom(centre[..., channel], factor, order=1) for channel in range(3)])
            total += _crop_centre(enlarged, len(image))
        return _to_bytes((image + total) / (len(factors) + 1))


class Fog(Corruption):
    _DECAYS = (3, 2.8, 2.5, 2.2, 2, 1.8, 1.6, 1.5, 1.4, 1.3)
    _MAP_SIDE = 256

    def draw(self, rng: np.random.RandomState, side: int) -> np.ndarray:
        return rng.random_sample(self._MAP_SIDE**2 - 1)  # for every point of the map but the first

    def apply(self, frame: np.ndarray, draws: np.ndarray) -> np.ndarray:
        image = frame / 255
        strength = self.level / 2
        brightest = image.max()
        places = np.arange(len(frame)) % self._MAP_SIDE  # the map wraps, so it also covers a larger frame
        density = self._density_map(draws)[np.ix_(places, places)]
        return _to_bytes((image + strength * density[..., None]) * brightest / (brightest + strength))

    def _density_map(self, draws: np.ndarray) -> np.ndarray:
        """Double a wrapping grid again and again. A new point is the mean of four neighbours, and some roughness."""
        grid = np.zeros((1, 1))
        roughness = 100.0
        while len(grid) < self._MAP_SIDE:
            shares, draws = np.split(draws, [3 * grid.size])
            offsets = roughness * (-roughness + 2 * roughness * shares.reshape(3, *grid.shape))
            vertical_pairs = _plus_next(grid, axis=0)
            centres = _plus_next(vertical_pairs, axis=1) / 4 + offsets[0]

            doubled = np.empty((2 * len(grid), 2 * len(grid)))
            doubled[::2, ::2] = grid
            doubled[1::2, 1::2] = centres
            doubled[::2, 1::2] = (centres + np.roll(centres, 1, axis=0) + _plus_next(grid, axis=1)) / 4 + offsets[1]
            doubled[1::2, ::2] = (centres + np.roll(centres, 1, axis=1) + vertical_pairs) / 4 + offsets[2]
            grid = doubled
            roughness /= self.at_level(self._DECAYS)
        grid -= grid.min()
        return grid / grid.max()


class GlassBlur(Corruption):
    _SIGMAS = (0.5, 0.7, 0.9, 1, 1.1, 1.3, 1.5, 1.8, 2.2, 2.5)
    _REACHES = (1, 1, 2, 2, 3, 3, 4, 4, 5, 5)
    _PASSES = (3, 3, 3, 2, 2, 2, 2, 2, 1, 1)

    def draw(self, rng: np.random.RandomState, side: int) -> np.ndarray:
        reach = self.at_level(self._REACHES)
        inner_side = max(0, side - 2 * reach)
        return rng.randint(-reach, reach, (self.at_level(self._PASSES), inner_side, inner_side, 2))

    def apply(self, frame: np.ndarray, draws: np.ndarray) -> np.ndarray:
        sigma = self.at_level(self._SIGMAS)
        pixels = _to_bytes(_blur(frame / 255, sigma))
        _copy_from_neighbours(pixels, draws, len(frame) - self.at_level(self._REACHES))
        return _to_bytes(_blur(pixels / 255, sigma))


_CORRUPTIONS: tuple[type[Corruption], ...] = (MotionBlur, GaussianBlur, ZoomBlur, Fog, GlassBlur)


class NoiseStream:
    """The benchmark draws one frame's numbers at the reset and at every step, whether or not the frame is looked at."""

    def __init__(self, number: int, rng: np.random.RandomState) -> None:
        """`number` is the one in the variant's name, from 1 to 50."""
        kind, level = divmod(number - 1, _LEVELS)
        self._corruption = _CORRUPTIONS[kind](level + 1)
        self._first_rng = rng
        self._draws: Any = None  # those of `_drawn_step`
        self._rewind()

    def corrupt(self, frame: np.ndarray, step: int) -> np.ndarray:
        if step < self._drawn_step:  # a snapshot was restored
            self._rewind()
        while self._drawn_step < step:
            self._draws = self._corruption.draw(self._rng, len(frame))
            self._drawn_step += 1
        return self._corruption.apply(frame, self._draws)

    def _rewind(self) -> None:
        self._rng = copy.deepcopy(self._first_rng)
        self._drawn_step = -1


@numba.njit(cache=True)
def _copy_from_neighbours(pixels: np.ndarray, offsets: np.ndarray, last: int) -> None:
    """Go backwards from row and column `last`. A pixel may be copied from one that has already been replaced."""
    for pass_offsets in offsets:
        for rows_done in range(len(pass_offsets)):
            for columns_done in range(len(pass_offsets)):
                right, down = pass_offsets[rows_done, columns_done]
                row = last - rows_done
                column = last - columns_done
                pixels[row, column] = pixels[row + down, column + right]


def _blur(image: np.ndarray, sigma: float) -> np.ndarray:
    return ndimage.gaussian_filter(image, (sigma, sigma, 0), mode="nearest")


def _crop_centre(image: np.ndarray, side: int) -> np.ndarray:
    margin = (len(image) - side) // 2
    return image[margin : margin + side, margin : margin + side]


def _plus_next(grid: np.ndarray, axis: int) -> np.ndarray:
    return grid + np.roll(grid, -1, axis)


def _to_bytes(image: np.ndarray) -> np.ndarray:
    return (image.clip(0, 1) * 255).astype(np.uint8)

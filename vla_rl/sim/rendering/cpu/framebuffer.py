"""The samples of a frame, in tiles of 16, which are tested against a triangle all at once.

With anti-aliasing, a tile is 2 by 2 pixels of four samples each. Without, it is 4 by 4 pixels.
"""

from typing import Any, NamedTuple

import numpy as np

from vla_rl.sim.rendering.camera import Window
from vla_rl.sim.rendering.cpu.jit import inline, kernel

SAMPLES = 16
NOTHING = 0

# `nearness` is 1 / depth, which is linear across the screen. `id` is the nearest triangle's, or `NOTHING`.
TILE = np.dtype([("nearness", np.float32, SAMPLES), ("id", np.uint32, SAMPLES)])

_ROTATED_GRID = np.array([(3, 1), (7, 3), (1, 5), (5, 7)]) / 8  # where Mesa puts a pixel's four samples
_CENTRE = np.array([(0.5, 0.5)])
_CACHE_LINE = 64


class Layout(NamedTuple):
    tile_size: int  # pixels along a side
    pixel_samples: int
    offsets: np.ndarray  # [x and y, SAMPLES], from the tile's corner. A pixel's samples follow one another


class Framebuffer(NamedTuple):
    tiles: np.ndarray  # [rows, columns] of `TILE`
    colors: np.ndarray  # [rows, columns, SAMPLES], packed as texels are


def make_layout(anti_aliasing: bool) -> Layout:
    tile_size, pattern = (2, _ROTATED_GRID) if anti_aliasing else (4, _CENTRE)
    pixels = np.array([(x, y) for y in range(tile_size) for x in range(tile_size)])
    offsets = (pixels[:, None] + pattern).reshape(SAMPLES, 2)
    return Layout(tile_size, len(pattern), np.ascontiguousarray(offsets.T, np.float32))


def make_framebuffer(height: int, width: int, layout: Layout) -> Framebuffer:
    rows = -(-height // layout.tile_size)
    columns = -(-width // layout.tile_size)
    size = rows * columns * TILE.itemsize
    memory = np.zeros(size + _CACHE_LINE, np.uint8)
    aligned = memory[-memory.ctypes.data % _CACHE_LINE :][:size]
    return Framebuffer(aligned.view(TILE).reshape(rows, columns), np.zeros((rows, columns, SAMPLES), np.uint32))


@inline
def tile_ranges(window: Window, layout: Layout) -> tuple[range, range]:
    """Return the rows and the columns of the tiles that a window touches."""
    size = layout.tile_size
    rows = range(np.uint64(window.bottom // size), np.uint64((window.top + size - 1) // size))
    columns = range(np.uint64(window.left // size), np.uint64((window.right + size - 1) // size))
    return rows, columns


@kernel
def clear(tiles: np.ndarray, layout: Layout, window: Window, nearness: Any) -> None:
    rows, columns = tile_ranges(window, layout)
    for row in rows:
        for column in columns:
            tile = tiles[row, column]
            for sample in range(SAMPLES):
                tile.nearness[sample] = nearness
                tile.id[sample] = NOTHING


@kernel
def forget_ids(source: np.ndarray, tiles: np.ndarray, layout: Layout, window: Window) -> None:
    """Begin a layer in front of `source`: take over its depths, and none of its triangles."""
    rows, columns = tile_ranges(window, layout)
    for row in rows:
        for column in columns:
            tile = tiles[row, column]
            for sample in range(SAMPLES):
                tile.nearness[sample] = source[row, column].nearness[sample]
                tile.id[sample] = NOTHING


@kernel
def resolve(colors: np.ndarray, layout: Layout, pixels: np.ndarray) -> None:
    """Average each pixel's samples into uint8 [height, width, 3]."""
    height, width, _ = pixels.shape
    shift = np.uint64(1 if layout.tile_size == 2 else 2)
    within_tile = np.uint64(layout.tile_size - 1)
    for y in range(np.uint64(height)):
        for x in range(np.uint64(width)):
            samples = colors[y >> shift, x >> shift]
            first = (((y & within_tile) << shift) + (x & within_tile)) * np.uint64(layout.pixel_samples)
            color = samples[first]
            if layout.pixel_samples > 1:
                color = _mean_of_four(samples[first:])
            pixels[y, x, 0] = color
            pixels[y, x, 1] = color >> 8
            pixels[y, x, 2] = color >> 16


@inline
def _mean_of_four(colors: np.ndarray) -> Any:
    """Average packed colours. Every other byte is summed at a time, which leaves room for the carries."""
    red_and_blue = 0x020002  # rounds to the nearest
    green = 0x000200
    for index in range(4):
        red_and_blue += colors[index] & 0xFF00FF
        green += colors[index] & 0x00FF00
    return np.uint32(((red_and_blue >> 2) & 0xFF00FF) | ((green >> 2) & 0x00FF00))

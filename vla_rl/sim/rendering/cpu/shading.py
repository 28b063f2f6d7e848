"""Colouring the samples. A fragment, which is a triangle's part of a pixel, is shaded at the pixel's centre."""

from typing import Any, NamedTuple

import numpy as np

from vla_rl.sim.rendering.camera import Window
from vla_rl.sim.rendering.cpu.framebuffer import SAMPLES, Framebuffer, Layout, tile_ranges
from vla_rl.sim.rendering.cpu.jit import HALF, ONE, ZERO, inline, kernel, whole_vectors
from vla_rl.sim.rendering.cpu.sampling import BATCH, LOOKUPS, sample_textures, set_lookup
from vla_rl.sim.rendering.cpu.surfaces import Surfaces
from vla_rl.sim.rendering.cpu.textures import Textures
from vla_rl.sim.rendering.cpu.vectors import Vector, add, clamp, dot, load, scale, store_lane

FRAGMENTS = np.dtype(
    [
        ("of_sample", np.uint32, BATCH),  # the fragment that colours each sample of the batch
        ("id", np.uint32, BATCH),
        ("pixel", np.uint32, BATCH),  # counted through the batch's tiles
        ("light", np.float32, (3, BATCH)),  # times the nearness
        ("nearness", np.float32, BATCH),
        ("alpha", np.float32, BATCH),
        ("color", np.uint32, BATCH),
    ]
)
_BATCH_TILES = BATCH // SAMPLES


class ShadingMemory(NamedTuple):
    fragments: np.ndarray  # one of `FRAGMENTS`
    lookups: np.ndarray  # one of `LOOKUPS`


def make_shading_memory() -> ShadingMemory:
    return ShadingMemory(np.zeros(1, FRAGMENTS), np.zeros(1, LOOKUPS))


@kernel
def shade(
    target: Framebuffer,
    window: Window,
    layout: Layout,
    surfaces: Surfaces,
    textures: Textures,
    blends: bool,
    memory: ShadingMemory,
) -> None:
    """Colour the window's samples by their triangles. If it `blends`, by their alpha, over the colours so far."""
    fragments = memory.fragments[0]
    lookups = memory.lookups[0]
    rows, columns = tile_ranges(window, layout)
    for row in rows:
        for first_column in range(np.int64(columns.start), np.int64(columns.stop), _BATCH_TILES):
            end_column = min(first_column + _BATCH_TILES, np.int64(columns.stop))
            count = _list_fragments(target.tiles[row, first_column:end_column], layout, fragments)
            for lane in range(count):
                x, y = _pixel_centre(np.int64(row), first_column, fragments.pixel[lane], layout)
                surface = surfaces.records[surfaces.slots[fragments.id[lane]]]
                _interpolate(surface, x, y, textures, fragments, lookups, lane)

            sample_textures(lookups, count, textures.texels)
            for lane in range(whole_vectors(count)):
                fragments.color[lane] = _modulate(fragments, lookups, lane)
            _write_samples(fragments, blends, target.colors[row, first_column:end_column])


@inline
def _list_fragments(tiles: np.ndarray, layout: Layout, fragments: Any) -> int:
    """Begin a fragment with each pixel, and wherever a sample's triangle differs from the one before it."""
    pixel_shift = np.uint64(2 if layout.pixel_samples > 1 else 0)
    within_pixel = layout.pixel_samples - 1
    count = 0
    for index in range(len(tiles)):
        ids = tiles[index].id
        for sample in range(SAMPLES):
            begins_pixel = (sample & within_pixel) == 0
            count += begins_pixel | (ids[sample] != ids[max(sample - 1, 0)])
            lane = np.uint64(count - 1)
            fragments.id[lane] = ids[sample]
            fragments.pixel[lane] = np.uint64(index * SAMPLES + sample) >> pixel_shift
            fragments.of_sample[index * SAMPLES + sample] = lane
    return count


@inline
def _pixel_centre(row: int, first_column: int, pixel: Any, layout: Layout) -> tuple[Any, Any]:
    bits = layout.tile_size >> 1  # of a pixel's x or y within its tile
    within_tile = layout.tile_size - 1
    column = first_column + (pixel >> (2 * bits))
    x = (column << bits) + (pixel & within_tile)
    y = (row << bits) + ((pixel >> bits) & within_tile)
    return np.float32(x) + HALF, np.float32(y) + HALF


@inline
def _at(rows: np.ndarray, x: Any, y: Any) -> Vector:
    return add(add(load(rows[2]), scale(load(rows[0]), x)), scale(load(rows[1]), y))


@inline
def _interpolate(
    surface: Any, centre_x: Any, centre_y: Any, textures: Textures, fragments: Any, lookups: Any, lane: int
) -> None:
    x = centre_x - surface.origin[0]
    y = centre_y - surface.origin[1]
    store_lane(fragments.light, lane, _at(surface.color, x, y))
    fragments.nearness[lane] = dot(load(surface.nearness), (x, y, ONE))
    fragments.alpha[lane] = surface.alpha
    rows = surface.coordinates
    set_lookup(lookups, lane, textures.textures[surface.texture], _at(rows, x, y), load(rows[0]), load(rows[1]))


@inline
def _modulate(fragments: Any, lookups: Any, lane: int) -> Any:
    """Multiply the texture by the light, and pack the result as a texel."""
    depth = ONE / fragments.nearness[lane]
    red = _to_byte(lookups.color[0, lane], fragments.light[0, lane] * depth)
    green = _to_byte(lookups.color[1, lane], fragments.light[1, lane] * depth)
    blue = _to_byte(lookups.color[2, lane], fragments.light[2, lane] * depth)
    alpha = _to_byte(lookups.color[3, lane], fragments.alpha[lane])
    return np.uint32(red | (green << 8) | (blue << 16) | (alpha << 24))


@inline
def _to_byte(texel: Any, light: Any) -> Any:
    # A pixel's centre may lie outside its triangle, where the light leaves [0, 1].
    return np.int32(clamp(texel * light, ZERO, np.float32(255)) + HALF)


@inline
def _write_samples(fragments: Any, blends: bool, colors: np.ndarray) -> None:
    for index in range(len(colors)):
        for sample in range(SAMPLES):
            color = fragments.color[fragments.of_sample[index * SAMPLES + sample]]
            colors[index, sample] = _blend(colors[index, sample], color) if blends else color


@inline
def _blend(behind: Any, color: Any) -> Any:
    alpha = color >> 24
    blended = 0
    for shift in (0, 8, 16):
        weighted_sum = alpha * ((color >> shift) & 255) + (255 - alpha) * ((behind >> shift) & 255)
        blended |= ((weighted_sum + 127) // 255) << shift
    return np.uint32(blended)

"""Trilinear sampling of flat and cube textures, for a batch of fragments at a time.

A fragment reads 8 taps: the four nearest texels in each of the two nearest levels of the mipmap. Unlike Mesa, it
does not blend across the edge between two faces of a cube.
"""

from typing import Any

import numpy as np

from vla_rl.sim.rendering.cpu.jit import HALF, ONE, ZERO, inline, whole_vectors
from vla_rl.sim.rendering.cpu.textures import TEXTURE, level_offset
from vla_rl.sim.rendering.cpu.vectors import Vector, clamp, load_lane, rough_log2, store_lane

BATCH = 480  # fragments. A power of two would put all fields in the same lines of the processor's cache
TAPS = 8

# `point` is (u, v, 1) times any number for a flat texture, and a direction for a cube. From one pixel to the next, it
# changes by `along_x` or `along_y`.
LOOKUPS = np.dtype(
    [
        *((name, np.float32, (3, BATCH)) for name in ("point", "along_x", "along_y")),
        *((name, np.int32, BATCH) for name in TEXTURE.names or ()),
        *((name, np.float32, BATCH) for name in ("u", "v", "level")),
        ("taps", np.uint32, (TAPS, BATCH)),  # first each texel's index, and then the texel
        ("weights", np.float32, (TAPS, BATCH)),
        ("color", np.float32, (4, BATCH)),  # the result, from 0 to 255
    ]
)


@inline
def set_lookup(lookups: Any, lane: int, texture: Any, point: Vector, along_x: Vector, along_y: Vector) -> None:
    store_lane(lookups.point, lane, point)
    store_lane(lookups.along_x, lane, along_x)
    store_lane(lookups.along_y, lane, along_y)
    lookups.offset[lane] = texture.offset
    lookups.width[lane] = texture.width
    lookups.height[lane] = texture.height
    lookups.last_level[lane] = texture.last_level
    lookups.face_stride[lane] = texture.face_stride
    lookups.is_cube[lane] = texture.is_cube


@inline
def sample_textures(lookups: Any, count: int, texels: np.ndarray) -> None:
    """Give the first lookups their `color`. Only the loop that reads texels cannot be vectorised."""
    lanes = whole_vectors(count)
    for lane in range(lanes):
        _locate(lookups, lane)
    for lane in range(lanes):
        fine_level = np.int32(lookups.level[lane])
        coarse_level = min(np.int32(fine_level + 1), lookups.last_level[lane])
        coarse_weight = lookups.level[lane] - np.float32(fine_level)
        _choose_taps(lookups, lane, 0, fine_level, ONE - coarse_weight)
        _choose_taps(lookups, lane, 4, coarse_level, coarse_weight)
    for lane in range(count):
        for tap in range(TAPS):
            lookups.taps[tap, lane] = texels[lookups.taps[tap, lane]]
    for lane in range(lanes):
        for channel in range(4):
            lookups.color[channel, lane] = _weighted_channel(lookups, lane, channel)


@inline
def _weighted_channel(lookups: Any, lane: int, channel: int) -> Any:
    total = ZERO
    for tap in range(TAPS):
        value = np.int32((lookups.taps[tap, lane] >> (8 * channel)) & 255)
        total += lookups.weights[tap, lane] * np.float32(value)
    return total


@inline
def _locate(lookups: Any, lane: int) -> None:
    """Find the image that a lookup reads, its place there in [0, 1], and the level whose texels are a pixel wide."""
    is_cube = lookups.is_cube[lane] != 0
    direction = load_lane(lookups.point, lane)
    face = _cube_face(direction)
    lookups.offset[lane] += face * lookups.face_stride[lane]
    point = _on_image(direction, is_cube, face)
    along_x = _on_image(load_lane(lookups.along_x, lane), is_cube, face)
    along_y = _on_image(load_lane(lookups.along_y, lane), is_cube, face)

    inverse = ONE / point[2]
    u = point[0] * inverse
    v = point[1] * inverse
    width = np.float32(lookups.width[lane]) * inverse
    height = np.float32(lookups.height[lane]) * inverse
    step_x = _squared_length((along_x[0] - u * along_x[2]) * width, (along_x[1] - v * along_x[2]) * height)
    step_y = _squared_length((along_y[0] - u * along_y[2]) * width, (along_y[1] - v * along_y[2]) * height)
    level = HALF * rough_log2(max(step_x, step_y))

    lookups.level[lane] = clamp(level, ZERO, np.float32(lookups.last_level[lane]))
    lookups.u[lane] = clamp(u if is_cube else u - np.floor(u), ZERO, ONE)
    lookups.v[lane] = clamp(v if is_cube else v - np.floor(v), ZERO, ONE)


@inline
def _squared_length(x: Any, y: Any) -> Any:
    return x * x + y * y


@inline
def _cube_face(direction: Vector) -> Any:
    """Return the face that a direction points at, in OpenGL's order: +x, -x, +y, -y, +z, -z."""
    x, y, z = direction
    face = np.int32(x < ZERO)
    face = np.int32(2 + (y < ZERO)) if abs(y) >= abs(x) else face
    return np.int32(4 + (z < ZERO)) if abs(z) >= max(abs(x), abs(y)) else face


@inline
def _on_image(vector: Vector, is_cube: bool, face: Any) -> Vector:
    """Turn a direction into a multiple of (u, v, 1) on a cube's face. A flat texture's vector is that already."""
    x, y, z = vector
    sign = -ONE if face & 1 else ONE
    across = sign * x
    down = -y
    along_axis = z
    if face < 2:
        across = -sign * z
        along_axis = x
    elif face < 4:
        across = x
        down = sign * z
        along_axis = y
    outwards = sign * along_axis
    u = HALF * (across + outwards) if is_cube else x
    v = HALF * (down + outwards) if is_cube else y
    return u, v, outwards if is_cube else z


@inline
def _choose_taps(lookups: Any, lane: int, first_tap: int, level: Any, weight: Any) -> None:
    full_width = lookups.width[lane]
    full_height = lookups.height[lane]
    width = max(np.int32(full_width >> level), np.int32(1))
    height = max(np.int32(full_height >> level), np.int32(1))
    repeats = lookups.is_cube[lane] == 0
    left, right, right_weight = _neighbours(lookups.u[lane], width, repeats)
    lower, upper, upper_weight = _neighbours(lookups.v[lane], height, repeats)

    start = lookups.offset[lane] + level_offset(full_width * full_height, level)
    lookups.taps[first_tap, lane] = start + lower * width + left
    lookups.taps[first_tap + 1, lane] = start + lower * width + right
    lookups.taps[first_tap + 2, lane] = start + upper * width + left
    lookups.taps[first_tap + 3, lane] = start + upper * width + right
    lookups.weights[first_tap, lane] = weight * (ONE - upper_weight) * (ONE - right_weight)
    lookups.weights[first_tap + 1, lane] = weight * (ONE - upper_weight) * right_weight
    lookups.weights[first_tap + 2, lane] = weight * upper_weight * (ONE - right_weight)
    lookups.weights[first_tap + 3, lane] = weight * upper_weight * right_weight


@inline
def _neighbours(coordinate: Any, size: Any, repeats: bool) -> tuple[Any, Any, Any]:
    """Return the texels on either side of a coordinate in [0, 1], and the second's weight."""
    position = coordinate * np.float32(size) - HALF
    floor = np.floor(position)
    first = np.int32(floor)
    second = np.int32(first + 1)
    last = np.int32(size - 1)
    before_start = last if repeats else np.int32(0)
    after_end = np.int32(0) if repeats else last
    return before_start if first < 0 else first, after_end if second > last else second, position - floor

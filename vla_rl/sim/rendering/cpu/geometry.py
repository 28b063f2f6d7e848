"""Projecting clusters onto the screen, and dropping the clusters and triangles that cannot cover a sample.

A projected point is (x * depth, y * depth, depth). Nothing is divided by its depth until that is known to be positive,
so a triangle that passes behind the eye needs no clipping.
"""

from typing import Any, NamedTuple

import numpy as np

from vla_rl.sim.rendering.camera import Window
from vla_rl.sim.rendering.cpu.clusters import LANES
from vla_rl.sim.rendering.cpu.framebuffer import Layout
from vla_rl.sim.rendering.cpu.jit import ONE, ZERO, inline
from vla_rl.sim.rendering.cpu.vectors import Vector, add, cross, dot, load, load_lane, scale, store_lane, subtract

# A cluster on the screen. The bounds are the first and the last tile of each triangle that is `kept`.
PROJECTED = np.dtype(
    [
        ("corners", np.float32, (3, 3, LANES)),
        *((name, np.int32, LANES) for name in ("left", "bottom", "right", "top", "kept", "kept_lanes")),
    ]
)
_MIN_DEPTH = np.float32(1e-5)

Affine = tuple[Vector, Vector, Vector, Vector]  # the columns of a matrix [3, 4]


class View(NamedTuple):
    """What one pass draws: the world as the camera sees it, or as it sees it in the mirror."""

    projection: np.ndarray  # [3, 4]
    eye: np.ndarray
    window: Window
    max_nearness: np.ndarray  # (a, b, c): what is nearer than ax + by + c is cut off, by the near plane or the mirror
    is_mirrored: bool


@inline
def to_screen(view: View, instance: Any) -> Affine:
    """Return the matrix from the points of an instance's shape to projected points."""
    return (
        _projected_column(view, instance, 0),
        _projected_column(view, instance, 1),
        _projected_column(view, instance, 2),
        _projected_column(view, instance, 3),
    )


@inline
def _projected_column(view: View, instance: Any, column: int) -> Vector:
    direction = load_lane(instance.to_world, column)
    weight = 1.0 if column == 3 else 0.0
    x = dot(load(view.projection[0]), direction) + view.projection[0, 3] * weight
    y = dot(load(view.projection[1]), direction) + view.projection[1, 3] * weight
    depth = dot(load(view.projection[2]), direction) + view.projection[2, 3] * weight
    return np.float32(x), np.float32(y), np.float32(depth)


@inline
def project(matrix: Affine, point: Vector) -> Vector:
    projected = add(matrix[3], scale(matrix[0], point[0]))
    projected = add(projected, scale(matrix[1], point[1]))
    return add(projected, scale(matrix[2], point[2]))


@inline
def box_is_in_view(view: View, matrix: Affine, centre: Vector, half_size: Vector) -> bool:
    """Whether a box in a shape's own frame is not wholly beyond one side of the view."""
    middle = project(matrix, centre)
    axes = (scale(matrix[0], half_size[0]), scale(matrix[1], half_size[1]), scale(matrix[2], half_size[2]))
    left, bottom, right, top = view.window
    return (
        _largest_product((1.0, 0.0, -float(left)), middle, axes) >= 0
        and _largest_product((-1.0, 0.0, float(right)), middle, axes) >= 0
        and _largest_product((0.0, 1.0, -float(bottom)), middle, axes) >= 0
        and _largest_product((0.0, -1.0, float(top)), middle, axes) >= 0
        and _largest_product(load(view.max_nearness), middle, axes) >= 1
    )


@inline
def _largest_product(normal: Vector, middle: Vector, axes: tuple[Vector, Vector, Vector]) -> Any:
    return dot(normal, middle) + abs(dot(normal, axes[0])) + abs(dot(normal, axes[1])) + abs(dot(normal, axes[2]))


@inline
def project_cluster(cluster: Any, matrix: Affine, facing: Any, window: Window, layout: Layout, out: Any) -> int:
    """Fill `out`, of the type `PROJECTED`. Return how many triangles are kept: `out.kept_lanes` begins with those.

    `facing` is 1 if the triangles that run anticlockwise on the screen are drawn, and -1 if the others are.
    """
    for corner in range(3):
        for lane in range(LANES):
            store_lane(out.corners[corner], lane, project(matrix, load_lane(cluster.corners[corner], lane)))
    _bound_triangles(out, facing, window, layout)

    count = 0
    for lane in range(LANES):  # without a branch, which the processor could not predict
        out.kept_lanes[np.uint64(count)] = lane
        count += out.kept[lane]
    return count


@inline
def _bound_triangles(out: Any, facing: Any, window: Window, layout: Layout) -> None:
    window_left, window_right = np.float32(window.left), np.float32(window.right)
    window_bottom, window_top = np.float32(window.bottom), np.float32(window.top)
    tiles_per_pixel = ONE / np.float32(layout.tile_size)
    pattern_x = _pixel_pattern(layout, 0)
    pattern_y = _pixel_pattern(layout, 1)

    for lane in range(LANES):
        a = load_lane(out.corners[0], lane)
        b = load_lane(out.corners[1], lane)
        c = load_lane(out.corners[2], lane)
        faces_eye = facing * dot(a, cross(subtract(b, a), subtract(c, a))) > ZERO

        inverse = (ONE / max(a[2], _MIN_DEPTH), ONE / max(b[2], _MIN_DEPTH), ONE / max(c[2], _MIN_DEPTH))
        in_front = min(a[2], b[2], c[2]) > _MIN_DEPTH
        left, right = _extent((a[0], b[0], c[0]), inverse, in_front, window_left, window_right)
        bottom, top = _extent((a[1], b[1], c[1]), inverse, in_front, window_bottom, window_top)

        # Most triangles are smaller than a pixel, and fall between the samples.
        has_sample = _spans(left, right, pattern_x[0]) & _spans(bottom, top, pattern_y[0])
        has_sample |= _spans(left, right, pattern_x[1]) & _spans(bottom, top, pattern_y[1])
        has_sample |= _spans(left, right, pattern_x[2]) & _spans(bottom, top, pattern_y[2])
        has_sample |= _spans(left, right, pattern_x[3]) & _spans(bottom, top, pattern_y[3])

        out.kept[lane] = faces_eye & has_sample & (max(a[2], b[2], c[2]) > _MIN_DEPTH)
        out.left[lane] = np.int32(left * tiles_per_pixel)
        out.right[lane] = np.int32(right * tiles_per_pixel)
        out.bottom[lane] = np.int32(bottom * tiles_per_pixel)
        out.top[lane] = np.int32(top * tiles_per_pixel)


_INSET = np.float32(1 / 16)  # no sample lies so close to the side of a pixel


@inline
def _extent(scaled: Vector, inverse_depths: Vector, in_front: bool, low: Any, high: Any) -> tuple[Any, Any]:
    """Return a triangle's least and greatest x or y, within the window. It takes all of it unless it is in front."""
    first = scaled[0] * inverse_depths[0]
    second = scaled[1] * inverse_depths[1]
    third = scaled[2] * inverse_depths[2]
    least = min(first, second, third) if in_front else low
    greatest = max(first, second, third) if in_front else high
    return min(max(least, low), high), max(min(greatest, high - _INSET), low)


@inline
def _pixel_pattern(layout: Layout, axis: int) -> tuple[Any, Any, Any, Any]:
    """Return the x or the y of a pixel's four samples. If it has one, that is repeated."""
    step = 1 if layout.pixel_samples > 1 else 0
    offsets = layout.offsets[axis]
    return offsets[0], offsets[step], offsets[2 * step], offsets[3 * step]


@inline
def _spans(low: Any, high: Any, offset: Any) -> bool:
    """Whether a whole number plus the offset lies between low and high."""
    return np.floor(high - offset) >= low - offset

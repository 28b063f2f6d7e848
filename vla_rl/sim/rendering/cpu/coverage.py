"""Finding the nearest triangle at each sample.

A line is (a, b, c), and stands for the function ax + by + c of a place on the screen.
"""

from typing import Any

import numpy as np

from vla_rl.sim.rendering.cpu.clusters import LANES
from vla_rl.sim.rendering.cpu.framebuffer import SAMPLES, Layout
from vla_rl.sim.rendering.cpu.geometry import View, box_is_in_view, project_cluster, to_screen
from vla_rl.sim.rendering.cpu.jit import ONE, ZERO, inline, kernel
from vla_rl.sim.rendering.cpu.vectors import (
    Vector,
    add,
    clamp,
    cross,
    dot,
    load,
    load_lane,
    scale,
    subtract,
    to_float64,
)

_NARROW_TILES = 4  # a wider triangle has its span found in each row of tiles


@kernel
def rasterize(
    instances: np.ndarray,
    clusters: np.ndarray,
    boxes: np.ndarray,
    view: View,
    layout: Layout,
    tiles: np.ndarray,
    scratch: np.ndarray,
) -> None:
    """Enter the instances' triangles into `tiles`, where they are nearest. `scratch` holds one `PROJECTED`."""
    projected = scratch[0]
    for instance in instances:
        matrix = to_screen(view, instance)
        draws_clockwise = instance.shows_inside != view.is_mirrored
        facing = -ONE if draws_clockwise else ONE
        for index in range(instance.cluster_count):
            cluster = instance.first_cluster + index
            if not box_is_in_view(view, matrix, load(boxes[cluster, 0]), load(boxes[cluster, 1])):
                continue
            kept_count = project_cluster(clusters[cluster], matrix, facing, view.window, layout, projected)
            for kept in range(kept_count):
                lane = np.uint32(projected.kept_lanes[kept])
                _cover_triangle(projected, lane, instance.first_id + index * LANES + lane, view, layout, tiles)


@inline
def barycentric_lines(a: Vector, b: Vector, c: Vector) -> tuple[Vector, Vector, Vector]:
    """Return a line for each projected corner: its weight at a place, times the nearness there.

    All three are positive inside the triangle, and their sum is the nearness.
    """
    opposite_a = cross(b, c)
    inverse = 1 / dot(a, opposite_a)
    return scale(opposite_a, inverse), scale(cross(c, a), inverse), scale(cross(a, b), inverse)


@inline
def _cover_triangle(projected: Any, lane: Any, triangle_id: int, view: View, layout: Layout, tiles: np.ndarray) -> None:
    # Lines cancel to a few digits for a triangle that is far smaller than a pixel, so they are found in float64.
    a = to_float64(load_lane(projected.corners[0], lane))
    b = to_float64(load_lane(projected.corners[1], lane))
    c = to_float64(load_lane(projected.corners[2], lane))
    edges = barycentric_lines(a, b, c)
    nearness = add(add(edges[0], edges[1]), edges[2])
    cut = subtract(load(view.max_nearness), nearness)

    size = layout.tile_size
    for row in range(projected.bottom[lane], projected.top[lane] + 1):
        first = np.int64(projected.left[lane])
        last = np.int64(projected.right[lane])
        if last - first >= _NARROW_TILES:
            for edge in edges:
                first, last = _clip_span(first, last, edge, row, size)
        for column in range(first, last + 1):
            corner = (float(column * size), float(row * size), 1.0)
            tile = tiles[np.uint64(row), np.uint64(column)]
            _cover_tile(tile, corner, edges, nearness, cut, layout.offsets, np.uint32(triangle_id))


@inline
def _clip_span(first: int, last: int, edge: Vector, row: int, size: int) -> tuple[int, int]:
    """Narrow a range of tiles to those that the inner side of an edge reaches in their row."""
    at_x_zero = edge[1] * row * size + max(edge[1] * size, 0.0) + edge[2]
    if edge[0] == 0:
        return first, last
    crossing = clamp(-at_x_zero / (edge[0] * size), first - 1.0, last + 1.0)
    if edge[0] > 0:
        return max(first, int(crossing)), last
    return first, min(last, int(crossing))


@inline
def _from_corner(line: Vector, corner: Vector) -> Vector:
    """Return the line in float32, for places that are measured from a tile's corner."""
    return np.float32(line[0]), np.float32(line[1]), np.float32(dot(line, corner))


@inline
def _cover_tile(
    tile: Any,
    corner: Vector,
    edges: tuple[Vector, Vector, Vector],
    nearness_line: Vector,
    cut: Vector,
    offsets: np.ndarray,
    triangle_id: Any,
) -> None:
    first_edge = _from_corner(edges[0], corner)
    second_edge = _from_corner(edges[1], corner)
    third_edge = _from_corner(edges[2], corner)
    local_nearness = _from_corner(nearness_line, corner)
    local_cut = _from_corner(cut, corner)
    for sample in range(SAMPLES):
        place = (offsets[0, sample], offsets[1, sample], ONE)
        margin = min(dot(first_edge, place), dot(second_edge, place), dot(third_edge, place), dot(local_cut, place))
        nearness = dot(local_nearness, place)
        old_nearness = tile.nearness[sample]
        old_id = tile.id[sample]
        wins = (margin >= ZERO) & (nearness >= old_nearness)
        tile.nearness[sample] = nearness if wins else old_nearness
        tile.id[sample] = triangle_id if wins else old_id

"""Preparing the triangles that are seen: their colours and texture coordinates as functions of the pixel."""

from typing import Any, NamedTuple

import numpy as np

from vla_rl.sim.rendering.cpu.clusters import LANES
from vla_rl.sim.rendering.cpu.coverage import barycentric_lines
from vla_rl.sim.rendering.cpu.framebuffer import SAMPLES, Layout, tile_ranges
from vla_rl.sim.rendering.cpu.geometry import Affine, View, project, to_screen
from vla_rl.sim.rendering.cpu.jit import ONE, ZERO, inline, kernel, whole_vectors
from vla_rl.sim.rendering.cpu.lighting import BATCH_CORNERS, CORNERS, light_corners
from vla_rl.sim.rendering.cpu.textures import WHITE
from vla_rl.sim.rendering.cpu.vectors import (
    Vector,
    add,
    dot,
    load,
    load_lane,
    rotate,
    scale,
    store,
    store_lane,
    to_float32,
    to_float64,
    transform,
)

# Places are measured from `origin`, which is near the triangle, so that float32 is precise enough. The next three
# fields are linear in the place: their rows are the change with x, the change with y, and the value at the origin.
SURFACE = np.dtype(
    [
        ("origin", np.float32, 2),
        ("nearness", np.float32, 3),
        ("color", np.float32, (3, 3)),  # times the nearness
        ("coordinates", np.float32, (3, 3)),  # in the texture, times the nearness
        ("alpha", np.float32),
        ("texture", np.int32),
    ]
)
_BATCH_TRIANGLES = BATCH_CORNERS // 3


class Surfaces(NamedTuple):
    """Memory that lasts from frame to frame. The first two arrays are indexed by a triangle's id."""

    is_seen: np.ndarray  # all 0 between calls, except for `NOTHING`
    slots: np.ndarray  # where in `records` a triangle is
    records: np.ndarray  # of `SURFACE`
    seen_triangles: np.ndarray  # of one instance
    corners: np.ndarray  # one of `CORNERS`


def make_surfaces(id_count: int) -> Surfaces:
    """The record of `NOTHING` is the first, and stays zero: black, and wholly transparent."""
    return Surfaces(
        is_seen=np.zeros(id_count, np.uint8),
        slots=np.zeros(id_count, np.uint32),
        records=np.zeros(id_count, SURFACE),
        seen_triangles=np.zeros(id_count, np.uint32),
        corners=np.zeros(1, CORNERS),
    )


@kernel
def prepare_surfaces(
    instances: np.ndarray,
    triangles: np.ndarray,
    lights: np.ndarray,
    view: View,
    layout: Layout,
    tiles: np.ndarray,
    surfaces: Surfaces,
) -> None:
    """Give a record to each triangle that is nearest at a sample of the window."""
    rows, columns = tile_ranges(view.window, layout)
    for row in rows:
        for column in columns:
            for sample in range(SAMPLES):
                surfaces.is_seen[tiles[row, column].id[sample]] = 1

    corners = surfaces.corners[0]
    slot = 1
    for instance in instances:
        own_triangles = triangles[instance.first_cluster * LANES :]
        seen = surfaces.seen_triangles[: _list_seen_triangles(instance, surfaces)]
        matrix = to_screen(view, instance)
        for start in range(0, len(seen), _BATCH_TRIANGLES):
            batch = seen[start : start + _BATCH_TRIANGLES]
            for index in range(len(batch)):
                _load_corners(instance, own_triangles[batch[index]], corners, 3 * index)
            light_corners(corners, whole_vectors(3 * len(batch)), lights, view.eye, instance.shininess)
            for index in range(len(batch)):
                _fill_record(
                    surfaces.records[slot], instance, own_triangles[batch[index]], matrix, view, corners, index
                )
                surfaces.slots[instance.first_id + batch[index]] = slot
                slot += 1


@inline
def _list_seen_triangles(instance: Any, surfaces: Surfaces) -> int:
    """List an instance's marked triangles, and clear their marks. Return how many there are."""
    count = np.uint64(0)
    for cluster in range(instance.cluster_count):
        marks = surfaces.is_seen[instance.first_id + cluster * LANES :]
        any_mark = 0
        for lane in range(LANES):
            any_mark |= marks[lane]
        if any_mark:
            for lane in range(LANES):
                surfaces.seen_triangles[count] = cluster * LANES + lane
                count += marks[lane]
                marks[lane] = 0
    return int(count)


@inline
def _load_corners(instance: Any, triangle: Any, corners: Any, first_lane: int) -> None:
    for corner in range(3):
        lane = np.uint64(first_lane + corner)
        store_lane(corners.position, lane, transform(instance.to_world, load(triangle.positions[corner])))
        store_lane(corners.normal, lane, rotate(instance.normal_to_world, load(triangle.normals[corner])))


@inline
def _fill_record(
    record: Any, instance: Any, triangle: Any, matrix: Affine, view: View, corners: Any, index: int
) -> None:
    a = to_float64(project(matrix, load(triangle.positions[0])))
    b = to_float64(project(matrix, load(triangle.positions[1])))
    c = to_float64(project(matrix, load(triangle.positions[2])))
    lines = barycentric_lines(a, b, c)

    inverse_depth = 1 / max(a[2], 1e-9)
    left, bottom, right, top = view.window
    record.origin[0] = min(max(a[0] * inverse_depth, left), right)
    record.origin[1] = min(max(a[1] * inverse_depth, bottom), top)
    origin = (record.origin[0], record.origin[1], ONE)

    # The three corners' weights: their change with x, with y, and their values at the origin.
    weights = (
        to_float32((lines[0][0], lines[1][0], lines[2][0])),
        to_float32((lines[0][1], lines[1][1], lines[2][1])),
        to_float32((dot(lines[0], origin), dot(lines[1], origin), dot(lines[2], origin))),
    )
    store(record.nearness, (_sum(weights[0]), _sum(weights[1]), _sum(weights[2])))
    colors = (
        _corner_color(instance, corners, 3 * index),
        _corner_color(instance, corners, 3 * index + 1),
        _corner_color(instance, corners, 3 * index + 2),
    )
    _store_weighted(record.color, weights, colors)
    record.alpha = instance.rgba[3]
    record.texture = instance.texture
    coordinates = (
        _corner_coordinates(instance, triangle, 0),
        _corner_coordinates(instance, triangle, 1),
        _corner_coordinates(instance, triangle, 2),
    )
    _store_weighted(record.coordinates, weights, coordinates)


@inline
def _sum(values: Vector) -> Any:
    return values[0] + values[1] + values[2]


@inline
def _store_weighted(rows: np.ndarray, weights: tuple[Vector, ...], values: tuple[Vector, ...]) -> None:
    store(rows[0], _weighted_sum(weights[0], values))
    store(rows[1], _weighted_sum(weights[1], values))
    store(rows[2], _weighted_sum(weights[2], values))


@inline
def _weighted_sum(weights: Vector, values: tuple[Vector, ...]) -> Vector:
    return add(add(scale(values[0], weights[0]), scale(values[1], weights[1])), scale(values[2], weights[2]))


@inline
def _corner_color(instance: Any, corners: Any, lane: int) -> Vector:
    diffuse = load_lane(corners.diffuse, np.uint64(lane))
    specular = scale(load_lane(corners.specular, np.uint64(lane)), instance.specular)
    red = instance.rgba[0] * (instance.emission + diffuse[0]) + specular[0]
    green = instance.rgba[1] * (instance.emission + diffuse[1]) + specular[1]
    blue = instance.rgba[2] * (instance.emission + diffuse[2]) + specular[2]
    return min(red, ONE), min(green, ONE), min(blue, ONE)


@inline
def _corner_coordinates(instance: Any, triangle: Any, corner: int) -> Vector:
    if instance.texture == WHITE:
        return ZERO, ZERO, ONE
    if instance.has_uvs:
        return triangle.uvs[corner, 0], triangle.uvs[corner, 1], ONE
    return transform(instance.to_texture, load(triangle.positions[corner]))

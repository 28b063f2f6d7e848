"""A model's shapes, in clusters of neighbouring triangles. A cluster is skipped or projected as a whole."""

from enum import IntEnum
from typing import Any

import numpy as np

from vla_rl.sim.rendering.capture import PLANE
from vla_rl.sim.rendering.cpu import shapes

LANES = 64  # triangles in a cluster. A shape's last cluster is filled up with triangles that have no area

CLUSTER = np.dtype([("corners", np.float32, (3, 3, LANES))])  # [corner, axis, lane]
# What shading reads of a triangle, side by side.
TRIANGLE = np.dtype([("positions", np.float32, (3, 3)), ("normals", np.float32, (3, 3)), ("uvs", np.float32, (3, 2))])
SHAPE = np.dtype([("first_cluster", np.int64), ("cluster_count", np.int64), ("bounds", np.float32, (2, 3))])

_MORTON_BITS = 10  # for each axis


class Primitive(IntEnum):
    """The numbers of the first shapes. The model's planes come next, and then its meshes."""

    BOX = 0
    SPHERE = 1
    CYLINDER = 2
    TUBE = 3
    TOP_CAP = 4
    BOTTOM_CAP = 5


class ClusteredShapes:
    def __init__(self, model: Any) -> None:
        quality = model.vis.quality
        primitives = [
            shapes.box(quality),
            shapes.sphere(quality),
            shapes.cylinder(quality),
            shapes.tube(quality),
            shapes.cap(quality, side=1),
            shapes.cap(quality, side=-1),
        ]
        planes = [shapes.plane(model, geom) for geom in range(model.ngeom) if model.geom_type[geom] == PLANE]
        meshes = [shapes.mesh(model, index) for index in range(model.nmesh)]
        self.first_plane = len(primitives)
        self.first_mesh = len(primitives) + len(planes)

        by_shape = [_fill_clusters(shape) for shape in (*primitives, *planes, *meshes)]
        self.triangles = np.concatenate(by_shape)
        self.shapes = np.zeros(len(by_shape), SHAPE)
        self.shapes["cluster_count"] = [len(triangles) // LANES for triangles in by_shape]
        self.shapes["first_cluster"][1:] = self.shapes["cluster_count"].cumsum()[:-1]

        self.clusters = np.empty(len(self.triangles) // LANES, CLUSTER)
        self.clusters["corners"] = self.triangles["positions"].reshape(-1, LANES, 3, 3).transpose(0, 2, 3, 1)
        low = self.clusters["corners"].min(axis=(1, 3))
        high = self.clusters["corners"].max(axis=(1, 3))
        self.boxes = np.stack([(low + high) / 2, (high - low) / 2], axis=1)  # of each cluster: centre and half size
        self.shapes["bounds"][:, 0] = np.minimum.reduceat(low, self.shapes["first_cluster"])
        self.shapes["bounds"][:, 1] = np.maximum.reduceat(high, self.shapes["first_cluster"])


def _fill_clusters(shape: shapes.Triangles) -> np.ndarray:
    """Return a whole number of clusters' triangles, of the type `TRIANGLE`."""
    count = len(shape.positions)
    order = _morton_order(shape.positions[:, 0])
    triangles = np.zeros(-(-count // LANES) * LANES, TRIANGLE)
    triangles["positions"][:count] = shape.positions[order]
    triangles["positions"][count:] = triangles["positions"][count - 1, 0]
    triangles["normals"][:count] = shape.normals[order]
    if shape.uvs is not None:
        triangles["uvs"][:count] = shape.uvs[order]
    return triangles


def _morton_order(points: np.ndarray) -> np.ndarray:
    """Sort points along a Z-order curve, on which neighbours in the list are neighbours in space."""
    offsets = points - points.min(0)
    cells = (offsets / max(offsets.max(), 1e-30) * (2**_MORTON_BITS - 1)).astype(int)
    numbers = np.arange(2**_MORTON_BITS)
    spread_bits = sum((numbers >> bit & 1) << 3 * bit for bit in range(_MORTON_BITS))
    codes = np.take(spread_bits, cells) @ [1, 2, 4]
    return codes.argsort(kind="stable")

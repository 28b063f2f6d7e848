"""The triangles of MuJoCo's shapes. Light is computed at their corners, so they are cut up as MuJoCo cuts them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import mujoco
import numpy as np

# An untextured mesh is shaded flat at a corner whose normal has a smaller cosine than this with its face's.
_CREASE_COSINE = 0.8


class Triangles(NamedTuple):
    """Each array is [triangles, corners, values]. The corners run anticlockwise, seen from outside."""

    positions: np.ndarray
    normals: np.ndarray
    uvs: np.ndarray | None = None  # texture coordinates, which only a mesh may have


def mesh(model: Any, index: int) -> Triangles:
    faces = slice(model.mesh_faceadr[index], model.mesh_faceadr[index] + model.mesh_facenum[index])
    positions = model.mesh_vert[model.mesh_vertadr[index] + model.mesh_face[faces]]
    normals = model.mesh_normal[model.mesh_normaladr[index] + model.mesh_facenormal[faces]]
    if model.mesh_texcoordadr[index] >= 0:
        uvs = model.mesh_texcoord[model.mesh_texcoordadr[index] + model.mesh_facetexcoord[faces]]
        return Triangles(positions, normals, uvs)

    face_normals = np.cross(positions[:, 1] - positions[:, 0], positions[:, 2] - positions[:, 0])[:, None]
    face_normals /= np.linalg.norm(face_normals, axis=-1, keepdims=True).clip(min=1e-30)
    is_crease = (normals * face_normals).sum(-1, keepdims=True) < _CREASE_COSINE
    return Triangles(positions, np.where(is_crease, face_normals, normals))


def plane(model: Any, geom: int) -> Triangles:
    """Return a plane at its real size."""
    x, y = np.meshgrid(_grid_lines(model, geom, axis=0), _grid_lines(model, geom, axis=1), indexing="ij")
    points = np.stack([x, y, np.zeros_like(x)], axis=-1)
    return _triangulate(points, normals=np.array([0.0, 0.0, 1.0]))


def _grid_lines(model: Any, geom: int, axis: int) -> np.ndarray:
    half_size = model.geom_size[geom, axis]
    max_cells = mujoco.mjMAXPLANEGRID
    if half_size > 0:
        spacing = max(model.geom_size[geom, 2], half_size / (max_cells - 2))
        whole_cells = int(half_size / spacing) // 2 * 2
        inner_lines = spacing * np.arange(-whole_cells, whole_cells + 1, 2)
        return np.array([-half_size, *inner_lines, half_size])

    # An endless plane reaches past the far plane. It follows the camera in steps of one repeat of its texture.
    reach = 2.1 * model.vis.map.zfar * model.stat.extent
    material = model.geom_matid[geom]
    repeat = model.mat_texrepeat[material, axis] if material >= 0 else 0
    step = 2 / repeat if repeat > 0 else reach / (max_cells - 2)
    return np.linspace(-1, 1, max_cells + 1) * (reach / 2 + step)


# The other shapes reach from -1 to 1, and a geom's size scales them. `quality` is the model's `vis.quality`.


def box(quality: Any) -> Triangles:
    lines = np.linspace(-1, 1, quality.numquads + 1)
    first, second = np.meshgrid(lines, lines, indexing="ij")
    x, y, z = np.eye(3)
    sides = []
    for first_axis, second_axis in ((x, y), (x, -y), (y, z), (-y, z), (x, z), (-x, z)):
        normal = np.cross(first_axis, second_axis)
        points = first[..., None] * first_axis + second[..., None] * second_axis + normal
        sides.append(_triangulate(points, normal))
    return _join(sides)


def sphere(quality: Any) -> Triangles:
    elevations = np.linspace(-np.pi / 2, np.pi / 2, quality.numstacks // 2 * 2 + 1)
    profile = np.column_stack([np.cos(elevations), np.sin(elevations)])
    return _revolve(profile, profile, quality.numslices)


def cap(quality: Any, side: int) -> Triangles:
    """Return the half sphere that closes a tube's top (`side` 1) or its bottom (-1)."""
    elevations = np.sort(np.linspace(0, side * np.pi / 2, quality.numstacks // 2 + 1))
    normals = np.column_stack([np.cos(elevations), np.sin(elevations)])
    return _revolve(normals + np.array([0, side]), normals, quality.numslices)


def tube(quality: Any) -> Triangles:
    heights = np.linspace(-1, 1, quality.numstacks + 1)
    profile = np.column_stack([np.ones_like(heights), heights])
    return _revolve(profile, np.array([[1.0, 0.0]]), quality.numslices)


def cylinder(quality: Any) -> Triangles:
    radii = np.linspace(0, 1, quality.numstacks // 2 + 1)
    heights = np.ones_like(radii)
    bottom = _revolve(np.column_stack([radii, -heights]), np.array([[0.0, -1.0]]), quality.numslices)
    top = _revolve(np.column_stack([radii[::-1], heights]), np.array([[0.0, 1.0]]), quality.numslices)
    return _join([bottom, tube(quality), top])


def _revolve(profile: np.ndarray, normals: np.ndarray, slices: int) -> Triangles:
    """Turn a profile and its normals, which are rows of (radius, height), about the z axis."""
    azimuths = 2 * np.pi * (np.arange(slices + 1) % slices) / slices
    turns = np.column_stack([np.cos(azimuths), np.sin(azimuths), np.ones(slices + 1)])[:, None]
    return _triangulate(turns * profile[:, [0, 0, 1]], turns * normals[:, [0, 0, 1]])


def _triangulate(points: np.ndarray, normals: np.ndarray) -> Triangles:
    """Cut each cell of a grid [rows, columns, 3] in two."""
    return Triangles(_cell_halves(points), _cell_halves(np.broadcast_to(normals, points.shape)))


def _cell_halves(grid: np.ndarray) -> np.ndarray:
    quads = np.stack([grid[:-1, :-1], grid[1:, :-1], grid[1:, 1:], grid[:-1, 1:]], axis=2)
    return quads[:, :, [0, 1, 3, 1, 2, 3]].reshape(-1, 3, 3)


def _join(parts: Sequence[Triangles]) -> Triangles:
    positions = np.concatenate([part.positions for part in parts])
    normals = np.concatenate([part.normals for part in parts])
    return Triangles(positions, normals)

"""From a capture's geoms to instances: shapes with a place and a material. A capsule is three instances."""

from typing import Any

import mujoco
import numpy as np

from vla_rl.sim.rendering.camera import Camera
from vla_rl.sim.rendering.capture import BOX, MESH, PLANE, is_transparent, seen_from_behind
from vla_rl.sim.rendering.cpu.clusters import LANES, ClusteredShapes, Primitive
from vla_rl.sim.rendering.cpu.framebuffer import NOTHING
from vla_rl.sim.rendering.cpu.textures import WHITE

INSTANCE = np.dtype(
    [
        ("geom", np.int64),  # its index in the capture, or `SKY`
        ("first_cluster", np.int64),
        ("cluster_count", np.int64),
        ("first_id", np.int64),  # the triangles of a frame are numbered through all its instances
        ("bounds", np.float32, (2, 3)),  # of the shape
        ("to_world", np.float32, (3, 4)),
        ("normal_to_world", np.float32, (3, 3)),
        ("shows_inside", np.bool_),
        ("is_transparent", np.bool_),
        ("distance", np.float32),  # from the eye, by which transparent instances are ordered
        ("rgba", np.float32, 4),
        ("emission", np.float32),
        ("specular", np.float32),
        ("shininess", np.float32),  # the exponent of the highlights
        ("texture", np.int32),
        ("has_uvs", np.bool_),
        ("to_texture", np.float32, (3, 4)),  # from the shape's own points, if it has no texture coordinates
    ],
    align=True,
)
SKY = -1

_CAPSULE = int(mujoco.mjtGeom.mjGEOM_CAPSULE)
_PRIMITIVES = {
    BOX: Primitive.BOX,
    _CAPSULE: Primitive.TUBE,
    int(mujoco.mjtGeom.mjGEOM_SPHERE): Primitive.SPHERE,
    int(mujoco.mjtGeom.mjGEOM_ELLIPSOID): Primitive.SPHERE,
    int(mujoco.mjtGeom.mjGEOM_CYLINDER): Primitive.CYLINDER,
}
GEOM_TYPES = {PLANE, MESH, *_PRIMITIVES}  # those that can be drawn

_MAX_SHININESS = 128
_BACK_OF_PLANE_ALPHA = 0.3
_SKY_DISTANCE = 0.7  # as a share of the far plane's
_SKY_TO_TEXTURE = [[1, 0, 0, 0], [0, 0, 1, 0], [0, -1, 0, 0]]  # a cube's y axis points up


class InstanceBuilder:
    def __init__(self, model: Any, shapes: ClusteredShapes) -> None:
        self._model = model
        self._shapes = shapes
        self._primitive_of_type = np.zeros(max(GEOM_TYPES) + 1, int)
        self._primitive_of_type[list(_PRIMITIVES)] = list(_PRIMITIVES.values())
        self._skyboxes = np.flatnonzero(model.tex_type == mujoco.mjtTexture.mjTEXTURE_SKYBOX)

    def build(self, capture: Any, geoms: np.ndarray, camera: Camera) -> np.ndarray:
        """Return the frame's instances, of the type `INSTANCE`."""
        capsules = np.flatnonzero(geoms["type"] == _CAPSULE)
        indices = np.concatenate([np.arange(len(geoms)), capsules, capsules])
        cap_sides = np.repeat([0, 1, -1], [len(geoms), len(capsules), len(capsules)])
        has_sky = len(self._skyboxes) > 0 and bool(capture.flags[mujoco.mjtRndFlag.mjRND_SKYBOX])
        instances = np.zeros(len(indices) + has_sky, INSTANCE)
        shapes = np.full(len(instances), Primitive.CYLINDER, int)

        placed = instances[: len(indices)]
        placed["geom"] = indices
        shapes[: len(indices)] = self._place(placed, geoms[indices], cap_sides)
        self._set_materials(placed, geoms[indices], camera.eye)
        self._set_textures(placed, geoms[indices])
        if has_sky:
            self._set_sky(instances[-1], camera)

        for field in ("first_cluster", "cluster_count", "bounds"):
            instances[field] = self._shapes.shapes[field][shapes]
        id_counts = LANES * instances["cluster_count"]
        instances["first_id"] = NOTHING + 1 + id_counts.cumsum() - id_counts
        return instances

    def _place(self, instances: np.ndarray, geoms: np.ndarray, cap_sides: np.ndarray) -> np.ndarray:
        """Set the matrices, and return the shapes' numbers. `cap_sides` is 1 or -1 for a capsule's ends."""
        is_plane = geoms["type"] == PLANE
        is_mesh = geoms["type"] == MESH
        shapes = self._primitive_of_type[geoms["type"]]
        shapes[is_plane] = self._shapes.first_plane + geoms["dataid"][is_plane]
        shapes[is_mesh] = self._shapes.first_mesh + geoms["dataid"][is_mesh] // 2
        scales = np.where((is_plane | is_mesh)[:, None], 1, geoms["size"])
        origins = geoms["pos"].copy()

        caps = np.flatnonzero(cap_sides)
        if len(caps):
            sides = cap_sides[caps]
            radii = scales[caps, 0]
            shapes[caps] = np.where(sides > 0, Primitive.TOP_CAP, Primitive.BOTTOM_CAP)
            origins[caps] += geoms["mat"][caps, :, 2] * (sides * (scales[caps, 2] - radii))[:, None]
            scales[caps, 2] = radii

        instances["to_world"][:, :, :3] = geoms["mat"] * scales[:, None]
        instances["to_world"][:, :, 3] = origins
        instances["normal_to_world"] = geoms["mat"] / np.maximum(scales[:, None], 1e-9)
        return shapes

    def _set_materials(self, instances: np.ndarray, geoms: np.ndarray, eye: np.ndarray) -> None:
        for field in ("rgba", "emission", "specular"):
            instances[field] = geoms[field]
        instances["shininess"] = _MAX_SHININESS * geoms["shininess"]
        instances["shows_inside"] = seen_from_behind(geoms, eye)
        instances["rgba"][instances["shows_inside"], 3] *= _BACK_OF_PLANE_ALPHA
        instances["is_transparent"] = is_transparent(geoms, eye)
        if instances["is_transparent"].any():
            radii = np.where(geoms["objtype"] == mujoco.mjtObj.mjOBJ_GEOM, geoms["modelrbound"], geoms["size"].max(1))
            distances = np.linalg.norm(geoms["pos"] - eye, axis=1) - radii
            instances["distance"] = np.where(geoms["type"] == PLANE, np.inf, distances)

    def _set_textures(self, instances: np.ndarray, geoms: np.ndarray) -> None:
        model = self._model
        instances["texture"] = WHITE
        if not (model.ntex and model.nmat):
            return
        materials = geoms["matid"]
        textures = np.where(materials >= 0, model.mat_texid[materials, mujoco.mjtTextureRole.mjTEXROLE_RGB], WHITE)
        instances["texture"] = textures
        instances["has_uvs"] = geoms["texcoord"]

        # A cube is looked up by a point's direction from the centre, and a flat texture by its x and y.
        sizes = geoms["size"]
        is_uniform = model.mat_texuniform[materials, None] > 0  # repeats by the metre, and not by the geom
        cube_scales = np.where(is_uniform, sizes, 1)
        flat_sizes = np.where(sizes[:, :2] > 0, sizes[:, :2], 1)
        has_real_size = geoms["dataid"][:, None] >= 0
        repeats = model.mat_texrepeat[materials] * np.where(is_uniform, flat_sizes, 1)
        repeats /= np.where(has_real_size, flat_sizes, 1)

        is_flat = model.tex_type[textures] == mujoco.mjtTexture.mjTEXTURE_2D
        matrices = instances["to_texture"]
        matrices[:, 0, 0] = np.where(is_flat, repeats[:, 0] / 2, cube_scales[:, 0])
        matrices[:, 1, 1] = np.where(is_flat, -repeats[:, 1] / 2, cube_scales[:, 1])
        matrices[:, 2, 2] = np.where(is_flat, 0, cube_scales[:, 2])
        matrices[is_flat, :, 3] = (-0.5, -0.5, 1)

    def _set_sky(self, sky: np.void, camera: Camera) -> None:
        """The sky is the inside of a glowing cylinder around the eye."""
        sky["geom"] = SKY
        sky["to_world"] = np.column_stack([_SKY_DISTANCE * camera.far * np.eye(3), camera.eye])
        sky["normal_to_world"] = np.eye(3)
        sky["shows_inside"] = True
        sky["rgba"] = 1
        sky["emission"] = 1
        sky["texture"] = self._skyboxes[0]
        sky["to_texture"] = _SKY_TO_TEXTURE

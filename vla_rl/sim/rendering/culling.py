"""Leaving out of an OpenGL frame what cannot be seen in it. No pixel changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import mujoco
import numpy as np

from vla_rl.sim.rendering.camera import Camera, Window, box_corners, read_camera
from vla_rl.sim.rendering.capture import MESH, find_mirror, geom_table, has_shadows

_SAMPLED_VERTICES = 16
_NO_SHAPE = int(mujoco.mjtGeom.mjGEOM_NONE)


class Culler:
    def __init__(self, model: Any, height: int, width: int) -> None:
        self._model = model
        self._frame_size = (height, width)
        self._vertices = np.split(model.mesh_vert, model.mesh_vertadr[1:]) if model.nmesh else []  # of each mesh
        self._bounds = np.array([(vertices.min(0), vertices.max(0)) for vertices in self._vertices])
        sampled = np.linspace(0, model.mesh_vertnum - 1, _SAMPLED_VERTICES, axis=1).astype(int)
        self._samples = model.mesh_vert[model.mesh_vertadr[:, None] + sampled]

    @contextmanager
    def culled(self, capture: Any) -> Iterator[None]:
        """Take what cannot be seen out of the capture, inside the block."""
        # What is out of view can still cast a shadow into it.
        if not self._model.nmesh or capture.camera[0].orthographic or has_shadows(self._model, capture):
            yield
            return
        geoms = geom_table(capture)
        original_types = geoms["type"].copy()
        original_flags = capture.flags.copy()
        try:
            self._cull(capture, geoms)
            yield
        finally:
            geoms["type"] = original_types
            capture.flags[:] = original_flags

    def _cull(self, capture: Any, geoms: np.ndarray) -> None:
        """Keep the meshes that are in view, directly or in the mirror. Skip the reflection if that is out of view."""
        height, width = self._frame_size
        with_margin = Window(-1, -1, width + 1, height + 1)  # OpenGL rounds otherwise
        direct = read_camera(capture, height, width)._replace(window=with_margin)
        cameras = [direct]

        mirror = find_mirror(capture, geoms, direct.eye)
        if mirror is not None:
            through_mirror = direct if mirror.corners is None else direct.cropped_to(mirror.corners)
            if through_mirror.window.is_empty:
                capture.flags[mujoco.mjtRndFlag.mjRND_REFLECTION] = False
            else:
                cameras.append(through_mirror.reflected_in(mirror.plane))

        meshes = np.flatnonzero(geoms["type"] == MESH)
        in_view = np.any([self._in_view(geoms[meshes], camera) for camera in cameras], axis=0)
        geoms["type"][meshes[~in_view]] = _NO_SHAPE
        geoms["type"][geoms["rgba"][:, 3] <= 0] = _NO_SHAPE  # robosuite hides a site by negating its alpha

    def _in_view(self, meshes: np.ndarray, camera: Camera) -> np.ndarray:
        """A mesh's box may rule it out, and a few of its vertices may rule it in. Only for the rest are all read."""
        numbers = meshes["dataid"] // 2  # each mesh has two: its own, and its convex hull's
        box_in_view = camera.may_see(box_corners(self._bounds[numbers], meshes["mat"], meshes["pos"]))
        samples = self._samples[numbers] @ meshes["mat"].transpose(0, 2, 1) + meshes["pos"][:, None]
        in_view = camera.may_see(samples)

        sides = camera.sides()
        for index in np.flatnonzero(box_in_view & ~in_view):
            mesh = meshes[index]
            normals = (sides[:, :3] @ mesh["mat"]).astype(np.float32)
            offsets = sides[:, :3] @ mesh["pos"] + sides[:, 3]
            furthest_inside = (normals @ self._vertices[numbers[index]].T).max(axis=1) + offsets
            in_view[index] = not (furthest_inside < 0).any()
        return in_view

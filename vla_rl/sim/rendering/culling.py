"""Leaving out of an OpenGL frame what cannot be seen in it. No pixel changes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from vla_rl.sim.rendering.camera import Window, box_corners, read_camera
from vla_rl.sim.rendering.capture import MESH, find_mirror, geom_table, has_shadows


class Culler:
    def __init__(self, model: Any, height: int, width: int) -> None:
        self._model = model
        self._frame_size = (height, width)
        self._mesh_bounds = np.zeros((model.nmesh, 2, 3))
        for mesh, (first, count) in enumerate(zip(model.mesh_vertadr, model.mesh_vertnum, strict=True)):
            vertices = model.mesh_vert[first : first + count]
            self._mesh_bounds[mesh] = vertices.min(0), vertices.max(0)

    @contextmanager
    def culled(self, capture: Any) -> Iterator[None]:
        """Take what cannot be seen out of the capture, inside the block."""
        # What is out of view can still cast a shadow into it.
        if not self._model.nmesh or capture.camera[0].orthographic or has_shadows(self._model, capture):
            yield
            return
        geoms = geom_table(capture)
        original_geoms = geoms.copy()
        try:
            self._cull(capture, geoms)
            yield
        finally:
            geoms[:] = original_geoms

    def _cull(self, capture: Any, geoms: np.ndarray) -> None:
        """Empty the meshes that are out of view, directly and in the mirror. Dull a mirror that is out of view."""
        camera = read_camera(capture, *self._frame_size)
        left, bottom, right, top = camera.window
        camera = camera._replace(window=Window(left - 1, bottom - 1, right + 1, top + 1))  # OpenGL rounds otherwise

        indices = np.flatnonzero((geoms["type"] == MESH) & (geoms["dataid"] >= 0))
        meshes = geoms[indices]
        # Each mesh has two numbers: its own, and its convex hull's.
        boxes = box_corners(self._mesh_bounds[meshes["dataid"] // 2], meshes["mat"], meshes["pos"])
        visible = camera.may_see(boxes)

        mirror = find_mirror(capture, geoms, camera.eye)
        if mirror is not None:
            through_mirror = camera if mirror.corners is None else camera.cropped_to(mirror.corners)
            if through_mirror.window.is_empty:
                geoms["reflectance"] = 0
            else:
                visible |= through_mirror.reflected_in(mirror.plane).may_see(boxes)
        geoms["dataid"][indices[~visible]] = -1

"""The samples that show the mirror, and adding the reflection to them."""

from typing import Any

import numpy as np

from vla_rl.sim.rendering.camera import Camera
from vla_rl.sim.rendering.capture import Mirror
from vla_rl.sim.rendering.cpu.clusters import LANES
from vla_rl.sim.rendering.cpu.framebuffer import NOTHING, SAMPLES, Layout, tile_ranges
from vla_rl.sim.rendering.cpu.geometry import View
from vla_rl.sim.rendering.cpu.jit import kernel
from vla_rl.sim.rendering.cpu.vectors import dot, load

_CLOSED = np.float32(1e30)  # a nearness that no triangle reaches
_ON_PLANE = 1e-4  # the relative difference in depth up to which a sample is on a box's top, and not on its side
_CUT_MARGIN = 1e-5  # leaves out of the reflection what lies in the mirror's own plane


def mirror_view(camera: Camera, mirror: Mirror) -> View:
    """Return the view through the mirror. Its window may be empty."""
    if mirror.corners is not None:
        camera = camera.cropped_to(mirror.corners)
    normal = mirror.plane[:3]
    eye_height = normal @ camera.eye + mirror.plane[3]
    mirror_nearness = -normal @ np.linalg.inv(camera.projection[:, :3]) / eye_height
    reflected = camera.reflected_in(mirror.plane)
    return View(reflected.projection, reflected.eye, camera.window, mirror_nearness * (1 - _CUT_MARGIN), True)


@kernel
def open_mirror(
    mirror: Any, view: View, layout: Layout, far_nearness: Any, direct_tiles: np.ndarray, tiles: np.ndarray
) -> int:
    """Clear `tiles` where the instance `mirror` shows its face, and close the rest. Count the open samples."""
    end_id = mirror.first_id + mirror.cluster_count * LANES
    open_count = 0
    rows, columns = tile_ranges(view.window, layout)
    for row in rows:
        for column in columns:
            direct = direct_tiles[row, column]
            tile = tiles[row, column]
            for sample in range(SAMPLES):
                x = np.int64(column) * layout.tile_size + layout.offsets[0, sample]
                y = np.int64(row) * layout.tile_size + layout.offsets[1, sample]
                on_plane = direct.nearness[sample] >= (1 - _ON_PLANE) * dot(load(view.max_nearness), (x, y, 1.0))
                is_open = on_plane and mirror.first_id <= direct.id[sample] < end_id
                tile.nearness[sample] = far_nearness if is_open else _CLOSED
                tile.id[sample] = NOTHING
                open_count += is_open
    return open_count


@kernel
def add_reflection(reflection: np.ndarray, view: View, layout: Layout, colors: np.ndarray) -> None:
    """Add one buffer's colours to another's. Both are viewed as bytes."""
    rows, columns = tile_ranges(view.window, layout)
    for row in rows:
        for column in columns:
            for byte in range(4 * SAMPLES):
                colors[row, column, byte] = min(colors[row, column, byte] + reflection[row, column, byte], 255)

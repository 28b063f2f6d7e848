"""Reading a capture, which is an `MjvScene`: its geoms as one array, its mirror, and whether it has shadows."""

import ctypes
from typing import Any, NamedTuple

import mujoco
import numpy as np

PLANE = int(mujoco.mjtGeom.mjGEOM_PLANE)
BOX = int(mujoco.mjtGeom.mjGEOM_BOX)
MESH = int(mujoco.mjtGeom.mjGEOM_MESH)
_OPAQUE_ALPHA = 0.995  # MuJoCo blends a geom with less

# C's `mjvGeom`. Reading each field of each geom through Python's bindings would take longer than a small frame.
GEOM = np.dtype(
    [
        *((name, np.int32) for name in ("type", "dataid", "objtype", "objid", "category")),
        *((name, np.int32) for name in ("matid", "texcoord", "segid")),
        ("size", np.float32, 3),
        ("pos", np.float32, 3),
        ("mat", np.float32, (3, 3)),
        ("rgba", np.float32, 4),
        *((name, np.float32) for name in ("emission", "specular", "shininess", "reflectance")),
        ("label", "S100"),
        ("camdist", np.float32),
        ("modelrbound", np.float32),
        ("transparent", np.uint8),
    ],
    align=True,
)


class Mirror(NamedTuple):
    """A reflective plane, or the top of a reflective box."""

    geom: int  # its index in the capture
    reflectance: float
    plane: np.ndarray  # (a, b, c, d), with a unit normal: ax + by + cz + d is a point's height above it
    corners: np.ndarray | None  # [4, 3]. None for a plane without an end


def geom_table(capture: Any) -> np.ndarray:
    """Return a writable view of the capture's geoms, of the type `GEOM`. It is valid while the capture lives."""
    address = capture.geoms[0].size.ctypes.data - GEOM.fields["size"][1]  # type: ignore[index]
    memory = (ctypes.c_byte * (capture.ngeom * GEOM.itemsize)).from_address(address)
    return np.frombuffer(memory, GEOM)


def seen_from_behind(geoms: np.ndarray, eye: np.ndarray) -> np.ndarray:
    """Flag the planes that the eye is below."""
    heights = ((eye - geoms["pos"]) * geoms["mat"][:, :, 2]).sum(1)
    return (geoms["type"] == PLANE) & (heights < 0)


def is_transparent(geoms: np.ndarray, eye: np.ndarray) -> np.ndarray:
    return (geoms["rgba"][:, 3] < _OPAQUE_ALPHA) | seen_from_behind(geoms, eye)


def find_mirror(capture: Any, geoms: np.ndarray, eye: np.ndarray) -> Mirror | None:
    """Return the mirror, if the eye is in front of it. MuJoCo lets only the first reflective geom reflect."""
    is_flat = (geoms["type"] == PLANE) | (geoms["type"] == BOX)
    candidates = np.flatnonzero(is_flat & (geoms["reflectance"] > 0))
    if not len(candidates) or not capture.flags[mujoco.mjtRndFlag.mjRND_REFLECTION]:
        return None
    candidates = candidates[~is_transparent(geoms[candidates], eye)]
    if not len(candidates):
        return None

    geom = geoms[candidates[0]]
    half_x, half_y, normal = (geom["mat"] * [*geom["size"][:2], 1.0]).T
    centre = geom["pos"] + normal * (geom["size"][2] if geom["type"] == BOX else 0)
    if not 0 < normal @ (eye - centre) < np.inf:
        return None
    corners = None
    if geom["size"][:2].all():
        corners = centre + np.array([half_x + half_y, half_x - half_y, -half_x + half_y, -half_x - half_y])
    return Mirror(int(candidates[0]), float(geom["reflectance"]), np.append(normal, -normal @ centre), corners)


def has_shadows(model: Any, capture: Any) -> bool:
    if not (model.vis.quality.shadowsize and capture.flags[mujoco.mjtRndFlag.mjRND_SHADOW]):
        return False
    return any(light.castshadow for light in capture.lights[: capture.nlight])

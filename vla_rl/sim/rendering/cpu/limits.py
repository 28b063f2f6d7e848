"""What the rasteriser cannot draw. It refuses such a scene, and does not leave anything out in silence."""

from typing import Any

import mujoco
import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.rendering.capture import MESH, PLANE, has_shadows
from vla_rl.sim.rendering.cpu.instances import GEOM_TYPES
from vla_rl.sim.rendering.cpu.lighting import NO_CUTOFF

_Flag = mujoco.mjtRndFlag
_EFFECTS = {
    _Flag.mjRND_WIREFRAME: "wireframes",
    _Flag.mjRND_ADDITIVE: "additive transparency",
    _Flag.mjRND_FOG: "fog",
    _Flag.mjRND_SEGMENT: "segmentation",
}
_GEOM_NAMES = {int(mujoco.mjtGeom.mjGEOM_HFIELD): "height fields"}
_LIGHT_TYPES = (mujoco.mjtLightType.mjLIGHT_SPOT, mujoco.mjtLightType.mjLIGHT_DIRECTIONAL)


def check_model(model: Any) -> None:
    if not np.isin(model.tex_nchannel, (3, 4)).all():
        _refuse(["textures that are neither RGB nor RGBA"])


def check_capture(model: Any, capture: Any, geoms: np.ndarray) -> None:
    flags = capture.flags
    lights = capture.lights[: capture.nlight]
    features = [name for flag, name in _EFFECTS.items() if flags[flag]]
    features += [_name_geom_type(number) for number in sorted(set(geoms["type"].tolist()) - GEOM_TYPES)]
    checks = {
        "shadows": has_shadows(model, capture),
        "haze": bool(flags[_Flag.mjRND_SKYBOX] and flags[_Flag.mjRND_HAZE]) and _has_horizon(model, geoms),
        "orthographic cameras": capture.camera[0].orthographic,
        "point or image lights": any(light.type not in _LIGHT_TYPES for light in lights),
        "lights with a cutoff between 90 and 180 degrees": any(90 < light.cutoff < NO_CUTOFF for light in lights),
        "convex hulls": (geoms["dataid"][geoms["type"] == MESH] % 2).any(),
        "cube textures on meshes with texture coordinates": _has_cube_on_uvs(model, geoms),
        "labels": geoms["label"].view((np.uint8, geoms["label"].itemsize))[:, 0].any(),
    }
    features += [name for name, is_present in checks.items() if is_present]
    if features:
        _refuse(features)


def _name_geom_type(number: int) -> str:
    type_name = mujoco.mjtGeom(number).name.removeprefix("mjGEOM_").lower()
    return _GEOM_NAMES.get(number, f"geoms of the type {type_name}")


def _has_horizon(model: Any, geoms: np.ndarray) -> bool:
    is_endless = (geoms["type"] == PLANE) & ~geoms["size"][:, :2].any(1)
    return bool(is_endless.any() and mujoco.mjtTexture.mjTEXTURE_SKYBOX in model.tex_type)


def _has_cube_on_uvs(model: Any, geoms: np.ndarray) -> bool:
    materials = geoms["matid"][(geoms["texcoord"] != 0) & (geoms["matid"] >= 0)]
    textures = model.mat_texid[materials, mujoco.mjtTextureRole.mjTEXROLE_RGB]
    return bool((model.tex_type[textures[textures >= 0]] != mujoco.mjtTexture.mjTEXTURE_2D).any())


def _refuse(features: list[str]) -> None:
    names = ", ".join(features)
    raise UserError(f"env.renderer=cpu cannot draw {names}, which this scene has. Set env.renderer=opengl.")

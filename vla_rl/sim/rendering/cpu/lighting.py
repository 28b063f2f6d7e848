"""OpenGL's light at the corners of triangles: ambient, diffuse, and Blinn-Phong highlights."""

import math
from typing import Any

import mujoco
import numpy as np

from vla_rl.sim.rendering.cpu.jit import ONE, ZERO, inline
from vla_rl.sim.rendering.cpu.vectors import (
    add,
    dot,
    load,
    load_lane,
    normalize,
    power,
    scale,
    store_lane,
    subtract,
    to_float32,
)

LIGHT = np.dtype(
    [
        *((name, np.float32, 3) for name in ("position", "direction", "attenuation", "ambient", "diffuse", "specular")),
        ("cutoff_cosine", np.float32),
        ("exponent", np.float32),
        ("is_spot", np.bool_),
    ],
    align=True,
)

BATCH_CORNERS = 96
# Corners that are lit together. The first two fields are given, in the world's frame, and the last two are found.
CORNERS = np.dtype([(name, np.float32, (3, BATCH_CORNERS)) for name in ("position", "normal", "diffuse", "specular")])

NO_CUTOFF = 180  # in OpenGL, a spot light with this angle shines equally in all directions
_MAX_LIGHTS = 8  # MuJoCo's renderer ignores the rest
_AMBIENT_WITHOUT_LIGHTS = 0.3


def read_lights(capture: Any) -> np.ndarray:
    """Return the capture's lights, of the type `LIGHT`."""
    if not capture.nlight:
        lights = np.zeros(1, LIGHT)
        lights["ambient"] = _AMBIENT_WITHOUT_LIGHTS
        return lights
    records = []
    for light in capture.lights[: min(capture.nlight, _MAX_LIGHTS)]:
        colors = (light.ambient, light.diffuse, light.specular)
        cutoff_cosine = math.cos(math.radians(light.cutoff))
        exponent = 0 if light.cutoff == NO_CUTOFF else light.exponent
        is_spot = light.type == mujoco.mjtLightType.mjLIGHT_SPOT
        records.append((light.pos, light.dir, light.attenuation, *colors, cutoff_cosine, exponent, is_spot))
    return np.array(records, LIGHT)


@inline
def light_corners(corners: Any, count: int, lights: np.ndarray, eye: np.ndarray, shininess: Any) -> None:
    """Sum the light that the colour of a surface multiplies (`diffuse`), and that of its highlights (`specular`)."""
    for lane in range(count):
        store_lane(corners.normal, lane, normalize(load_lane(corners.normal, lane)))
        store_lane(corners.diffuse, lane, (ZERO, ZERO, ZERO))
        store_lane(corners.specular, lane, (ZERO, ZERO, ZERO))
    for light in lights:
        _add_light(corners, count, light, to_float32(load(eye)), shininess)


@inline
def _add_light(corners: Any, count: int, light: Any, eye: Any, shininess: Any) -> None:
    source = load(light.position)
    backwards = normalize(scale(load(light.direction), -ONE))
    attenuation = load(light.attenuation)
    ambient_color, diffuse_color, specular_color = load(light.ambient), load(light.diffuse), load(light.specular)
    is_spot, cutoff_cosine, exponent = light.is_spot, light.cutoff_cosine, light.exponent

    for lane in range(count):
        position = load_lane(corners.position, lane)
        normal = load_lane(corners.normal, lane)
        to_light = backwards
        strength = ONE
        if is_spot:
            offset = subtract(source, position)
            to_light = normalize(offset)
            distance = dot(offset, to_light)
            cosine = dot(to_light, backwards)
            falloff = dot(attenuation, (ONE, distance, distance * distance))
            strength = power(cosine, exponent) / falloff if cosine >= cutoff_cosine else ZERO

        incidence = max(dot(normal, to_light), ZERO)
        halfway = normalize(add(to_light, normalize(subtract(eye, position))))
        highlight = power(dot(normal, halfway), shininess) if incidence > ZERO else ZERO
        diffuse = scale(add(ambient_color, scale(diffuse_color, incidence)), strength)
        specular = scale(specular_color, highlight * strength)
        store_lane(corners.diffuse, lane, add(load_lane(corners.diffuse, lane), diffuse))
        store_lane(corners.specular, lane, add(load_lane(corners.specular, lane), specular))

"""Turning a scene file into a MuJoCo model, and drawing where things start."""

from pathlib import Path
from typing import Any

import mujoco
import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.tabletop.suite import Scene

FINGER_OPEN = 0.045
_HAND_LOW, _HAND_HIGH = (-0.1, -0.04, 0.13), (-0.04, 0.04, 0.16)
_GAP = 0.035  # between objects at the start: room for an open finger
_PLACEMENT_TRIES = 2000


def compile_scene(scene: Scene) -> Any:
    """qpos is the hand (6), the fingers (2), then a free joint (7) for each object in the file's order."""
    spec = mujoco.MjSpec.from_string(Path(__file__).with_name("robot.xml").read_text())
    box = mujoco.mjtGeom.mjGEOM_BOX
    for region in scene.regions.values():
        if region.color:
            centre, half = np.mean([region.x, region.y], axis=1), np.ptp([region.x, region.y], axis=1) / 2
            spec.worldbody.add_site(type=box, pos=[*centre, 0], size=[*(half + 1e-4), 5e-4], rgba=[*region.color, 1])
    for name, body in scene.objects.items():
        half = np.array(body.size) / 2
        added = spec.worldbody.add_body()
        added.add_freejoint()
        added.add_geom(
            name=f"object {name}",
            type=box if body.shape == "box" else mujoco.mjtGeom.mjGEOM_CYLINDER,
            size=half if body.shape == "box" else [half[0], half[2], 0],
            rgba=[*body.color, 1],
            density=600,
        )
    return spec.compile()


def draw_start(scene: Scene, rng: np.random.Generator) -> np.ndarray:
    bodies = list(scene.objects.values())
    regions = np.array([(scene.regions[body.region].x, scene.regions[body.region].y) for body in bodies])
    radii = np.array([max(body.size[:2]) / 2 for body in bodies])
    first, second = np.triu_indices(len(bodies), k=1)
    for _ in range(_PLACEMENT_TRIES):
        centres = rng.uniform(regions[..., 0], regions[..., 1])
        if (np.linalg.norm(centres[first] - centres[second], axis=1) >= radii[first] + radii[second] + _GAP).all():
            break
    else:
        raise UserError(f"{', '.join(scene.objects)} do not fit in their regions {_GAP} m apart. Enlarge the regions.")
    qpos = [*rng.uniform(_HAND_LOW, _HAND_HIGH), 0, 0, 0, FINGER_OPEN, FINGER_OPEN]
    for body, centre in zip(bodies, centres, strict=True):
        half_turn = np.radians(rng.uniform(-body.yaw, body.yaw)) / 2
        qpos += [*centre, body.size[2] / 2, np.cos(half_turn), 0, 0, np.sin(half_turn)]
    return np.array(qpos)

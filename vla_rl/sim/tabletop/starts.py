"""Sampling where the hand and the objects start."""

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.tabletop.scene_file import Condition, Scene

# Lengths are in metres.
FINGER_OPEN = 0.045  # the joint position of an open finger
_HAND_START_LOW = (-0.1, -0.04, 0.13)
_HAND_START_HIGH = (-0.04, 0.04, 0.16)
_OBJECT_GAP = 0.035  # between objects at the start, which leaves room for an open finger
_PLACEMENT_ATTEMPTS = 2000


def sample_initial_qpos(scene: Scene, task: str, rng: np.random.Generator) -> np.ndarray:
    """Return the joints of the hand (6), the fingers (2), then a free joint (7) for each object in the file's order."""
    centres = _sample_unsolved_centres(scene, task, rng)
    hand_position = rng.uniform(_HAND_START_LOW, _HAND_START_HIGH)
    hand_rotation = (0, 0, 0)

    qpos = [*hand_position, *hand_rotation, FINGER_OPEN, FINGER_OPEN]
    for body, centre in zip(scene.objects.values(), centres, strict=True):
        yaw = np.radians(rng.uniform(-body.yaw, body.yaw))
        quaternion = (np.cos(yaw / 2), 0, 0, np.sin(yaw / 2))
        qpos += [*centre, body.half_height, *quaternion]
    return np.array(qpos)


def _sample_unsolved_centres(scene: Scene, task: str, rng: np.random.Generator) -> np.ndarray:
    """Sample again while the goal already holds, since any policy would succeed from there."""
    for _ in range(_PLACEMENT_ATTEMPTS):
        centres = _sample_object_centres(scene, rng)
        centres_by_name = dict(zip(scene.objects, centres, strict=True))
        if not all(_holds_at_start(scene, condition, centres_by_name) for condition in scene.tasks[task].goal):
            return centres
    raise UserError(f"The goal of the task '{task}' already holds at its start. Start its objects in other regions.")


def _holds_at_start(scene: Scene, condition: Condition, centres: dict[str, np.ndarray]) -> bool:
    """Objects start on the table, so that only `in` can hold."""
    if condition[0] != "in":
        return False
    _, name, region = condition
    return scene.regions[region].contains(*centres[name])


def _sample_object_centres(scene: Scene, rng: np.random.Generator) -> np.ndarray:
    """Return [objects, 2]: a point in each object's region. All are sampled again until no two are too close."""
    bodies = list(scene.objects.values())
    regions = [scene.regions[body.region] for body in bodies]
    lows = np.array([(region.x[0], region.y[0]) for region in regions])
    highs = np.array([(region.x[1], region.y[1]) for region in regions])

    radii = np.array([max(body.size[:2]) / 2 for body in bodies])
    first, second = np.triu_indices(len(bodies), k=1)  # every pair of objects
    min_distances = radii[first] + radii[second] + _OBJECT_GAP

    for _ in range(_PLACEMENT_ATTEMPTS):
        centres = rng.uniform(lows, highs)
        distances = np.linalg.norm(centres[first] - centres[second], axis=1)
        if (distances >= min_distances).all():
            return centres
    names = ", ".join(scene.objects)
    raise UserError(f"{names} do not fit in their regions {_OBJECT_GAP} m apart. Enlarge the regions.")

"""A scripted expert for any tabletop goal. It keeps no memory, so it recovers from whatever state it is given."""

from typing import NamedTuple

import numpy as np

from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.tabletop.simulator import ACTION_SCALE, LIFT_HEIGHT, TabletopWorld

_OPEN = -1.0
_CLOSE = 1.0

# Lengths are in metres.
_TOLERANCE = 0.012  # the hand is at its target when it is this close
_CLEARANCE = 0.035  # above the tallest object, when travelling
_DROP_HEIGHT = 0.008  # above its destination, an object is let go
_MIN_HAND_HEIGHT = 0.012  # keeps the fingertips off the table


class _Motion(NamedTuple):
    translation: np.ndarray  # of the hand, along x, y and z
    gripper: float


def expert_action(world: TabletopWorld) -> np.ndarray:
    """Return an action that works towards the first condition of the goal that does not hold."""
    condition = world.first_unmet_condition()
    if condition is None:
        return np.array(LIBERO_ROBOT.idle_action)

    predicate, name, *target = condition
    if not world.is_grasped(name):
        motion = _pick(world, name)
    elif predicate == "lifted":
        motion = _Motion(np.array([0, 0, LIFT_HEIGHT]), _CLOSE)
    else:
        motion = _place(world, name, _destination(world, predicate, name, *target))

    translation = motion.translation
    translation[2] = max(translation[2], _MIN_HAND_HEIGHT - world.hand_position[2])
    rotation = np.array([0, 0, _grasp_yaw(world, name)]) - world.hand_angles
    pose_action = np.concatenate([translation, rotation]) / ACTION_SCALE
    return np.append(pose_action.clip(-1, 1), motion.gripper)


def _pick(world: TabletopWorld, name: str) -> _Motion:
    """Approach an object from above, and close the fingers on it."""
    translation = world.position(name) - world.hand_position
    horizontal_distance = np.hypot(*translation[:2])
    if horizontal_distance < _TOLERANCE and translation[2] > -_TOLERANCE:
        return _Motion(translation, _CLOSE)

    # The hand comes down a funnel: the further it is to the side, the higher it stays.
    funnel_height = _highest_top(world) / 2 + _CLEARANCE
    translation[2] += np.clip(3 * (horizontal_distance - _TOLERANCE), 0, funnel_height)
    return _Motion(translation, _OPEN)


def _place(world: TabletopWorld, name: str, destination: np.ndarray) -> _Motion:
    """Carry the grasped object over the others, lower it, and let go."""
    translation = destination - world.position(name)
    horizontal_distance = np.hypot(*translation[:2])
    if horizontal_distance < _TOLERANCE:
        low_enough = translation[2] > -_DROP_HEIGHT
        return _Motion(translation, _OPEN if low_enough else _CLOSE)

    rise = _highest_top(world, skip=name) + _CLEARANCE - world.underside_height(name)
    would_collide = rise > _CLEARANCE
    if would_collide and horizontal_distance > 2 * _TOLERANCE:
        translation[:2] = 0
    translation[2] = rise
    return _Motion(translation, _CLOSE)


def _destination(world: TabletopWorld, predicate: str, name: str, target: str) -> np.ndarray:
    """Return where the object's centre should come to rest."""
    objects = world.scene.objects
    half_height = objects[name].half_height
    if predicate == "on":
        return world.position(target) + np.array([0, 0, objects[target].half_height + half_height])
    region = world.scene.regions[target]
    return np.array([np.mean(region.x), np.mean(region.y), half_height])


def _highest_top(world: TabletopWorld, skip: str = "") -> float:
    """Return how far above the table the objects reach, leaving out the one named `skip`."""
    tops = [world.position(name)[2] + body.half_height for name, body in world.scene.objects.items() if name != skip]
    return max(tops, default=0.0)


def _grasp_yaw(world: TabletopWorld, name: str) -> float:
    """Return the smallest yaw, in radians, that puts the fingers flat on two faces of an object."""
    body = world.scene.objects[name]
    if body.shape == "cylinder":
        return 0.0
    rotation = world.rotation(name)
    object_yaw = np.arctan2(rotation[1, 0], rotation[0, 0])
    is_square = body.size[0] == body.size[1]
    period = np.pi / 2 if is_square else np.pi
    return float((object_yaw + period / 2) % period - period / 2)

"""Scripted experts. One drops libero_object's items into the basket, and one sets libero_goal's bowl down somewhere.

They read the collision shapes and keep no memory, so they recover from whatever state they are given.
"""

from typing import NamedTuple

import mujoco
import numpy as np

from vla_rl.sim.libero.scene import CompiledScene
from vla_rl.sim.libero.simulator import LiberoWorld

_OPEN = -1.0
_CLOSE = 1.0
_GAIN = 15.0  # action per metre

# Lengths are in metres.
_TOLERANCE = 0.012  # the hand is at its target when it is this close
_GRASP_DEPTH = 0.03  # below an object's top
_MAX_GRASP_WIDTH = 0.07  # across the fingers; a wider object is taken the other way round
_FUNNEL_HEIGHT = 0.12  # the most that the hand stays above the grasp point while it approaches
_RIM_CLEARANCE = 0.05  # between the basket's rim and the underside of the carried object
_MAX_RISE_WHILE_MOVING = 0.1  # an object that has further to rise goes straight up
_INTO_RIM = np.array([0, 0.01, 0.025])  # from the top of the bowl's outer edge to where the fingers close
_PINCH_WIDTH = 0.02  # between fingers that hold the rim, at most
_PINCH_DISTANCE = 0.035  # from the grasp point, at most
_PRESS_DEPTH = 0.04  # how far below a support's top the bowl is aimed: the cabinet's box ends above its surface
_ABOVE_REGION = np.array([0, 0, 0.015])  # the stove's region lies below its burner

_HAND_DOWN = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, -1]])  # the hand's rotation at rest
_QUARTER_TURN = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]])  # about the vertical


class _Box(NamedTuple):
    """The corners of a box whose edges run along the world's axes."""

    low: np.ndarray
    high: np.ndarray

    @property
    def centre(self) -> np.ndarray:
        return (self.low + self.high) / 2


class _Motion(NamedTuple):
    translation: np.ndarray  # of the hand, along x, y and z
    gripper: float


def basket_action(world: LiberoWorld) -> np.ndarray:
    scene = _enter(world)
    item, basket = (scene.env.objects_dict[name] for name in scene.env.obj_of_interest)
    item_box = _bounding_box(scene, item.contact_geoms)
    basket_box = _bounding_box(scene, basket.contact_geoms)
    to_basket = (basket_box.low + basket_box.high - item_box.low - item_box.high)[:2] / 2  # between their centres

    if scene.env._check_grasp(scene.robot.gripper, item.contact_geoms):
        motion = _carry(item_box, basket_box, to_basket)
    elif np.hypot(*to_basket) < 5 * _TOLERANCE:
        motion = _Motion(np.zeros(3), _OPEN)  # the object is falling in
    else:
        grasp_height = max(item_box.high[2] - _GRASP_DEPTH, item_box.centre[2])
        motion = _pick(scene, np.append(item_box.centre[:2], grasp_height))
    return _to_action(scene, motion, _grasp_rotation(item_box))


def bowl_action(world: LiberoWorld) -> np.ndarray:
    """The bowl is too wide for the fingers, so it is taken by its rim, on the side away from the cabinet."""
    scene = _enter(world)
    bowl_name, support_name = scene.env.obj_of_interest
    bowl_box = _bounding_box(scene, scene.env.objects_dict[bowl_name].contact_geoms)
    rim = np.array([bowl_box.centre[0], bowl_box.high[1], bowl_box.high[2]])
    grasp_point = rim - _INTO_RIM

    if _pinches(scene, grasp_point):
        motion = _set_down(bowl_box, _top_of(scene, support_name))
    else:
        motion = _pick(scene, grasp_point)
    return _to_action(scene, motion, _HAND_DOWN)


def _enter(world: LiberoWorld) -> CompiledScene:
    scene = world.enter()
    mujoco.mj_forward(scene.model, scene.data)  # another episode may have had the scene last
    return scene


def _to_action(scene: CompiledScene, motion: _Motion, rotation: np.ndarray) -> np.ndarray:
    hand_rotation = scene.data.site_xmat[scene.robot.eef_site_id].reshape(3, 3)
    position_action = (_GAIN * motion.translation).clip(-1, 1)
    rotation_action = _rotation_error(hand_rotation, rotation).clip(-0.5, 0.5)
    return np.array([*position_action, *rotation_action, motion.gripper])


def _pick(scene: CompiledScene, grasp_point: np.ndarray) -> _Motion:
    """Approach a point from above, and close the fingers there."""
    translation = grasp_point - scene.data.site_xpos[scene.robot.eef_site_id]
    horizontal_distance = np.hypot(*translation[:2])
    arrived = horizontal_distance < _TOLERANCE and translation[2] > -_TOLERANCE

    # The hand comes down a funnel: the further it is to the side, the higher it stays.
    translation[2] += np.clip(4 * (horizontal_distance - _TOLERANCE), 0, _FUNNEL_HEIGHT)
    return _Motion(translation, _CLOSE if arrived else _OPEN)


def _pinches(scene: CompiledScene, grasp_point: np.ndarray) -> bool:
    """Tell whether the fingers have closed at a point.

    robosuite's test needs both pads to touch. On a sloping rim that comes and goes, in a way that no policy can see.
    """
    left, right = (scene.data.joint(name).qpos[0] for name in scene.robot.gripper.joints)
    distance = np.linalg.norm(grasp_point - scene.data.site_xpos[scene.robot.eef_site_id])
    return bool(left - right < _PINCH_WIDTH and distance < _PINCH_DISTANCE)


def _set_down(item_box: _Box, target: np.ndarray) -> _Motion:
    """Lift the grasped object above a point, move it over, and lower it until it rests there."""
    horizontal_move = target[:2] - item_box.centre[:2]
    horizontal_distance = np.hypot(*horizontal_move)
    clearance = np.clip(2 * (horizontal_distance - 3 * _TOLERANCE), -_PRESS_DEPTH, _RIM_CLEARANCE)
    rise = target[2] + clearance - item_box.low[2]

    # The further it has to rise, the slower it moves over, or it would run into the side of what it is to stand on.
    max_move = np.clip(2 * _RIM_CLEARANCE - rise, 0, None)
    return _Motion(np.append(horizontal_move.clip(-max_move, max_move), rise), _CLOSE)


def _top_of(scene: CompiledScene, name: str) -> np.ndarray:
    """Return the middle of an object's top, or of a region."""
    if name not in scene.env.objects_dict:
        return scene.data.site(name).xpos + _ABOVE_REGION
    box = _bounding_box(scene, scene.env.objects_dict[name].contact_geoms)
    return np.append(box.centre[:2], box.high[2])


def _carry(item_box: _Box, basket_box: _Box, to_basket: np.ndarray) -> _Motion:
    """Lift the grasped object above the rim, move it over the basket, and let go."""
    rise = basket_box.high[2] + _RIM_CLEARANCE - item_box.low[2]
    horizontal_move = to_basket if rise < _MAX_RISE_WHILE_MOVING else np.zeros(2)
    over_basket = np.hypot(*to_basket) < 2 * _TOLERANCE
    return _Motion(np.append(horizontal_move, rise), _OPEN if over_basket else _CLOSE)


def _grasp_rotation(item_box: _Box) -> np.ndarray:
    """Return the rotation of the hand with which the object fits between the fingers."""
    size_x, size_y, _ = item_box.high - item_box.low
    if size_y > max(_MAX_GRASP_WIDTH, size_x):
        return _QUARTER_TURN @ _HAND_DOWN
    return _HAND_DOWN


def _rotation_error(current: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Return the axis that turns one rotation matrix into another, times the sine of the angle."""
    return np.cross(current.T, target.T).sum(0) / 2


def _bounding_box(scene: CompiledScene, geom_names: list[str]) -> _Box:
    geom_ids = [scene.model.geom(name).id for name in geom_names]
    centres = scene.data.geom_xpos[geom_ids]
    rotations = scene.data.geom_xmat[geom_ids].reshape(-1, 3, 3)
    half_extents = np.einsum("gij,gj->gi", np.abs(rotations), scene.model.geom_size[geom_ids])
    return _Box(low=(centres - half_extents).min(0), high=(centres + half_extents).max(0))

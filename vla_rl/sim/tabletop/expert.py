"""A scripted expert for any tabletop goal. It keeps no memory, so it recovers from whatever state it is given."""

import numpy as np

from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.tabletop.simulator import ACTION_SCALE, LIFT_HEIGHT, TabletopWorld

_OPEN, _CLOSE = -1.0, 1.0
_ALIGNED = 0.012  # metres
_CLEARANCE = 0.035  # above the tallest object, when travelling


def expert_action(world: TabletopWorld) -> np.ndarray:
    unmet = next((predicate for predicate in world.goal if not world.holds(*predicate)), None)
    if unmet is None:
        return np.array(LIBERO_ROBOT.idle_action)
    predicate, name, *target = unmet
    hand = world.data.qpos[:3]
    if not world.grasped(name):
        move, grip = _fetch(world, name)
    elif predicate == "lifted":
        move, grip = np.array([0, 0, LIFT_HEIGHT]), _CLOSE
    else:
        move, grip = _deliver(world, name, _destination(world, predicate, name, target[0]))
    turn = np.array([0, 0, _grasp_yaw(world, name)]) - world.data.qpos[3:6]
    move[2] = max(move[2], 0.012 - hand[2])  # the fingertips stay off the table
    return np.append((np.concatenate([move, turn]) / ACTION_SCALE).clip(-1, 1), grip)


def _fetch(world: TabletopWorld, name: str) -> tuple[np.ndarray, float]:
    move = world.position(name) - world.data.qpos[:3]
    sideways = np.hypot(*move[:2])
    if sideways < _ALIGNED and move[2] > -_ALIGNED:
        return move, _CLOSE
    # Come down a funnel: the further to the side, the higher.
    move[2] += np.clip(3 * (sideways - _ALIGNED), 0, _tallest(world) / 2 + _CLEARANCE)
    return move, _OPEN


def _deliver(world: TabletopWorld, name: str, destination: np.ndarray) -> tuple[np.ndarray, float]:
    position = world.position(name)
    move = destination - position
    if np.hypot(*move[:2]) < _ALIGNED:
        return move, _OPEN if move[2] > -0.008 else _CLOSE
    underside = position[2] - world.scene.objects[name].size[2] / 2
    rise = _tallest(world, skip=name) + _CLEARANCE - underside
    if rise > _CLEARANCE and np.hypot(*move[:2]) > 2 * _ALIGNED:
        move[:2] = 0
    move[2] = rise
    return move, _CLOSE


def _destination(world: TabletopWorld, predicate: str, name: str, target: str) -> np.ndarray:
    """Where the object's centre should come to rest."""
    height = world.scene.objects[name].size[2] / 2
    if predicate == "on":
        return world.position(target) + np.array([0, 0, world.scene.objects[target].size[2] / 2 + height])
    region = world.scene.regions[target]
    return np.array([np.mean(region.x), np.mean(region.y), height])


def _tallest(world: TabletopWorld, skip: str = "") -> float:
    tops = [world.position(name)[2] + body.size[2] / 2 for name, body in world.scene.objects.items() if name != skip]
    return max(tops, default=0.0)


def _grasp_yaw(world: TabletopWorld, name: str) -> float:
    """The smallest turn that puts the fingers flat on two faces."""
    body = world.scene.objects[name]
    if body.shape == "cylinder":
        return 0.0
    rotation = world.rotation(name)
    period = np.pi / 2 if body.size[0] == body.size[1] else np.pi
    return float((np.arctan2(rotation[1, 0], rotation[0, 0]) + period / 2) % period - period / 2)

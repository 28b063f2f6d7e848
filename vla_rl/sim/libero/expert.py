"""A scripted expert for libero_object: it reads the collision shapes, grasps from above and drops into the basket.
It keeps no memory, so it recovers from whatever state it is given."""

import mujoco
import numpy as np

from vla_rl.sim.libero.simulator import LiberoWorld

_OPEN, _CLOSE = -1.0, 1.0
_GAIN = 15.0  # action per metre
_ALIGNED = 0.012
_GRASP_DEPTH = 0.03  # below an object's top
_WIDEST = 0.07  # across the fingers; a wider object is taken the other way round
_DOWN = np.array([[0.0, 1, 0], [1, 0, 0], [0, 0, -1]])  # the hand's rotation at rest


def expert_action(world: LiberoWorld) -> np.ndarray:
    stage = world.enter()
    mujoco.mj_forward(stage.model, stage.data)  # another episode may have had the scene last
    item, basket = (stage.env.objects_dict[name] for name in stage.env.obj_of_interest)
    (low, high), (basket_low, basket_high) = _bounds(world, item.contact_geoms), _bounds(world, basket.contact_geoms)
    hand, rotation = stage.data.site_xpos[stage.robot.eef_site_id], stage.data.site_xmat[stage.robot.eef_site_id]
    to_basket = (basket_low + basket_high - low - high)[:2] / 2
    if stage.env._check_grasp(stage.robot.gripper, item.contact_geoms):
        rise = basket_high[2] + 0.05 - low[2]
        move = np.append(to_basket if rise < 0.1 else [0, 0], rise)
        grip = _OPEN if np.hypot(*to_basket) < 2 * _ALIGNED else _CLOSE
    elif np.hypot(*to_basket) < 5 * _ALIGNED:
        move, grip = np.zeros(3), _OPEN  # it is falling in
    else:
        move = np.append((low + high)[:2] / 2, max(high[2] - _GRASP_DEPTH, (low + high)[2] / 2)) - hand
        sideways = np.hypot(*move[:2])
        grip = _CLOSE if sideways < _ALIGNED and move[2] > -_ALIGNED else _OPEN
        move[2] += np.clip(4 * (sideways - _ALIGNED), 0, 0.12)  # come down a funnel
    size = high - low
    wanted = np.array([[0.0, -1, 0], [1, 0, 0], [0, 0, 1]]) @ _DOWN if size[1] > max(_WIDEST, size[0]) else _DOWN
    turn = np.cross(rotation.reshape(3, 3).T, wanted.T).sum(0) / 2
    return np.array([*(_GAIN * move).clip(-1, 1), *turn.clip(-0.5, 0.5), grip])


def _bounds(world: LiberoWorld, geoms: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The corners of the upright box around some shapes."""
    model, data = world.scene.model, world.scene.data
    ids = [model.geom(name).id for name in geoms]
    half = np.einsum("gij,gj->gi", np.abs(data.geom_xmat[ids].reshape(-1, 3, 3)), model.geom_size[ids])
    return (data.geom_xpos[ids] - half).min(0), (data.geom_xpos[ids] + half).max(0)

"""Scripted controllers for PickCube and PushCube. They keep no memory, so they recover from any disturbance."""

from typing import Any

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.maniskill.simulator import ManiSkillWorld

# A full action aims 0.1 m or 0.1 rad away, and a step gets about a third of the way.
_POSITION_GAIN = 15.0  # for each metre
_ROTATION_GAIN = 10.0  # for each radian
_OPEN = 1.0
_CLOSED = -1.0

_CLEARANCE = 0.06  # metres above the cube's centre, from where the fingers cannot touch it
_RUN_UP = 0.05  # metres behind the cube's centre, from where a push begins


def expert_action(world: ManiSkillWorld) -> np.ndarray:
    check_has_expert(world.scene.task_name)
    return _CONTROLLERS[world.scene.task_name](world.scene.env)


def check_has_expert(task_name: str) -> None:
    if task_name not in _CONTROLLERS:
        raise UserError(
            f"{task_name} has no scripted expert. Set env.tasks=[{','.join(_CONTROLLERS)}], "
            "or start from a checkpoint by setting policy.path."
        )


def _pick_cube(env: Any) -> np.ndarray:
    """Turn the fingers to face the cube, descend as they line up, close them, and carry it to the goal."""
    tool = _transform(env.agent.tcp)
    cube = _transform(env.cube)
    if env.agent.is_grasping(env.cube):
        return _action(_transform(env.goal_site)[:3, 3] - cube[:3, 3], 0.0, _CLOSED)

    offset = cube[:3, 3] - tool[:3, 3]
    quarter_turn = np.pi / 2
    turn = (_yaw(cube) - _yaw(tool) + quarter_turn / 2) % quarter_turn - quarter_turn / 2
    if np.linalg.norm(offset) < 0.012:
        return _action(offset, turn, _CLOSED)
    misalignment = max(np.linalg.norm(offset[:2]) / 0.015, abs(turn) / 0.2)
    offset[2] += _CLEARANCE * np.clip(misalignment - 1, 0, 1)
    return _action(offset, turn, _OPEN)


def _push_cube(env: Any) -> np.ndarray:
    """Get behind the cube, passing above it, and push. The target always lies from the cube along x."""
    offset = _transform(env.obj)[:3, 3] - _transform(env.agent.tcp)[:3, 3]
    ahead, aside, above = offset
    is_behind = ahead > 0.02
    if is_behind and abs(aside) < 0.02 and above > -0.02:
        return _action(offset + np.array([0.03, 0, 0]), 0.0, _CLOSED)
    height = _CLEARANCE * np.clip((0.035 - ahead) / 0.02, 0, 1)
    return _action(offset + np.array([-_RUN_UP, 0, height]), 0.0, _CLOSED)


_CONTROLLERS = {"PickCube-v1": _pick_cube, "PushCube-v1": _push_cube}


def _transform(body: Any) -> np.ndarray:
    """Return a body's pose as a 4 x 4 matrix."""
    return body.pose.sp.to_transformation_matrix().astype(np.float64)


def _yaw(transform: np.ndarray) -> float:
    return np.arctan2(transform[1, 0], transform[0, 0])


def _action(offset: np.ndarray, turn: float, gripper: float) -> np.ndarray:
    """ManiSkill's Panda turns the other way than its action says."""
    return np.array([*(_POSITION_GAIN * offset), 0, 0, -_ROTATION_GAIN * turn, gripper]).clip(-1, 1)

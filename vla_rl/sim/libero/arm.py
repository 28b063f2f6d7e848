"""Starting the hand elsewhere."""

from typing import Any

import mujoco
import numpy as np

_ITERATIONS = 10
_DAMPING = 1e-4


def move_hand(robot: Any, model: Any, data: Any, offset: np.ndarray) -> None:
    """Shift the hand by inverse kinematics, without turning it. The controller's posture moves along."""
    controller = robot.controller
    hand = data.site(robot.eef_site_id)
    joint_ranges = model.jnt_range[controller.joint_index]
    target_position = hand.xpos + offset
    target_axes = hand.xmat.reshape(3, 3).T.copy()
    first_joints = data.qpos[controller.qpos_index]
    jacobian = np.empty((6, model.nv))
    for _ in range(_ITERATIONS):
        mujoco.mj_jacSite(model, data, jacobian[:3], jacobian[3:], robot.eef_site_id)
        arm_jacobian = jacobian[:, controller.qvel_index]
        rotation_error = np.cross(hand.xmat.reshape(3, 3).T, target_axes).sum(0) / 2
        error = np.concatenate([target_position - hand.xpos, rotation_error])
        change = arm_jacobian.T @ np.linalg.solve(arm_jacobian @ arm_jacobian.T + _DAMPING * np.eye(6), error)
        joints = data.qpos[controller.qpos_index] + change
        data.qpos[controller.qpos_index] = joints.clip(*joint_ranges.T)
        mujoco.mj_kinematics(model, data)
        mujoco.mj_comPos(model, data)
    controller.initial_joint = controller.initial_joint + data.qpos[controller.qpos_index] - first_joints
    controller.update(force=True)  # or else its first step would aim for where the hand was

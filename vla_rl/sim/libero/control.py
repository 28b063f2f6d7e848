"""robosuite's operational-space controller and gripper, as one compiled loop around MuJoCo.

It gives robosuite's states bit for bit, so the arithmetic is robosuite's own kernels, on matrices with the same memory
order: a last-digit difference grows to centimetres within an episode. What it leaves out is two of the three forward
passes of each substep, and the Python between them.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numba
import numpy as np
from llvmlite.binding import load_library_permanently
from numba import types
from robosuite.utils.control_utils import nullspace_torques, opspace_matrices, orientation_error

# Called by name, not through ctypes pointers, so that numba can cache the compiled loop on disk.
load_library_permanently(str(next(Path(mujoco.__file__).parent.glob("libmujoco*"))))
_step1 = types.ExternalFunction("mj_step1", types.void(types.intp, types.intp))
_step2 = types.ExternalFunction("mj_step2", types.void(types.intp, types.intp))
_site_jacobian = types.ExternalFunction("mj_jacSite", types.void(*[types.intp] * 4, types.intc))
_full_mass = types.ExternalFunction("mj_fullM", types.void(*[types.intp] * 3))


class _Arm(NamedTuple):
    """Addresses of MuJoCo's structures, views into them, and constants."""

    model: int
    data: int
    site: int
    joints: np.ndarray  # into qpos
    dofs: np.ndarray  # into qvel
    motors: np.ndarray  # into ctrl
    torque_limits: np.ndarray  # [2, 7]
    fingers: np.ndarray  # into ctrl
    finger_ranges: np.ndarray  # [2, 2]
    qpos: np.ndarray
    qvel: np.ndarray
    ctrl: np.ndarray
    gravity: np.ndarray  # and the other bias forces
    sparse_mass: np.ndarray
    site_position: np.ndarray
    site_rotation: np.ndarray


class _Goal(NamedTuple):
    position: np.ndarray
    rotation: np.ndarray
    posture: np.ndarray
    stiffness: np.ndarray
    damping: np.ndarray
    finger_change: np.ndarray  # per substep


# The controller's attributes that `_sense` computes, in its order.
_SENSED = (
    "ee_pos",
    "ee_ori_mat",
    "ee_pos_vel",
    "ee_ori_vel",
    "joint_pos",
    "joint_vel",
    "J_pos",
    "J_ori",
    "J_full",
    "mass_matrix",
)


@numba.njit(cache=True)
def _sense(arm: _Arm) -> tuple[np.ndarray, ...]:
    count = len(arm.qvel)
    linear, angular, mass = np.empty((3, count)), np.empty((3, count)), np.empty((count, count))
    _site_jacobian(arm.model, arm.data, linear.ctypes.data, angular.ctypes.data, arm.site)
    _full_mass(arm.model, mass.ctypes.data, arm.sparse_mass.ctypes.data)
    both = np.vstack((linear[:, arm.dofs], angular[:, arm.dofs]))
    return (
        arm.site_position.copy(),
        arm.site_rotation.copy(),
        linear @ arm.qvel,
        angular @ arm.qvel,
        arm.qpos[arm.joints],
        arm.qvel[arm.dofs],
        np.asfortranarray(both[:3]),
        np.asfortranarray(both[3:]),
        np.asfortranarray(both),
        np.asfortranarray(mass[arm.dofs][:, arm.dofs]),
    )


@numba.njit(cache=True)
def _advance(arm: _Arm, goal: _Goal, sensed: tuple[np.ndarray, ...], grip: np.ndarray, start: int, stop: int) -> None:
    """Run substeps `start` to `stop`. The caller has begun substep 0, and `sensed` is its reading."""
    for substep in range(start, stop):
        if substep:
            _step1(arm.model, arm.data)
            sensed = _sense(arm)
        position, rotation, velocity, spin, joints, joint_speeds, linear, angular, jacobian, mass = sensed
        force = (goal.position - position) * goal.stiffness[:3] - velocity * goal.damping[:3]
        moment = orientation_error(goal.rotation, rotation) * goal.stiffness[3:] - spin * goal.damping[3:]
        _, linear_inertia, angular_inertia, nullspace = opspace_matrices(mass, jacobian, linear, angular)
        torques = (
            jacobian.T @ np.concatenate((linear_inertia @ force, angular_inertia @ moment)) + arm.gravity[arm.dofs]
        )
        torques += nullspace_torques(mass, nullspace, goal.posture, joints, joint_speeds)
        arm.ctrl[arm.motors] = np.minimum(np.maximum(torques, arm.torque_limits[0]), arm.torque_limits[1])
        grip[:] = np.minimum(np.maximum(grip + goal.finger_change, -1.0), 1.0)
        low, high = arm.finger_ranges[:, 0], arm.finger_ranges[:, 1]
        arm.ctrl[arm.fingers] = 0.5 * (high + low) + 0.5 * (high - low) * grip
        _step2(arm.model, arm.data)


class CompiledLoop:
    """Steps one scene. An episode's state stays in robosuite's controller and gripper, where snapshots find it."""

    def __init__(self, env: Any) -> None:
        self._robot = robot = env.robots[0]
        self._model, self._data = model, data = env.sim.model._model, env.sim.data._data
        site, fingers = (
            model.site(robot.controller.eef_name).id,
            [model.actuator(name).id for name in robot.gripper.actuators],
        )
        model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR  # nothing here reads the wrist's force sensors
        self.substeps = int(env.control_timestep / env.model_timestep)
        self._arm = _Arm(
            model._address,
            data._address,
            site,
            np.array(robot.controller.qpos_index),
            np.array(robot.controller.qvel_index),
            np.array(robot._ref_joint_actuator_indexes),
            np.array(robot.torque_limits),
            np.array(fingers),
            model.actuator_ctrlrange[fingers],
            data.qpos,
            data.qvel,
            data.ctrl,
            data.qfrc_bias,
            data.qM,
            data.site_xpos[site],
            data.site_xmat[site].reshape(3, 3),
        )

    def begin(self, action: np.ndarray) -> Callable[[int, int], None]:
        """Set the step's goals. Returns a function that runs its substeps from `start` to `stop`."""
        controller, gripper = self._robot.controller, self._robot.gripper
        mujoco.mj_step1(self._model, self._data)
        # The first substep after a reset acts on the reading from before the initial state was set, as in robosuite.
        sensed = _sense(self._arm) if controller.new_update else tuple(getattr(controller, name) for name in _SENSED)
        controller.ee_pos, controller.ee_ori_mat, controller.new_update = sensed[0], sensed[1], False
        controller.set_goal(action[:6])
        controller.new_update = True
        change = np.array([-1.0, 1.0]) * gripper.speed * np.sign(action[6])
        goal = _Goal(
            controller.goal_pos, controller.goal_ori, controller.initial_joint, controller.kp, controller.kd, change
        )
        gripper.current_action = grip = gripper.current_action + np.zeros(2)
        return lambda start, stop: _advance(self._arm, goal, sensed, grip, start, stop)

"""robosuite's operational-space controller and gripper, as one compiled loop around MuJoCo.

It gives robosuite's states bit for bit, because a difference in the last digit grows to centimetres within an episode.
It therefore calls robosuite's own kernels, on matrices with the same memory order, and the order of its arithmetic
must not change. What it leaves out is two of the three forward passes of each substep, and the Python between them.
"""

from pathlib import Path
from typing import Any, NamedTuple

import mujoco
import numba
import numpy as np
from llvmlite.binding import load_library_permanently
from numba import types
from robosuite.utils.control_utils import nullspace_torques, opspace_matrices, orientation_error

# MuJoCo's C functions are called by name, not through ctypes pointers, so that numba can cache the loop on disk.
_MUJOCO_LIBRARY = next(Path(mujoco.__file__).parent.glob("libmujoco*"))
load_library_permanently(str(_MUJOCO_LIBRARY))
_POINTER = types.intp
_mj_step1 = types.ExternalFunction("mj_step1", types.void(_POINTER, _POINTER))
_mj_step2 = types.ExternalFunction("mj_step2", types.void(_POINTER, _POINTER))
_mj_jac_site = types.ExternalFunction("mj_jacSite", types.void(_POINTER, _POINTER, _POINTER, _POINTER, types.intc))
_mj_full_m = types.ExternalFunction("mj_fullM", types.void(_POINTER, _POINTER, _POINTER))


class _Arm(NamedTuple):
    """What the compiled loop needs of a scene: the addresses of MuJoCo's structures, constants, and views."""

    model_address: int
    data_address: int
    site_id: int  # of the end effector
    qpos_indices: np.ndarray  # of the arm's joints
    qvel_indices: np.ndarray
    motor_indices: np.ndarray  # into ctrl
    torque_limits: np.ndarray  # [low and high, joints]
    finger_indices: np.ndarray  # into ctrl
    finger_ranges: np.ndarray  # [fingers, low and high]

    # The rest are views into `MjData`, so they follow the simulation.
    qpos: np.ndarray
    qvel: np.ndarray
    ctrl: np.ndarray
    bias_forces: np.ndarray  # gravity, Coriolis and centrifugal
    sparse_mass: np.ndarray
    site_position: np.ndarray
    site_rotation: np.ndarray


class _Goal(NamedTuple):
    """What the controller aims for during one action."""

    position: np.ndarray
    rotation: np.ndarray
    posture: np.ndarray  # the joint positions that the nullspace torques pull towards
    stiffness: np.ndarray  # three values for the position, then three for the rotation
    damping: np.ndarray
    gripper_change: np.ndarray  # per substep


class _Reading(NamedTuple):
    """The arm's state at one substep, under the names of the attributes in which robosuite's controller keeps it."""

    ee_pos: np.ndarray  # "ee" is the end effector
    ee_ori_mat: np.ndarray
    ee_pos_vel: np.ndarray
    ee_ori_vel: np.ndarray
    joint_pos: np.ndarray
    joint_vel: np.ndarray
    J_pos: np.ndarray  # "J" is the Jacobian
    J_ori: np.ndarray
    J_full: np.ndarray
    mass_matrix: np.ndarray


@numba.njit(cache=True)
def _read_arm(arm: _Arm) -> _Reading:
    """Return what robosuite's `Controller.update` would compute."""
    num_dofs = len(arm.qvel)
    position_jacobian = np.empty((3, num_dofs))
    rotation_jacobian = np.empty((3, num_dofs))
    mass_matrix = np.empty((num_dofs, num_dofs))
    _mj_jac_site(
        arm.model_address, arm.data_address, position_jacobian.ctypes.data, rotation_jacobian.ctypes.data, arm.site_id
    )
    _mj_full_m(arm.model_address, mass_matrix.ctypes.data, arm.sparse_mass.ctypes.data)

    dofs = arm.qvel_indices
    arm_jacobian = np.vstack((position_jacobian[:, dofs], rotation_jacobian[:, dofs]))
    return _Reading(
        ee_pos=arm.site_position.copy(),
        ee_ori_mat=arm.site_rotation.copy(),
        ee_pos_vel=position_jacobian @ arm.qvel,
        ee_ori_vel=rotation_jacobian @ arm.qvel,
        joint_pos=arm.qpos[arm.qpos_indices],
        joint_vel=arm.qvel[dofs],
        J_pos=np.asfortranarray(arm_jacobian[:3]),
        J_ori=np.asfortranarray(arm_jacobian[3:]),
        J_full=np.asfortranarray(arm_jacobian),
        mass_matrix=np.asfortranarray(mass_matrix[dofs][:, dofs]),
    )


@numba.njit(cache=True)
def _drive_arm(arm: _Arm, goal: _Goal, reading: _Reading) -> None:
    """Set the motors' torques, as robosuite's `OperationalSpaceController.run_controller` computes them."""
    position_error = goal.position - reading.ee_pos
    rotation_error = orientation_error(goal.rotation, reading.ee_ori_mat)
    force = position_error * goal.stiffness[:3] - reading.ee_pos_vel * goal.damping[:3]
    moment = rotation_error * goal.stiffness[3:] - reading.ee_ori_vel * goal.damping[3:]

    _, position_inertia, rotation_inertia, nullspace = opspace_matrices(
        reading.mass_matrix, reading.J_full, reading.J_pos, reading.J_ori
    )
    wrench = np.concatenate((position_inertia @ force, rotation_inertia @ moment))
    torques = reading.J_full.T @ wrench + arm.bias_forces[arm.qvel_indices]
    torques += nullspace_torques(reading.mass_matrix, nullspace, goal.posture, reading.joint_pos, reading.joint_vel)
    arm.ctrl[arm.motor_indices] = np.minimum(np.maximum(torques, arm.torque_limits[0]), arm.torque_limits[1])


@numba.njit(cache=True)
def _drive_gripper(arm: _Arm, goal: _Goal, gripper_command: np.ndarray) -> None:
    """Move the command, in place and within [-1, 1], and map it onto the range of the fingers' actuators."""
    gripper_command[:] = np.minimum(np.maximum(gripper_command + goal.gripper_change, -1.0), 1.0)
    low = arm.finger_ranges[:, 0]
    high = arm.finger_ranges[:, 1]
    arm.ctrl[arm.finger_indices] = 0.5 * (high + low) + 0.5 * (high - low) * gripper_command


@numba.njit(cache=True)
def _run_substeps(
    arm: _Arm, goal: _Goal, first_reading: _Reading, gripper_command: np.ndarray, start: int, stop: int
) -> None:
    """Run substeps `start` to `stop`. The caller has begun substep 0 with `mj_step1`, and gives its reading."""
    for substep in range(start, stop):
        if substep == 0:
            _drive_arm(arm, goal, first_reading)
        else:
            _mj_step1(arm.model_address, arm.data_address)
            _drive_arm(arm, goal, _read_arm(arm))
        _drive_gripper(arm, goal, gripper_command)
        _mj_step2(arm.model_address, arm.data_address)


class ControlStep:
    """The substeps of one action. They are queued one by one, so that many can run in one call of the compiled loop."""

    def __init__(self, arm: _Arm, goal: _Goal, first_reading: _Reading, gripper_command: np.ndarray) -> None:
        self._arm = arm
        self._goal = goal
        self._first_reading = first_reading
        self._gripper_command = gripper_command
        self._queued = 0
        self._done = 0

    def queue_substep(self) -> None:
        self._queued += 1

    def run_queued(self) -> None:
        _run_substeps(self._arm, self._goal, self._first_reading, self._gripper_command, self._done, self._queued)
        self._done = self._queued


class CompiledController:
    """Steps one scene. An episode's state stays in robosuite's controller and gripper, where snapshots find it."""

    def __init__(self, env: Any) -> None:
        self._robot = env.robots[0]
        self._model = env.sim.model._model
        self._data = env.sim.data._data
        self._arm = _describe_arm(self._robot, self._model, self._data)
        self.substeps = int(env.control_timestep / env.model_timestep)
        self._model.opt.disableflags |= mujoco.mjtDisableBit.mjDSBL_SENSOR  # nothing reads the wrist's force sensors

    def begin_step(self, action: np.ndarray) -> ControlStep:
        """Set the goals of an action, and begin its first substep."""
        controller = self._robot.controller
        gripper = self._robot.gripper
        mujoco.mj_step1(self._model, self._data)

        if controller.new_update:
            reading = _read_arm(self._arm)
        else:
            # The first substep after a reset acts on the reading from before the initial state was set, as in
            # robosuite.
            reading = _Reading._make(getattr(controller, name) for name in _Reading._fields)

        # `set_goal` needs only the pose. While `new_update` is off, it does not read the arm again.
        controller.ee_pos = reading.ee_pos
        controller.ee_ori_mat = reading.ee_ori_mat
        controller.new_update = False
        controller.set_goal(action[:6])
        controller.new_update = True

        goal = _Goal(
            position=controller.goal_pos,
            rotation=controller.goal_ori,
            posture=controller.initial_joint,
            stiffness=controller.kp,
            damping=controller.kd,
            gripper_change=np.array([-1.0, 1.0]) * gripper.speed * np.sign(action[6]),
        )
        # The loop writes into the command, so it gets a new array, with a value for each finger.
        gripper.current_action = gripper.current_action + np.zeros(2)
        return ControlStep(self._arm, goal, reading, gripper.current_action)


def _describe_arm(robot: Any, model: Any, data: Any) -> _Arm:
    site_id = model.site(robot.controller.eef_name).id
    finger_indices = [model.actuator(name).id for name in robot.gripper.actuators]
    return _Arm(
        model_address=model._address,
        data_address=data._address,
        site_id=site_id,
        qpos_indices=np.array(robot.controller.qpos_index),
        qvel_indices=np.array(robot.controller.qvel_index),
        motor_indices=np.array(robot._ref_joint_actuator_indexes),
        torque_limits=np.array(robot.torque_limits),
        finger_indices=np.array(finger_indices),
        finger_ranges=model.actuator_ctrlrange[finger_indices],
        qpos=data.qpos,
        qvel=data.qvel,
        ctrl=data.ctrl,
        bias_forces=data.qfrc_bias,
        sparse_mass=data.qM,
        site_position=data.site_xpos[site_id],
        site_rotation=data.site_xmat[site_id].reshape(3, 3),
    )

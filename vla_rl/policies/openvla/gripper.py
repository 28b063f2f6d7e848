"""The transform `policy.gripper=openvla`, for an arm whose last action value opens or closes its only gripper.

OpenVLA's gripper runs from 0, closed, to 1, open. The simulator's runs from -1, open, to 1, closed.
"""

import numpy as np

_NEARLY_FULL = 0.75  # a command of this size opens or closes the gripper about as far as 1 does
_MIN_FULL_SHARE = 0.8  # of the commands


def is_gripper_command(values: np.ndarray) -> bool:
    """Whether the values are mostly -1 or 1, so that little is lost by keeping only their sign."""
    is_full = np.abs(np.abs(values) - 1) <= 1 - _NEARLY_FULL
    return bool(is_full.mean() >= _MIN_FULL_SHARE)


def gripper_to_simulator(actions: np.ndarray) -> np.ndarray:
    """Return the policy's actions with the simulator's gripper value, either fully open or fully closed."""
    gripper = -np.sign(2 * actions[..., -1:] - 1)
    return np.concatenate([actions[..., :-1], gripper], axis=-1)


def gripper_from_simulator(actions: np.ndarray) -> np.ndarray:
    """Return the simulator's actions with the policy's gripper value."""
    gripper = (1 - actions[..., -1:]) / 2
    return np.concatenate([actions[..., :-1], gripper], axis=-1)

"""Converting the gripper value, which is the last of an action.

OpenVLA's gripper runs from 0, closed, to 1, open. The simulator's runs from -1, open, to 1, closed.
"""

import numpy as np


def gripper_to_simulator(actions: np.ndarray) -> np.ndarray:
    """Return the policy's actions with the simulator's gripper value, either fully open or fully closed."""
    gripper = -np.sign(2 * actions[..., -1:] - 1)
    return np.concatenate([actions[..., :-1], gripper], axis=-1)


def gripper_from_simulator(actions: np.ndarray) -> np.ndarray:
    """Return the simulator's actions with the policy's gripper value."""
    gripper = (1 - actions[..., -1:]) / 2
    return np.concatenate([actions[..., :-1], gripper], axis=-1)

"""Converting between ALOHA's joints and grippers and those that pi0 was pretrained with: openpi's `adapt_to_pi`.

A state or an action is six joints and a gripper for the left arm, and then the same for the right.
"""

import numpy as np
import torch
from torch import Tensor

SIZE = 14
JOINT_COLUMNS = (0, 1, 2, 3, 4, 5, 7, 8, 9, 10, 11, 12)
_GRIPPER_COLUMNS = [6, 13]
_REVERSED_COLUMNS = [1, 2, 8, 9]  # the shoulders and the elbows

# ALOHA reports a gripper by its fingers' position in metres, and commands it by its motor's angle in radians. Each is
# scaled so that 0 is closed and 1 is open.
_FINGER_CLOSED = 0.01844
_FINGER_OPEN = 0.058
_MOTOR_CLOSED = -0.6213
_MOTOR_OPEN = 1.491
# The motor's horn moves a finger through a link. Both are in metres.
_HORN_RADIUS = 0.022
_LINK_LENGTH = 0.036
# The motor's angles in pi0's pretraining data.
_PI_CLOSED = 0.5476
_PI_OPEN = 1.6296


def state_to_pi(state: Tensor) -> Tensor:
    """Convert states [..., 14], in float64."""
    converted = state.to(torch.float64, copy=True)
    converted[..., _REVERSED_COLUMNS] *= -1
    finger = _FINGER_CLOSED + (_FINGER_OPEN - _FINGER_CLOSED) * converted[..., _GRIPPER_COLUMNS]
    sine = (_HORN_RADIUS**2 + finger**2 - _LINK_LENGTH**2) / (2 * _HORN_RADIUS * finger)
    angle = sine.clamp(-1, 1).asin()
    converted[..., _GRIPPER_COLUMNS] = (angle - _PI_CLOSED) / (_PI_OPEN - _PI_CLOSED)
    return converted


def actions_to_pi(actions: np.ndarray) -> np.ndarray:
    """Convert actions [..., 14]. Unlike in a state, a gripper stays in radians."""
    converted = actions.astype(np.float64)
    converted[..., _REVERSED_COLUMNS] *= -1
    angle = _MOTOR_CLOSED + (_MOTOR_OPEN - _MOTOR_CLOSED) * converted[..., _GRIPPER_COLUMNS]
    converted[..., _GRIPPER_COLUMNS] = angle - _PI_CLOSED
    return converted


def actions_from_pi(actions: np.ndarray) -> np.ndarray:
    """Undo `actions_to_pi`."""
    converted = actions.astype(np.float64)
    converted[..., _REVERSED_COLUMNS] *= -1
    angle = converted[..., _GRIPPER_COLUMNS] + _PI_CLOSED
    converted[..., _GRIPPER_COLUMNS] = (angle - _MOTOR_CLOSED) / (_MOTOR_OPEN - _MOTOR_CLOSED)
    return converted

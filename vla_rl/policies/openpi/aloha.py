"""Converting between ALOHA's joints and grippers and those that pi0 was pretrained with: openpi's `adapt_to_pi`.

A state or an action is six joints and a gripper for the left arm, and then the same for the right.
"""

from typing import NamedTuple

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


class Gripper(NamedTuple):
    """How the network sees a gripper: as its motor's angle from `closed`, divided by a scale. All are in radians."""

    closed: float
    state_scale: float
    action_scale: float


OPENPI_GRIPPER = Gripper(closed=0.5476, state_scale=1.6296 - 0.5476, action_scale=1.0)  # from pi0's pretraining data
LEROBOT_GRIPPER = Gripper(closed=0.4, state_scale=1.5 - 0.4, action_scale=1.5 - 0.4)  # its `adapt_to_pi_aloha`


def state_to_pi(state: Tensor, gripper: Gripper = OPENPI_GRIPPER) -> Tensor:
    """Convert states [..., 14], in float64."""
    converted = state.to(torch.float64, copy=True)
    converted[..., _REVERSED_COLUMNS] *= -1
    finger = _FINGER_CLOSED + (_FINGER_OPEN - _FINGER_CLOSED) * converted[..., _GRIPPER_COLUMNS]
    sine = (_HORN_RADIUS**2 + finger**2 - _LINK_LENGTH**2) / (2 * _HORN_RADIUS * finger)
    angle = sine.clamp(-1, 1).asin()
    converted[..., _GRIPPER_COLUMNS] = (angle - gripper.closed) / gripper.state_scale
    return converted


def actions_to_pi(actions: np.ndarray, gripper: Gripper = OPENPI_GRIPPER) -> np.ndarray:
    """Convert actions [..., 14]."""
    converted = actions.astype(np.float64)
    converted[..., _REVERSED_COLUMNS] *= -1
    angle = _MOTOR_CLOSED + (_MOTOR_OPEN - _MOTOR_CLOSED) * converted[..., _GRIPPER_COLUMNS]
    converted[..., _GRIPPER_COLUMNS] = (angle - gripper.closed) / gripper.action_scale
    return converted


def actions_from_pi(actions: np.ndarray, gripper: Gripper = OPENPI_GRIPPER) -> np.ndarray:
    """Undo `actions_to_pi`."""
    converted = actions.astype(np.float64)
    converted[..., _REVERSED_COLUMNS] *= -1
    angle = converted[..., _GRIPPER_COLUMNS] * gripper.action_scale + gripper.closed
    converted[..., _GRIPPER_COLUMNS] = (angle - _MOTOR_CLOSED) / (_MOTOR_OPEN - _MOTOR_CLOSED)
    return converted

"""Action values as tokens: evenly spaced bins over the range that a policy may use."""

import numpy as np
import torch
from torch import Tensor

from vla_rl.policies.distributions import Tokens
from vla_rl.sim.robot import RobotSpec

_RANGE_MARGIN = 0.1  # of the demonstrated range, on each side: room for RL to find other actions
# The deviation of a soft label, in bins. Neighbouring bins share a label, which teaches that they are neighbours.
_LABEL_SPREAD = 0.75


def demonstrated_range(robot: RobotSpec, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's lowest and highest value for actions [steps, size], with a margin within the bounds."""
    margin = _RANGE_MARGIN * np.ptp(actions, axis=0)
    low = actions.min(0) - margin
    high = actions.max(0) + margin
    if robot.bounds_measured:
        return low, high
    return low.clip(robot.action_low, robot.action_high), high.clip(robot.action_low, robot.action_high)


def soft_label_loss(logits: Tensor, targets: Tensor) -> Tensor:
    """Return the cross-entropy of logits [..., bins] with labels that are Gaussian around targets [...] in [-1, 1]."""
    num_bins = logits.shape[-1]
    target_bins = (targets.clamp(-1, 1) + 1) / 2 * (num_bins - 1)  # not rounded
    distance = (torch.arange(num_bins, device=targets.device) - target_bins[..., None]) / _LABEL_SPREAD
    labels = (-(distance**2) / 2).softmax(-1)
    log_probs = Tokens(logits, 1.0).log_probs
    return -(labels * log_probs).sum(-1)

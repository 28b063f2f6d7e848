"""Drawing some of a minibatch's rows. Weighted by 1 / their probability, they give its gradient in expectation."""

import torch
from torch import Tensor

# So much of the draw is uniform. It bounds the weights, and the entropy and KL terms need every row.
_UNIFORM_SHARE = 0.2


def inclusion_probabilities(priorities: Tensor, count: int) -> Tensor:
    """Return each row's chance of being among `count` rows. It grows with the row's priority, up to 1."""
    priorities = priorities.double()
    mean_priority = priorities.mean()
    relative = priorities / mean_priority if mean_priority > 0 else torch.ones_like(priorities)
    scores = (1 - _UNIFORM_SHARE) * relative + _UNIFORM_SHARE

    is_certain = torch.zeros_like(scores, dtype=torch.bool)
    while True:
        remaining_count = count - is_certain.sum()
        probabilities = torch.where(is_certain, 1.0, remaining_count * scores / scores[~is_certain].sum())
        if not (probabilities > 1).any():
            return probabilities
        is_certain |= probabilities > 1


def systematic_sample(probabilities: Tensor, offset: float) -> Tensor:
    """Return as many ascending indices as the probabilities add up to.

    Each is among them with its own probability, if `offset` is uniform in [0, 1).
    """
    interval_ends = probabilities.cumsum(0)
    count = round(interval_ends[-1].item())
    points = offset + torch.arange(count, dtype=interval_ends.dtype)
    indices = torch.searchsorted(interval_ends, points, right=True)
    return indices.clamp(max=len(probabilities) - 1).unique()  # the sums are rounded
